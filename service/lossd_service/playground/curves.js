// Losses and their gradients over one variable. Each curve is one call with `reduction: "none"`.

import { batch } from "./api.js";
import { chart } from "./chart.js";
import { task } from "./connection.js";
import { element, fixed, legend, slider } from "./dom.js";

const REACH = 3;
const STEP = 0.01;
const XS = Array.from({ length: (2 * REACH) / STEP + 1 }, (_, i) => Math.round(i - REACH / STEP) * STEP);
const indexOf = (x) => Math.round((x + REACH) / STEP);

export const RESIDUAL = {
  variable: "residual p − t",
  target: 0,
  start: 1.5,
  ranges: { loss: [0, 4], gradient: [-4, 4] },
  option: { loss: "huber", name: "delta", label: "Huber's delta", min: 0.1, max: 3, step: 0.05, value: 1 },
  curves: [
    { label: "MSE", loss: "mse" },
    { label: "MAE", loss: "mae" },
    { label: "Huber", loss: "huber" },
    { label: "log-cosh", loss: "log_cosh", off: true },
  ],
};

export const MARGIN = {
  variable: "margin y·p",
  target: 1,
  start: -0.5,
  ranges: { loss: [0, 4], gradient: [-3, 0.5] },
  option: { loss: "hinge", name: "margin", label: "hinge's margin", min: 0, max: 2.5, step: 0.05, value: 1 },
  curves: [
    { label: "hinge", loss: "hinge" },
    { label: "logistic", loss: "logistic" },
    { label: "exponential", loss: "exponential" },
    { label: "0-1", loss: "zero_one" },
  ],
};

export function drawCurves(card, { variable, target, start, ranges, option, curves: wanted }, losses) {
  const curves = wanted.flatMap((it) => losses.filter(({ name }) => name === it.loss).map((loss) => ({ ...it, loss })));
  const { label, name, loss: tuned, ...limits } = option;
  const probe = slider(variable, { min: -REACH, max: REACH, step: STEP, value: start }, draw);
  const tuner = slider(label, limits, () => compute());
  const error = element("p", { class: "error", role: "alert" });
  const titles = Object.keys(ranges);
  const charts = titles.map((title) =>
    chart({ label: `The ${title} over the ${variable}`, xs: XS, range: ranges[title], point: probe.set }),
  );
  const table = legend(card, titles, curves);
  const captioned = charts.flatMap(({ node }, i) => [element("p", { class: "eyebrow" }, titles[i]), node]);
  card.append(error, ...captioned, table.node, probe.node, tuner.node);

  let results = [];
  function draw() {
    const index = indexOf(probe.input.valueAsNumber);
    const values = results.map(({ terms, gradients }) => [terms, Object.values(gradients ?? {})[0] ?? []]);
    charts.forEach((it, column) => it.draw(values.map((pair) => pair[column]), index));
    table.fill(values.map((pair) => pair.map((ys) => (ys.length ? fixed(ys[index]) : "none"))));
  }

  const call = ({ loss }) => ({
    loss: loss.name,
    gradient: loss.differentiable,
    [loss.forms[0][0]]: XS,
    target: XS.map(() => target),
    reduction: "none",
    ...(loss.name === tuned && { [name]: tuner.input.valueAsNumber }),
  });
  function show(replies, message = "") {
    results = replies;
    error.textContent = message;
    draw();
  }
  const compute = task(card, {
    load: (signal) => batch(curves.map(call), signal),
    show,
    fail: ({ message }) => show([], message),
  });
  compute();
}
