// The reply: the value, and each array as a table tinted by sign and size.

import { byId, element, significant } from "./dom.js";

const MOST_ROWS = 40;
const MOST_COLUMNS = 24;

export function showResult(result, loss) {
  byId("result").classList.toggle("empty", !result);
  byId("value").textContent = result ? significant(result.value, 10) : "No result";
  const sums = ["sum", "count", "penalty"].filter((name) => result?.[name] !== undefined);
  byId("sums").replaceChildren(
    ...sums.map((name) => element("div", {}, element("dt", {}, name), element("dd", {}, significant(result[name], 7)))),
  );
  const named = (arrays, title) => Object.entries(arrays ?? {}).map(([name, it]) => tensor(title(name), it));
  const parts = [
    ...named(result?.gradients, (name) => ["Gradient ", element("code", {}, `∂ value / ∂ ${name}`)]),
    ...named(result?.hessians, (name) => ["Hessian's diagonal ", element("code", {}, `∂² value / ∂ ${name}²`)]),
  ];
  if (result?.terms !== undefined) parts.push(tensor("Terms", result.terms));
  if (result?.gradients) {
    parts.push(element("p", { class: "hint" }, "Raising a red entry raises the loss. Raising a blue one lowers it."));
  } else if (result && !loss.differentiable) {
    parts.push(element("p", { class: "hint" }, "This loss has no gradient to train with."));
  }
  byId("tensors").replaceChildren(...parts);
}

/** The innermost lists, each with the indices that lead to it. */
function rows(value, path = []) {
  if (!Array.isArray(value)) return [[path, [value]]];
  return Array.isArray(value[0]) ? value.flatMap((it, i) => rows(it, [...path, i])) : [[path, value]];
}

function tensor(title, value) {
  const all = rows(value);
  const shown = all.slice(0, MOST_ROWS).map(([path, row]) => [path, row.slice(0, MOST_COLUMNS).map(Number)]);
  const largest = Math.max(1e-300, ...shown.flatMap(([, row]) => row.filter(Number.isFinite).map(Math.abs)));
  const cell = (number) => {
    const node = element("td", { class: number < 0 ? "down" : "up", title: number }, significant(number, 5));
    node.style.setProperty("--strength", Math.min(Math.abs(number) / largest, 1));
    return node;
  };
  const indexed = shown[0][0].length > 0;
  const head = element("tr", {}, indexed && element("td"), shown[0][1].map((_, i) => element("th", { scope: "col" }, i)));
  const body = shown.map(([path, row]) =>
    element("tr", {}, indexed && element("th", { scope: "row" }, path.join(", ")), row.map(cell)),
  );
  const isCut = all.length > MOST_ROWS || all[0][1].length > MOST_COLUMNS;
  return element(
    "figure",
    { class: "tensor" },
    element("figcaption", {}, title),
    element("div", { class: "scroll" }, element("table", {}, element("thead", {}, head), element("tbody", {}, body))),
    isCut && element("p", { class: "hint" }, `Only the first ${MOST_ROWS} rows and ${MOST_COLUMNS} columns are shown.`),
  );
}
