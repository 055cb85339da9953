// Starts the page: the key, the list of losses, the call and the plots.

import { key, latest, request } from "./api.js";
import { drawContours } from "./contours.js";
import { MARGIN, RESIDUAL, drawCurves } from "./curves.js";
import { byId, element, prose, segments } from "./dom.js";
import { readCall, showError, showFields } from "./form.js";
import { showResult } from "./result.js";
import { LANGUAGES } from "./snippets.js";

const TYPING_PAUSE = 200;
const state = { losses: [], info: {}, loss: null, call: null, language: Object.keys(LANGUAGES)[0] };

const compute = latest(async (isStale) => {
  const { loss } = state;
  try {
    const call = readCall(loss);
    state.call = call;
    showSnippet();
    const result = await request(`v1/${call.method}/${encodeURIComponent(loss.name)}`, call.fields);
    if (isStale()) return;
    showError(null);
    showResult(result, loss);
  } catch (error) {
    if (isStale()) return;
    if (error.code === "UNAUTHENTICATED") askForKey(error);
    showError(error);
    showResult(null, loss);
  }
});

function showSnippet() {
  byId("code").textContent = LANGUAGES[state.language](state.call, { info: state.info, keyed: Boolean(key.get()) });
}

/** Sets p_t, Σ_{c≠t} and e^(−y p) with real subscripts and superscripts. */
function typeset(formula) {
  const script = (text, i) => {
    const tag = text[0] === "_" ? "sub" : "sup";
    return i % 2 ? element(tag, {}, text.slice(1).replace(/^[{(](.*)[})]$/, "$1")) : text;
  };
  const scripts = /([_^](?:\{[^{}]*\}|\([^()]*\)|\p{L}(?!\p{L})))/u;
  return prose(formula).flatMap((part) => (typeof part === "string" ? part.split(scripts).map(script) : part));
}

function choose(name) {
  const loss = state.losses.find((it) => it.name === name) ?? state.losses.find((it) => it.name === "cross_entropy");
  state.loss = loss;
  byId("loss").value = byId("name").textContent = loss.name;
  byId("summary").replaceChildren(...prose(loss.summary));
  byId("formula").replaceChildren(...typeset(loss.formula));
  showFields(loss, compute);
  compute();
}

function listLosses() {
  const select = byId("loss");
  const families = [...new Set(state.losses.map((loss) => loss.family))];
  const rank = (family) => (family === "regression" ? -1 : Number(family === "caffe"));
  for (const family of families.sort((a, b) => rank(a) - rank(b) || a.localeCompare(b))) {
    const members = state.losses.filter((loss) => loss.family === family);
    select.append(element("optgroup", { label: family }, members.map(({ name }) => element("option", {}, name))));
  }
  select.addEventListener("change", () => {
    history.replaceState(null, "", `?${new URLSearchParams({ loss: select.value })}`);
    choose(select.value);
  });
  const wide = matchMedia("(min-width: 960px)");
  wide.onchange = () => (select.size = wide.matches ? 20 : 0);
  wide.onchange();
}

async function copySnippet() {
  getSelection().selectAllChildren(byId("code"));
  // The clipboard API exists only on https and localhost.
  if (navigator.clipboard) await navigator.clipboard.writeText(byId("code").textContent);
  else document.execCommand("copy");
  getSelection().removeAllRanges();
  byId("copy").textContent = "Copied";
  setTimeout(() => (byId("copy").textContent = "Copy"), 1500);
}

function askForKey(error) {
  byId("key-error").textContent = key.get() ? `That key was refused: ${error.message}` : "";
  byId("key-form").hidden = false;
  byId("key").focus();
}

function build() {
  byId("app").hidden = false;
  byId("server").textContent = `v${state.info.version} on ${[...new Set(state.info.devices)].join(", ")}`;
  let pause;
  byId("call").addEventListener("input", () => {
    clearTimeout(pause);
    pause = setTimeout(compute, TYPING_PAUSE);
  });
  byId("call").addEventListener("submit", (event) => event.preventDefault());
  byId("copy").addEventListener("click", copySnippet);
  segments(byId("languages"), Object.keys(LANGUAGES), (index) => {
    state.language = Object.keys(LANGUAGES)[index];
    showSnippet();
  });
  listLosses();
  choose(new URLSearchParams(location.search).get("loss"));
  drawCurves(byId("residual"), RESIDUAL, state.losses);
  drawCurves(byId("margin"), MARGIN, state.losses);
  drawContours(byId("penalties"));
}

async function start() {
  try {
    [{ losses: state.losses }, state.info] = await Promise.all([request("v1/losses"), request("v1/info")]);
  } catch (error) {
    if (error.code === "UNAUTHENTICATED") return askForKey(error);
    Object.assign(byId("trouble"), { textContent: error.message, hidden: false });
    return;
  }
  const asked = !byId("key-form").hidden;
  byId("key-form").hidden = byId("trouble").hidden = true;
  if (state.loss) compute();
  else build();
  if (asked) byId("loss").focus();
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  key.set(byId("key").value);
  start();
});
start();
