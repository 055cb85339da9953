// The L1 and L2 penalties over two weights, and the best fit of a small regression that each allows.

import { batch } from "./api.js";
import { task } from "./connection.js";
import { element, fixed, legend, slider, svg } from "./dom.js";

const LEVELS = [0.25, 0.5, 0.75, 1, 1.25]; // where each contour crosses an axis
const STEP = Math.PI / 90;
const ANGLES = Array.from({ length: 180 }, (_, i) => i * STEP);
const ZOOM = 100;
const PENALTIES = [
  { label: "best within L1", loss: "l1_penalty", degree: 1, equation: "|w₁| + |w₂| = 1" },
  { label: "best within L2", loss: "l2_penalty", degree: 2, equation: "w₁² + w₂² = 1" },
];
const FEATURES = [[1, 0.25], [-0.1, 1.15]];
const UNIT = 100;

const along = (angle, radius, [x, y] = [0, 0]) => [x + radius * Math.cos(angle), y + radius * Math.sin(angle)];
const dot = (a, b) => a[0] * b[0] + a[1] * b[1];
const totals = ({ terms }) => terms.map((pair) => pair[0] + pair[1]);
const isZero = (weight) => Math.abs(weight) < 1e-12;
const screen = ([x, y]) => [(x * UNIT).toFixed(1), (-y * UNIT).toFixed(1)];
const outline = (points, name) => svg("polygon", { points: points.map(screen).join(" "), class: name });
const mark = (point, name) => svg("circle", { cx: screen(point)[0], cy: screen(point)[1], r: 5, class: name });
const caption = (point, text, anchor) => svg("text", { x: screen(point)[0], y: screen(point)[1], "text-anchor": anchor }, text);

/** The points, at these angles, of the penalty's contour through (1, 0). It grows as a power of the radius. */
async function contour({ loss, degree }, angles, signal) {
  const coefficients = [0, ...angles].map((angle) => along(angle, 1));
  const [level, ...values] = totals((await batch([{ loss, coefficients, reduction: "none" }], signal))[0]);
  return angles.map((angle, i) => along(angle, (level / values[i]) ** (1 / degree)));
}

/** The squared error at many weights at once, where `free` fits exactly. */
async function errors(weights, free, signal) {
  const predict = (w) => FEATURES.map((row) => dot(row, w));
  const call = { loss: "mse", prediction: weights.map(predict), target: weights.map(() => predict(free)), reduction: "none" };
  return totals((await batch([call], signal))[0]);
}

/** The best of the contour's points, and then twice the best of much closer points around that one. */
async function bestFit(penalty, free, signal) {
  penalty.shape ??= await contour(penalty, ANGLES, signal);
  let [angles, points] = [ANGLES, penalty.shape];
  for (let round = 1; ; round++) {
    const costs = await errors(points, free, signal);
    const best = costs.indexOf(Math.min(...costs));
    if (round === 3) return { point: points[best], cost: costs[best] };
    angles = Array.from({ length: 2 * ZOOM + 1 }, (_, i) => angles[best] + ((i - ZOOM) * STEP) / ZOOM ** round);
    points = await contour(penalty, angles, signal);
  }
}

function drawPenalty({ shape, equation }, i) {
  const ring = (level) => outline(shape.map((w) => w.map((it) => it * level)), level === 1 ? "contour bold" : "contour");
  return svg("g", { class: `series-${i}` }, LEVELS.map(ring), caption([-1.33, 1.72 - 0.19 * i], equation));
}

function drawAxes() {
  return [
    svg("path", { d: "M-135 0H250M0 -190V145M-100 -4v8M100 -4v8M200 -4v8M-4 -100h8M-4 100h8", class: "axis" }),
    caption([2.48, 0.07], "w₁", "end"),
    caption([0.07, 1.78], "w₂"),
    [-1, 1, 2].map((w) => caption([w, -0.19], fixed(w, 0), "middle")),
    [-1, 1].map((w) => caption([-0.09, w * 1.06 - 0.04], fixed(w, 0), "end")),
  ];
}

export function drawContours(card) {
  const error = element("p", { class: "error", role: "alert" });
  const [contours, fits, outcome] = [svg("g"), svg("g"), element("span")];
  const description = "Diamonds of equal L1 penalty and circles of equal L2 penalty, over two weights";
  const attributes = { class: "contours", viewBox: "-135 -190 385 335", role: "img", "aria-label": description };
  const sliders = [
    slider("free fit's w₁", { min: 1.1, max: 2, step: 0.05, value: 1.55 }, () => fit()),
    slider("free fit's w₂", { min: -1.4, max: 1.8, step: 0.05, value: 0.4 }, () => fit()),
  ];
  const table = legend(card, ["w₁", "w₂"], PENALTIES);
  card.append(
    error,
    svg("svg", attributes, contours, drawAxes(), fits),
    element("p", { class: "hint" }, "Solid rings have equal penalty, and dashed rings equal squared error. ", outcome),
    table.node,
    ...sliders.map(({ node }) => node),
  );

  async function load(signal) {
    const free = sliders.map(({ input }) => input.valueAsNumber);
    const around = errors(ANGLES.map((angle) => along(angle, 1, free)), free, signal);
    const [atOne, ...best] = await Promise.all([around, ...PENALTIES.map((it) => bestFit(it, free, signal))]);
    return { free, atOne, best };
  }

  function show({ free, atOne, best }) {
    // The error grows with the square of the distance from the free fit.
    const ellipse = (cost) => ANGLES.map((angle, k) => along(angle, Math.sqrt(cost / atOne[k]), free));
    const drawFit = ({ point, cost }, i) => svg("g", { class: `series-${i}` }, outline(ellipse(cost), "fit"), mark(point, "best"));
    contours.replaceChildren(...PENALTIES.map(drawPenalty));
    fits.replaceChildren(...best.map(drawFit), mark(free, "free"), caption([free[0] + 0.08, free[1] - 0.04], "free fit"));
    table.fill(best.map(({ point }) => point.map((w) => (isZero(w) ? "exactly 0" : fixed(w, 3)))));
    outcome.textContent = best[0].point.some(isZero) ? "Here L1 drops a weight." : "Move w₂ towards 0, and L1 drops it.";
    error.textContent = "";
  }

  function fail({ message }) {
    fits.replaceChildren();
    table.fill([]);
    outcome.textContent = "";
    error.textContent = message;
  }

  const fit = task(card, { load, show, fail });
  fit();
}
