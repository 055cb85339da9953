// Losses and their gradients over one variable. Each curve is one call with `reduction: "none"`.

import { batch, latest } from "./api.js";
import { element, fixed, slider } from "./dom.js";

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

const colour = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(name);

function chart(container, range, curves, probe, point) {
  const axis = { stroke: colour("--muted"), font: "11px system-ui, sans-serif", ticks: { show: false } };
  axis.grid = { stroke: colour("--grid"), width: 1 };
  const plot = new uPlot(
    {
      width: container.clientWidth,
      height: container.clientHeight,
      padding: [8, 8, 0, 0],
      legend: { show: false },
      cursor: { x: false, y: false, points: { show: false }, drag: { x: false, y: false } },
      scales: { x: { time: false }, y: { range } },
      axes: [{ ...axis, size: 22, gap: 4, space: 20, incrs: [1] }, { ...axis, size: 26, space: 22, incrs: [1, 2] }],
      series: [{}, ...curves.map((it, i) => ({ stroke: colour(`--series-${i}`), width: 2.2, pxAlign: 0, show: !it.off }))],
      hooks: {
        setCursor: [({ cursor }) => cursor.idx != null && cursor.left >= 0 && point(XS[cursor.idx])],
        draw: [(drawn) => drawProbe(drawn, probe())],
      },
    },
    [XS, ...curves.map(() => [])],
    container,
  );
  new ResizeObserver(() => plot.setSize({ width: container.clientWidth, height: container.clientHeight })).observe(container);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw(false, true));
  return plot;
}

function drawProbe(plot, x) {
  const { ctx, bbox } = plot;
  const left = plot.valToPos(x, "x", true);
  ctx.save();
  ctx.fillStyle = colour("--muted")();
  ctx.fillRect(left - 0.5, bbox.top, 1, bbox.height);
  plot.series.forEach((series, i) => {
    const y = plot.data[i][indexOf(x)];
    if (!i || !series.show || y == null || y < plot.scales.y.min || y > plot.scales.y.max) return;
    ctx.fillStyle = series.stroke();
    ctx.beginPath();
    ctx.arc(left, plot.valToPos(y, "y", true), 3.5 * devicePixelRatio, 0, 2 * Math.PI);
    ctx.fill();
  });
  ctx.restore();
}

export function drawCurves(card, { variable, target, start, ranges, option, curves: wanted }, losses) {
  const curves = wanted.flatMap((it) => losses.filter(({ name }) => name === it.loss).map((loss) => ({ ...it, loss })));
  const probe = slider(variable, { min: -REACH, max: REACH, step: STEP, value: start }, read);
  const { label, name, loss: tuned, ...limits } = option;
  const tuner = slider(label, limits, () => compute());
  const error = element("p", { class: "error", role: "alert" });
  const cells = curves.map(() => [element("td"), element("td")]);
  const row = (curve, i) => {
    const toggle = ({ target: box }) => charts.forEach((it) => it.setSeries(i + 1, { show: box.checked }));
    const box = element("input", { type: "checkbox", checked: !curve.off, class: `series-${i}`, onchange: toggle });
    return element("tr", {}, element("th", { scope: "row" }, element("label", {}, box, curve.label)), cells[i]);
  };
  const frames = Object.keys(ranges).map((title) =>
    element("div", { class: `chart ${title}`, role: "img", "aria-label": `The ${title} over the ${variable}` }),
  );
  const head = element("tr", {}, element("td"), Object.keys(ranges).map((it) => element("th", { scope: "col" }, it)));
  card.append(
    error,
    ...Object.keys(ranges).flatMap((title, i) => [element("p", { class: "eyebrow" }, title), frames[i]]),
    element("table", { class: "legend" }, element("thead", {}, head), element("tbody", {}, curves.map(row))),
    probe.node,
    tuner.node,
  );
  const at = () => probe.input.valueAsNumber;
  const point = (x) => indexOf(x) !== indexOf(at()) && probe.set(x);
  const charts = Object.values(ranges).map((range, i) => chart(frames[i], range, curves, at, point));

  function read() {
    charts.forEach((plot, column) => {
      cells.forEach((pair, i) => {
        const y = plot.data[i + 1][indexOf(at())];
        pair[column].textContent = y == null ? "none" : fixed(y);
      });
      plot.redraw(false);
    });
  }

  const compute = latest(async () => {
    const call = ({ loss }) => ({
      loss: loss.name,
      gradient: loss.differentiable,
      [loss.forms[0][0]]: XS,
      target: XS.map(() => target),
      reduction: "none",
      ...(loss.name === tuned && { [name]: tuner.input.valueAsNumber }),
    });
    try {
      const results = await batch(curves.map(call));
      charts[0].setData([XS, ...results.map((it) => it.terms)]);
      charts[1].setData([XS, ...results.map((it) => Object.values(it.gradients ?? {})[0] ?? XS.map(() => null))]);
      error.textContent = "";
      read();
    } catch ({ message }) {
      error.textContent = message;
    }
  });
  compute();
}
