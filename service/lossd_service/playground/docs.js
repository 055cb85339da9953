// The OpenAPI document as a list of routes, each of which can be tried.

import { key, request, send } from "./api.js";
import { byId, element, prose } from "./dom.js";

const JSON_TYPE = "application/json";
const LONGEST_REPLY = 100_000;
let schemas = {};

const nameOf = (schema) => schema.$ref.split("/").pop();
const resolved = (schema) => (schema?.$ref ? schemas[nameOf(schema)] : (schema ?? {}));
const paragraphs = (text) => (text ?? "").split("\n\n").filter(Boolean).map((it) => element("p", {}, prose(it)));
const indented = (value) =>
  JSON.stringify(value, null, 2).replace(/\[[^[\]{}"]*\]/g, (list) => list.replace(/\s+/g, "").replaceAll(",", ", "));

function typeOf(schema) {
  if (schema.$ref) return nameOf(schema);
  if (schema.enum || "const" in schema) return (schema.enum ?? [schema.const]).map((it) => JSON.stringify(it)).join(" | ");
  const choices = schema.anyOf ?? schema.oneOf;
  if (choices) return choices.filter((it) => it.type !== "null").map(typeOf).join(" | ");
  if (schema.type === "array") return `[${typeOf(schema.items ?? {})}]`;
  if (typeof schema.additionalProperties === "object") return `{name: ${typeOf(schema.additionalProperties)}}`;
  const signs = { minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<" };
  const bounds = Object.keys(signs).filter((it) => Math.abs(schema[it]) < 1e15).map((it) => `${signs[it]} ${schema[it]}`);
  return [schema.type ?? "any", bounds.join(", ")].join(" ").trim();
}

function fieldRow(name, schema, required, description = schema.description) {
  const remark = required ? "required" : schema.default != null && `default ${JSON.stringify(schema.default)}`;
  return element(
    "div",
    { class: "row" },
    element("dt", {}, element("code", {}, name), remark && element("span", { class: "hint" }, remark)),
    element("dd", {}, element("code", { class: "type" }, typeOf(schema)), prose(description)),
  );
}

function fields(reference) {
  const { properties, required = [], description, ...schema } = resolved(reference);
  const isInput = ([, it]) => Number(typeOf(it) === "Tensor");
  const entries = Object.entries(properties ?? {}).sort((a, b) => isInput(b) - isInput(a));
  const rows = entries.map(([name, it]) => fieldRow(name, it, required.includes(name)));
  return [paragraphs(description), properties ? element("dl", {}, rows) : element("code", { class: "type" }, typeOf(schema))];
}

function content(title, types) {
  if (!types) return [];
  const heading = element("h3", { class: "eyebrow" }, title);
  return [heading, element("p", { class: "hint" }, Object.keys(types).join(" or ")), types[JSON_TYPE]?.schema && fields(types[JSON_TYPE].schema)];
}

function trial(method, path, { parameters = [], requestBody }) {
  const described = requestBody?.content[JSON_TYPE];
  const example = described?.example ?? resolved(described?.schema).examples?.[0] ?? {};
  const body = method === "post" && element("textarea", { rows: 6, spellcheck: "false" }, indented(example));
  const inUrl = parameters.filter((it) => it.in === "path" || it.in === "query");
  const inputs = inUrl.map((it) => element("input", { required: it.required, autocapitalize: "off" }));
  const reply = element("pre", { role: "status", tabindex: 0, hidden: true });

  async function submit(event) {
    event.preventDefault();
    const query = new URLSearchParams();
    let url = path.slice(1);
    inUrl.forEach(({ name, in: place }, i) => {
      if (place === "path") url = url.replace(`{${name}}`, encodeURIComponent(inputs[i].value));
      else if (inputs[i].value) query.set(name, inputs[i].value);
    });
    try {
      const answer = await send(method.toUpperCase(), query.size ? `${url}?${query}` : url, body ? body.value : undefined);
      const isJson = answer.headers.get("Content-Type")?.includes("json");
      const text = isJson ? indented(await answer.json()) : await answer.text();
      reply.textContent = `${answer.status} ${answer.statusText}\n${text.slice(0, LONGEST_REPLY)}`;
    } catch ({ message }) {
      reply.textContent = message;
    }
    reply.hidden = false;
  }

  return element(
    "form",
    { onsubmit: submit },
    element("h3", { class: "eyebrow" }, "Try it"),
    inUrl.map(({ name }, i) => element("label", {}, name, inputs[i])),
    body && element("label", {}, "body", body),
    element("button", { class: "primary" }, "Send"),
    reply,
  );
}

function details(method, path, operation) {
  const { description, parameters, requestBody, responses } = operation;
  const success = Object.keys(responses).find((status) => status < 300);
  const status = ([code, it]) => element("div", { class: "row" }, element("dt", {}, code), element("dd", {}, prose(it.description)));
  const reference = element(
    "div",
    {},
    paragraphs(description),
    parameters?.length > 0 && [
      element("h3", { class: "eyebrow" }, "Parameters"),
      element("dl", {}, parameters.map((it) => fieldRow(it.name, it.schema ?? {}, it.required, it.description))),
    ],
    content("Body", requestBody?.content),
    content("Reply", responses[success]?.content),
    element("h3", { class: "eyebrow" }, "Statuses"),
    element("dl", {}, Object.entries(responses).map(status)),
  );
  return element("div", { class: "details" }, reference, trial(method, path, operation));
}

/** Its details are built when it is first opened. */
function entry(summary, build) {
  const fill = ({ target }) => target.children.length === 1 && target.append(build());
  return element("details", { ontoggle: fill }, element("summary", {}, summary));
}

function route(method, path, operation) {
  const summary = [
    element("span", { class: `method ${method}` }, method.toUpperCase()),
    element("code", {}, path),
    element("span", { class: "hint" }, operation.summary ?? ""),
  ];
  return entry(summary, () => details(method, path, operation));
}

function filter() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  for (const section of byId("routes").children) {
    const entries = [...section.querySelectorAll("details")];
    const text = (it) => `${section.firstChild.textContent} ${it.firstChild.textContent}`.toLowerCase();
    for (const it of entries) it.hidden = !words.every((word) => text(it).includes(word));
    section.hidden = entries.every((it) => it.hidden);
  }
}

function show(document) {
  schemas = document.components.schemas;
  const groups = new Map();
  for (const [path, operations] of Object.entries(document.paths)) {
    for (const [method, operation] of Object.entries(operations)) {
      const tag = operation.tags?.[0] ?? "other";
      groups.set(tag, [...(groups.get(tag) ?? []), route(method, path, operation)]);
    }
  }
  const type = (name) => entry(element("code", {}, name), () => element("div", { class: "details" }, element("div", {}, fields(schemas[name]))));
  groups.set("types", Object.keys(schemas).sort().map(type));
  byId("description").append(...paragraphs(document.info.description));
  for (const [tag, entries] of groups) {
    byId("routes").append(element("section", {}, element("h2", {}, tag), element("div", { class: "card" }, entries)));
  }
  filter();
}

byId("key").value = key.get();
byId("key").addEventListener("input", ({ target }) => key.set(target.value));
byId("filter").addEventListener("input", filter);
request("openapi.json").then(show, ({ message }) => Object.assign(byId("trouble"), { textContent: message, hidden: false }));
