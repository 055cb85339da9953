// Starts the playground: the list of losses, the call and the plots.

import { addressOf, readAddress, recall, remember } from "./address.js";
import { request } from "./api.js";
import { connect, task } from "./connection.js";
import { drawContours } from "./contours.js";
import { MARGIN, RESIDUAL, drawCurves } from "./curves.js";
import { byId, element, prose, segments } from "./dom.js";
import { FORM, readCall, showError, showFields } from "./form.js";
import { explainSymbols, typeset } from "./formula.js";
import { showNoResult, showResult } from "./result.js";
import { LANGUAGES } from "./snippets.js";

const FIRST_LOSS = "cross_entropy";
const TYPING_PAUSE = 200;
const state = { losses: null, info: null, place: null, loss: null, call: null, language: Object.keys(LANGUAGES)[0] };

const compute = task(byId("answer"), {
  load(signal) {
    if (!state.place) return null;
    history.replaceState(null, "", addressOf(state.place));
    const name = encodeURIComponent(state.place.loss);
    if (!state.loss) return request(`v1/losses/${name}`, signal); // whose error names the nearest losses
    return state.call && request(`v1/${state.call.method}/${name}`, signal, state.call.fields);
  },
  show(result) {
    if (!state.call) return;
    showError(null);
    showResult(result, state.loss);
  },
  fail(error) {
    if (!state.loss) return byId("summary").replaceChildren(...prose(error.message));
    showError(error);
    showNoResult("No result");
  },
});

/** Reads the fields at once, so that the code to copy is never that of an earlier call. */
function update(delay) {
  remember(state.place);
  byId("reset").hidden = !state.place.edits.size;
  state.call = state.loss && readCall(state.loss);
  if (!state.call) showNoResult("No result");
  showSnippet();
  compute(delay);
}

function showSnippet() {
  const { call, info, language } = state;
  byId("code").textContent = call ? LANGUAGES[language](call, info) : "# Correct the marked field to see the call.";
  byId("copy").disabled = !call;
}

function show(place) {
  const name = place.loss || FIRST_LOSS;
  const loss = state.losses.find((it) => it.name === name);
  Object.assign(state, { loss, place: { ...place, loss: name } });
  document.title = `${name} · lossd playground`;
  byId("loss").value = byId("name").textContent = name;
  byId("card").classList.toggle("unknown", !loss);
  byId("summary").replaceChildren(...prose(loss?.summary ?? "There is no such loss."));
  if (loss) {
    byId("formula").replaceChildren(...typeset(loss.formula));
    byId("symbols").replaceChildren(...explainSymbols(loss));
    showFields(loss, state.losses, place.edits);
  }
  showNoResult("Computing…");
  update();
}

/** Goes on to another place, so that Back returns to this one. */
function visit(change) {
  history.replaceState(null, "", addressOf(state.place));
  const place = { ...state.place, atPlots: false, ...change };
  history.pushState(null, "", addressOf(place));
  show(place);
}

function edit({ target }) {
  state.place.edits.set(target.name, target.value);
  if (target.name !== FORM) return update(TYPING_PAUSE);
  show(state.place);
  byId("forms").querySelector(":checked").focus();
}

function listLosses() {
  const select = byId("loss");
  const families = [...new Set(state.losses.map((loss) => loss.family))];
  const rank = (family) => (family === "regression" ? -1 : Number(family === "caffe"));
  for (const family of families.sort((a, b) => rank(a) - rank(b) || a.localeCompare(b))) {
    const members = state.losses.filter((loss) => loss.family === family);
    select.append(element("optgroup", { label: family }, members.map(({ name }) => element("option", {}, name))));
  }
  select.addEventListener("change", () => visit({ loss: select.value, edits: recall(select.value) }));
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

function build() {
  byId("call").addEventListener("input", edit);
  byId("call").addEventListener("submit", (event) => event.preventDefault());
  byId("reset").addEventListener("click", () => visit({ edits: new URLSearchParams() }));
  byId("copy").addEventListener("click", copySnippet);
  byId("to-plots").addEventListener("click", (event) => {
    event.preventDefault();
    if (!state.place.atPlots) visit({ atPlots: true });
    byId("compare").scrollIntoView();
  });
  addEventListener("popstate", () => show(readAddress()));
  segments(byId("languages"), "language", Object.keys(LANGUAGES), state.language);
  byId("languages").addEventListener("change", ({ target }) => {
    state.language = target.value;
    showSnippet();
  });
  listLosses();
  const place = readAddress();
  show(place.edits.size ? place : { ...place, edits: recall(place.loss || FIRST_LOSS) });
  drawCurves(byId("residual"), RESIDUAL, state.losses);
  drawCurves(byId("margin"), MARGIN, state.losses);
  drawContours(byId("penalties"));
  if (place.atPlots) byId("compare").scrollIntoView();
}

connect({
  load: (signal) => request("v1/losses", signal),
  show(info, { losses }) {
    Object.assign(state, { info, losses });
    if (state.place) showSnippet();
    else build();
  },
});
