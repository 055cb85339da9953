// Keeps a page true to its server: asks for a key, notices when the server goes, and catches up when it returns.

import { key, request } from "./api.js";
import { byId, element, showMessage } from "./dom.js";

const HEARTBEAT = 2000;
const PATIENCE = 4000;
const WAITED_OUT = ["UNAUTHENTICATED", "UNAVAILABLE"]; // every task starts again once these are over
const tasks = [];
let isDown = false;

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * A part of the page that the server fills: `load(signal)` asks, and `show(reply)` or `fail(error)` follows.
 * Returns the function that starts it, after a delay. A start cancels the one before, whose reply never shows.
 */
export function task(region, { load, show, fail }) {
  let newest;
  async function start(delay = 0) {
    newest?.abort();
    const { signal } = (newest = new AbortController());
    region?.setAttribute("aria-busy", "true");
    try {
      await pause(delay);
      signal.throwIfAborted();
      const reply = await load(signal);
      signal.throwIfAborted();
      show(reply);
    } catch (error) {
      if (signal.aborted) return;
      if (error.code === "UNAUTHENTICATED") askForKey(error);
      if (error.code === "UNAVAILABLE") setDown(true);
      fail?.(error);
    }
    region?.removeAttribute("aria-busy");
  }
  tasks.push(start);
  return start;
}

/** A task that starts again by itself while the page is in view. A slow one rests longer, to spare the server. */
export function liveTask(region, { load, show, fail }) {
  let timer, began;
  const again = () => (document.hidden ? rest(0) : start());
  const rest = (took) => (timer = setTimeout(again, Math.max(HEARTBEAT, 4 * took)));
  const start = task(region, {
    load(signal) {
      clearTimeout(timer);
      began = performance.now();
      return load(signal);
    },
    show(reply) {
      show(reply);
      rest(performance.now() - began);
    },
    fail(error) {
      fail(error);
      if (!WAITED_OUT.includes(error.code)) rest(performance.now() - began);
    },
  });
  return start;
}

/** Starts the page, given the server's /v1/info. That happens again whenever the server returns. */
export function connect({ load, show }) {
  document.querySelector("main").prepend(keyForm, outage, trouble);
  const start = task(null, {
    load: (signal) => Promise.all([request("v1/info", signal), load?.(signal)]),
    show([info, loaded]) {
      byId("server").textContent = `v${info.version} on ${[...new Set(info.devices)].join(", ")}`;
      keyForm.hidden = trouble.hidden = true;
      byId("app").hidden = false;
      show(info, loaded);
    },
    fail: ({ code, message }) => showMessage(trouble, WAITED_OUT.includes(code) ? "" : message),
  });
  start();
  watch();
}

const restartTasks = () => tasks.forEach((start) => start());

async function watch() {
  for (;;) {
    if (!document.hidden) {
      const probe = fetch("healthz", { cache: "no-store", signal: AbortSignal.timeout(PATIENCE) });
      setDown(!(await probe.then((reply) => reply.ok, () => false)));
    }
    await pause(HEARTBEAT);
  }
}

function setDown(down) {
  if (isDown && !down) restartTasks();
  isDown = down;
  outage.hidden = !down;
  byId("server").classList.toggle("down", down);
  byId("server").title = down ? "Not answering" : "Answering";
}

function askForKey(error) {
  byId("key-error").textContent = key.get() ? `That key was refused: ${error.message}` : "";
  if (!keyForm.hidden) return;
  keyForm.hidden = false;
  byId("key").focus();
}

function useKey(event) {
  event.preventDefault();
  key.set(byId("key").value);
  restartTasks();
}

const notice = (id, text) => element("p", { id, class: "notice", role: "alert", hidden: true }, text);
const outage = notice("outage", "The server is not answering. This page will catch up when it does.");
const trouble = notice("trouble");
const keyForm = element(
  "form",
  { class: "card key", hidden: true, onsubmit: useKey },
  element("h1", {}, "This server needs a key"),
  element("label", { for: "key" }, "API key"),
  element(
    "div",
    { class: "inline" },
    element("input", { id: "key", type: "password", autocomplete: "off", required: true }),
    element("button", { class: "primary" }, "Use this key"),
  ),
  element("p", { id: "key-error", class: "error", role: "alert" }),
  element("p", { class: "hint" }, "It is sent only to this server, and kept only until you close the tab."),
);
