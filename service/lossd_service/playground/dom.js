// Everything reaches the page through `element`, as text nodes, so nothing is ever parsed as markup.

export const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

export const element = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** A sentence whose `names` are set as code. */
export const prose = (text) => (text ?? "").split("`").map((part, i) => (i % 2 ? element("code", {}, part) : part));

/** Radio buttons that look like tabs. The first is chosen. */
export function segments(container, labels, choose) {
  const option = (label, i) =>
    element(
      "label",
      {},
      element("input", { type: "radio", name: container.id, checked: i === 0, onchange: () => choose(i) }),
      element("span", {}, label),
    );
  container.replaceChildren(...labels.map(option));
}

/** A labelled range with its value beside it. */
export function slider(label, attributes, change) {
  const shown = element("span", { class: "reading", "aria-hidden": "true" });
  const input = element("input", { type: "range", ...attributes, oninput: () => set(input.valueAsNumber) });
  function set(value) {
    input.value = value;
    shown.textContent = fixed(input.valueAsNumber);
    change(input.valueAsNumber);
  }
  shown.textContent = fixed(input.valueAsNumber);
  return { node: element("label", { class: "slider" }, element("span", {}, label), input, shown), input, set };
}

export const fixed = (value) => (Math.abs(value) < 0.005 ? 0 : value).toFixed(2).replace("-", "−");

/** Replies write infinities as strings, which `Number` reads. */
export function significant(value, digits) {
  const number = Number(value);
  return Number.isFinite(number) ? String(Number(number.toPrecision(digits))) : String(number);
}
