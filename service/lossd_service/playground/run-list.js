// The server's runs, a page at a time.

import { request } from "./api.js";
import { liveTask } from "./connection.js";
import { byId, element, showMessage } from "./dom.js";

export const listRuns = (after, limit, signal) =>
  request(`v1/runs?${new URLSearchParams({ limit, ...(after && { after }) })}`, signal);

/** One line about a run. */
export function describeRun({ losses, received, updated, meta, error }) {
  if (error) return error.message;
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const notes = Object.entries(meta).map(([name, value]) => `${name}: ${text(value)}`).join(", ");
  return [
    losses.map(({ name }) => name).join(", "),
    `${received.toLocaleString("en")} ${received === 1 ? "row" : "rows"} received`,
    `updated ${new Date(updated).toLocaleString()}`,
    notes.length > 200 ? `${notes.slice(0, 200)}…` : notes,
  ].filter(Boolean).join(" · ");
}

export function showRunList(after) {
  const item = (run) =>
    element(
      "li",
      {},
      element("a", { href: `runs?${new URLSearchParams({ run: run.name })}` }, run.name),
      element("span", { class: run.error ? "error" : "hint" }, describeRun(run)),
    );
  let names;
  byId("list").hidden = false;
  liveTask(byId("list"), {
    load: (signal) => listRuns(after, 200, signal),
    show({ runs, next }) {
      // Links that stay are left in place, so that a refresh takes neither a click nor the focus.
      const items = runs.map(item);
      const now = JSON.stringify(runs.map((run) => run.name));
      if (now === names) items.forEach((it, i) => byId("runs").children[i].lastChild.replaceWith(it.lastChild));
      else byId("runs").replaceChildren(...items);
      names = now;
      byId("no-runs").hidden = runs.length > 0;
      Object.assign(byId("next"), { hidden: !next, href: `runs?${new URLSearchParams({ after: next })}` });
      showMessage(byId("list-error"), "");
    },
    fail: ({ message }) => showMessage(byId("list-error"), message),
  })();
}
