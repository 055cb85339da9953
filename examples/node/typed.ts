// Calls lossd through types generated from its OpenAPI document:
//   npm run types -- http://localhost:8000/openapi.json
//   npm run typed -- http://localhost:8000

import createClient from "openapi-fetch";

import type { paths } from "./build/lossd.js";

const key = process.env.LOSSD_API_KEY;
const lossd = createClient<paths>({
  baseUrl: process.argv[2] ?? "http://localhost:8000",
  headers: key ? { authorization: `Bearer ${key}` } : {},
});

const { data, error } = await lossd.POST("/v1/gradient/cross_entropy", {
  body: { logits: [[0.68, -0.8, 0.75]], target: [2], reduction: "sum" },
});
if (error) throw new Error(`${error.error.code}: ${error.error.message}`);
if (typeof data === "string") throw new Error("only a binary call gets a binary reply");
const [gradient] = data.gradients?.logits as number[][];
console.log(JSON.stringify({ value: data.value, gradient }));

/** Never called: it shows what the compiler catches. */
export async function mistakes() {
  // @ts-expect-error: there is no such loss
  await lossd.POST("/v1/loss/msee", { body: { prediction: [1], target: [2] } });
  // @ts-expect-error: `target` is missing
  await lossd.POST("/v1/loss/mse", { body: { prediction: [1] } });
  // @ts-expect-error: there is no such reduction
  await lossd.POST("/v1/loss/mse", { body: { prediction: [1], target: [2], reduction: "median" } });
  // @ts-expect-error: a tensor holds numbers
  await lossd.POST("/v1/loss/mse", { body: { prediction: ["one"], target: [2] } });
}
