// Starts /runs: the list of runs or, with ?run=NAME, that run's live report.

import { connect } from "./connection.js";
import { showRunList } from "./run-list.js";
import { showRun } from "./run-report.js";

const query = new URLSearchParams(location.search);
let isStarted = false;

connect({
  show() {
    if (isStarted) return;
    isStarted = true;
    if (query.get("run")) showRun(query.get("run"));
    else showRunList(query.get("after"));
  },
});
