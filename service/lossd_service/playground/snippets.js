// A call as code to paste. A key is never written out: the code reads it from LOSSD_API_KEY.

import { key } from "./api.js";

const base = () => new URL(".", location.href).href.replace(/\/$/, "");
const quoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
const command = (...lines) => lines.filter(Boolean).join(" \\\n  ");
const AUTHORIZATION = '-H "Authorization: Bearer $LOSSD_API_KEY"';

function json(value) {
  if (Array.isArray(value)) return `[${value.map(json).join(", ")}]`;
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value).map(([name, it]) => `${json(name)}: ${json(it)}`).join(", ")}}`;
}

function curl({ loss, method, fields }) {
  return command(`curl ${quoted(`${base()}/v1/${method}/${loss}`)}`, key.get() && AUTHORIZATION, `-d ${quoted(json(fields))}`);
}

function grpcTensor(value) {
  if (value?.ref) return value;
  const shape = [];
  for (let inner = value; Array.isArray(inner); inner = inner[0]) shape.push(inner.length);
  return { shape, values: value.flat(Infinity).map((it) => (typeof it === "boolean" ? Number(it) : (it ?? "NaN"))) };
}

function grpcurl({ loss, method, fields, tensors }, info) {
  const message = { loss, inputs: {} };
  for (const [name, value] of Object.entries(fields)) {
    if (tensors.includes(name) && value !== null && typeof value === "object") message.inputs[name] = grpcTensor(value);
    else (message.options ??= {})[name] = String(value ?? "nan");
  }
  return command(
    location.protocol === "https:" ? "grpcurl" : "grpcurl -plaintext",
    key.get() && AUTHORIZATION,
    `-d ${quoted(json(message))}`,
    `${location.hostname}:${info.grpc_port} lossd.v1.LossService/${method === "loss" ? "Loss" : "Gradient"}`,
  );
}

function literal(value) {
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (value === null) return 'float("nan")';
  if (typeof value === "boolean") return value ? "True" : "False";
  if (/^-?Infinity$/.test(value)) return `float("${value.replace("Infinity", "inf")}")`;
  return JSON.stringify(value.ref ?? value);
}

const argument = (name, value) => (name.includes(".") ? `**{${json(name)}: ${value}}` : `${name}=${value}`);

function python({ loss, method, fields }) {
  const client = `lossd.Client(${json(base())}${key.get() ? ', api_key=os.environ["LOSSD_API_KEY"]' : ""})`;
  return [
    ...(key.get() ? ["import os"] : []),
    "import lossd\n",
    `with ${client} as client:`,
    `    result = client.${method}(`,
    `        ${json(loss)},`,
    ...Object.entries(fields).map(([name, value]) => `        ${argument(name, literal(value))},`),
    "    )",
    method === "loss" ? "print(result.value)" : "print(result.value, result.gradients)",
  ].join("\n");
}

export const LANGUAGES = { curl, grpcurl, Python: python };
