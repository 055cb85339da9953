// Adds rows to a run with nothing but fetch:  node add-rows.js RUN [http://localhost:8000] < rows.jsonl
// Each line is like {"id": 7, "probability": 0.8, "target": 1, "by": {"region": "north"}}.

import { createInterface } from "node:readline";

const [run, url = "http://localhost:8000"] = process.argv.slice(2);
const key = process.env.LOSSD_API_KEY;

async function add(rows) {
  const columns = Object.keys(rows[0].by ?? {});
  const response = await fetch(`${url}/v1/runs/${encodeURIComponent(run)}/rows`, {
    method: "POST",
    headers: key ? { authorization: `Bearer ${key}` } : {},
    body: JSON.stringify({
      id: rows.map((row) => row.id),
      probabilities: rows.map((row) => row.probability),
      target: rows.map((row) => row.target),
      by: Object.fromEntries(columns.map((name) => [name, rows.map((row) => row.by[name])])),
    }),
  });
  const reply = await response.json();
  if (!response.ok) throw new Error(`${reply.error.code}: ${reply.error.message}`);
  return reply.rows;
}

let added = 0;
const waiting = [];
for await (const line of createInterface({ input: process.stdin })) {
  if (line.trim()) waiting.push(JSON.parse(line));
  if (waiting.length === 1000) added += await add(waiting.splice(0));
}
if (waiting.length) added += await add(waiting);
console.log(`Node added ${added} rows to ${run}`);
