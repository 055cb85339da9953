// A run's live report. The address holds the choices: ?run=b&baseline=a&by=region&by=region,sex&cluster=user.

import { fetchText, request } from "./api.js";
import { liveTask, task } from "./connection.js";
import { byId, element, showMessage } from "./dom.js";
import { describeRun, listRuns } from "./run-list.js";

const CHOICES = ["baseline", "by", "cluster", "confidence", "same_targets"];
const pathOf = (run) => `v1/runs/${encodeURIComponent(run)}`;
const state = { name: "", others: [], columns: [], version: null, file: null, drawnChoices: null };

/** The report's query. Mail and chat programs add words of their own to a link, which the server would refuse. */
const chosen = () =>
  new URLSearchParams([...new URLSearchParams(location.search)].filter(([name, value]) => value && CHOICES.includes(name)));

/** A report is dear and a description cheap, so the report is fetched only when a run has changed. */
async function load(signal) {
  const query = chosen();
  const run = await request(pathOf(state.name), signal);
  state.columns = run.by;
  byId("about").textContent = describeRun(run);
  showChoices();
  const baseline = query.get("baseline") && (await request(pathOf(query.get("baseline")), signal));
  const version = JSON.stringify([run, baseline]);
  if (version === state.version) return null;
  return { version, file: run.received ? await fetchText(`${pathOf(state.name)}/report.html?${query}`, signal) : null };
}

/** The server's renderer has escaped all text, and the page's policy would run no script that came with it. */
function showReport({ version = null, file = null }, otherwise) {
  Object.assign(state, { version, file });
  const root = byId("report").shadowRoot;
  const opened = [...root.querySelectorAll("details[open]")].map((it) => it.dataset.name);
  const { content } = Object.assign(element("template"), { innerHTML: file });
  content.querySelectorAll("details").forEach((it) => (it.open = opened.includes(it.dataset.name)));
  root.replaceChildren(...(file ? content.querySelectorAll("style, article") : [otherwise]));
  byId("download").disabled = !file;
}

function showChoices() {
  const query = chosen();
  const drawn = JSON.stringify([String(query), state.others, state.columns]);
  if (drawn === state.drawnChoices) return; // drawing them again would close a list that is open
  state.drawnChoices = drawn;
  const fill = (name, none, values) => {
    const all = new Set(["", ...values, query.get(name) ?? ""]);
    byId(name).replaceChildren(...[...all].map((value) => element("option", { value }, value || none)));
    byId(name).value = query.get(name) ?? "";
  };
  fill("baseline", "none", state.others);
  fill("cluster", "each stands alone", state.columns);
  const by = query.getAll("by");
  const focused = byId("slices").querySelector(":focus")?.value;
  const box = (value) => element("input", { type: "checkbox", value, checked: by.includes(value) });
  const boxes = [...new Set([...state.columns, ...by])].map(box);
  byId("slices").replaceChildren(...boxes.map((it) => element("label", {}, it, it.value.replaceAll(",", " × "))));
  boxes.find((it) => it.value === focused)?.focus();
  byId("cross").hidden = !crossed(by) || by.includes(crossed(by));
}

function crossed(by) {
  const columns = new Set(by.flatMap((it) => it.split(",")));
  return columns.size > 1 && [...columns].join(",");
}

function download() {
  const href = URL.createObjectURL(new Blob([state.file], { type: "text/html" }));
  element("a", { href, download: `${state.name}.html` }).click();
  URL.revokeObjectURL(href);
}

async function allNames(signal, after) {
  const { runs, next } = await listRuns(after, 1000, signal);
  return [...runs.map(({ name }) => name), ...(next ? await allNames(signal, next) : [])];
}

export function showRun(name) {
  state.name = byId("name").textContent = name;
  document.title = `${name} · lossd runs`;
  byId("run").hidden = false;
  byId("report").attachShadow({ mode: "open" });

  const refresh = liveTask(byId("run"), {
    load,
    show(report) {
      if (report) showReport(report, "No rows have arrived yet.");
      showMessage(byId("run-error"), "");
    },
    fail({ code, message }) {
      if (code !== "UNAVAILABLE" || !state.file) showReport({}, "");
      showMessage(byId("run-error"), message);
    },
  });
  function follow() {
    showChoices();
    showReport({}, "Computing…");
    showMessage(byId("run-error"), "");
    refresh();
  }
  function choose(field, values) {
    const query = new URLSearchParams(location.search);
    query.delete(field);
    values.filter(Boolean).forEach((value) => query.append(field, value));
    history.pushState(null, "", `?${query}`);
    follow();
  }
  const checked = () => [...byId("slices").querySelectorAll(":checked")].map((box) => box.value);
  for (const field of ["baseline", "cluster"]) byId(field).onchange = () => choose(field, [byId(field).value]);
  byId("slices").onchange = () => choose("by", checked());
  byId("cross").onclick = () => choose("by", [...checked(), crossed(checked())]);
  byId("download").onclick = download;
  addEventListener("popstate", follow);
  follow();

  const findOthers = task(null, {
    load: allNames,
    show(names) {
      state.others = names.filter((it) => it !== name);
      showChoices();
    },
  });
  byId("baseline").onfocus = () => findOthers();
  findOthers();
}
