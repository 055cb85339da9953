// The call's fields: made from a loss's description, read back as a call, and marked with errors.

import { ServiceError } from "./api.js";
import { byId, element, prose, segments } from "./dom.js";
import { ways } from "./examples.js";

const RARE_OPTIONS = ["scale", "wrt", "hessian", "dtype", "axis", "ignore_index", "logit_scale", "softcap"];
const LINEAR_ONLY = ["features", "coefficients", "intercept", "l1", "l2"];
const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;

export function showFields(loss, changed) {
  const forms = ways(loss);
  segments(byId("forms"), forms.map((form) => form.label), (index) => {
    showForm(loss, forms[index]);
    changed();
  });
  byId("forms").hidden = forms.length < 2;
  showForm(loss, forms[0]);
}

function showForm(loss, { required, example }) {
  const applies = ({ name }) => required.includes("features") || !LINEAR_ONLY.includes(name);
  const optional = loss.inputs.filter((it) => applies(it) && !loss.forms.flat().concat(required).includes(it.name));
  const options = loss.options.filter(
    (it) => applies(it) && (it.name !== "hessian" || loss.hessian) && (it.name !== "wrt" || loss.differentiable),
  );
  const isRare = ({ name }) => RARE_OPTIONS.includes(name) && !(name in example);
  const tensor = (input) => tensorField(input, example[input.name]);
  const option = (it) => optionField(it, example[it.name]);
  byId("inputs").replaceChildren(...required.map((name) => tensor(loss.inputs.find((it) => it.name === name))));
  byId("options").replaceChildren(...options.filter((it) => !isRare(it)).map(option));
  byId("more-inputs").replaceChildren(...optional.map(tensor));
  byId("more-options").replaceChildren(...options.filter(isRare).map(option));
}

function field({ name, description }, control) {
  Object.assign(control, { id: `field-${name}`, name, spellcheck: false });
  control.setAttribute("aria-describedby", `error-${name} hint-${name}`);
  control.setAttribute("autocapitalize", "off");
  return element(
    "div",
    { class: "field" },
    element("label", { for: control.id }, name),
    control,
    element("p", { id: `error-${name}`, class: "error", role: "alert" }),
    element("p", { id: `hint-${name}`, class: "hint" }, prose(description)),
  );
}

function tensorField(input, example) {
  const text = example === undefined ? "" : JSON.stringify(example).replaceAll(",", ", ").replaceAll("], ", "],\n ");
  const rows = Math.min(text.split("\n").length, 8);
  return field(input, element("textarea", { rows, placeholder: example === undefined && "optional" }, text));
}

function optionField(option, example) {
  const choices = option.type === "boolean" ? ["false", "true"] : option.choices;
  const usual = option.default === null ? "" : String(option.default);
  if (!choices) return field(option, element("input", { placeholder: usual || "none", value: example }));
  const chosen = String(example ?? usual);
  const listed = usual || option.required ? choices : ["", ...choices];
  const choice = (it) => element("option", { value: it === usual ? "" : it, selected: it === chosen }, it || "automatic");
  return field(option, element("select", {}, listed.map(choice)));
}

/** `{loss, method, fields, tensors}`: the flat JSON call, and which of its fields are inputs. */
export function readCall(loss) {
  const fields = {};
  const tensors = [];
  for (const control of byId("call").querySelectorAll(".field > [name]")) {
    const { name } = control;
    const text = control.value.trim().replaceAll("−", "-");
    if (!text) continue;
    if (control.tagName === "TEXTAREA") tensors.push(name);
    fields[name] = tensors.includes(name) ? parseTensor(name, text) : parseOption(name, text);
  }
  return { loss: loss.name, method: loss.differentiable ? "gradient" : "loss", fields, tensors };
}

function parseOption(name, text) {
  if (name === "wrt") return text.split(/\s*,\s*/);
  if (text === "true" || text === "false") return text === "true";
  return NUMBER.test(text) && Number.isFinite(Number(text)) ? Number(text) : text;
}

/** JSON, and what people paste from Python or type: `.5`, `inf`, `True`, or numbers with no brackets. */
function parseTensor(name, text) {
  if (text.startsWith("sha256:")) return { ref: text };
  const fail = (message) => {
    throw new ServiceError({ field: name, message });
  };
  const json = text.replace(/[^\s,[\]]+/g, (token) => {
    const word = token.toLowerCase().replace(/^"(.*)"$/, "$1").replace(/inf$/, "infinity");
    if (word === "true" || word === "false") return word;
    if (word === "nan" || word === "null") return "null";
    if (!NUMBER.test(word) && !/^[-+]?infinity$/.test(word)) fail(`“${token.slice(0, 40)}” is not a number`);
    const number = Number(word.replace("infinity", "Infinity"));
    return Number.isFinite(number) ? String(number) : `"${number}"`;
  });
  try {
    const items = JSON.parse(`[${json}]`);
    return items.length === 1 ? items[0] : items;
  } catch {
    return fail("check the brackets and commas: write [1, 2] or [[1, 2], [3, 4]]");
  }
}

/** Beside the field at fault, or above the result where no field is. */
export function showError(error) {
  const control = error?.field ? byId(`field-${error.field}`) : null;
  for (const other of byId("call").querySelectorAll("[aria-invalid]")) {
    other.removeAttribute("aria-invalid");
    byId(`error-${other.name}`).replaceChildren();
  }
  byId("call-error").textContent = error && !control ? error.message : "";
  if (!control) return;
  control.setAttribute("aria-invalid", "true");
  byId(`error-${error.field}`).textContent = error.message;
  if (byId("more").contains(control)) byId("more").open = true;
}
