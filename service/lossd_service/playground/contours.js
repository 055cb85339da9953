// The L1 and L2 penalties over two weights, and the best fit of a small regression that each allows.

import { batch, latest } from "./api.js";
import { element, fixed, slider, svg } from "./dom.js";

const LEVELS = [0.25, 0.5, 0.75, 1, 1.25]; // where each contour crosses an axis
const BOLD = LEVELS.indexOf(1);
const RADII = Array.from({ length: 27 }, (_, i) => i / 20);
const ANGLES = Array.from({ length: 180 }, (_, i) => (i * Math.PI) / 90);
const PENALTIES = [
  { label: "L1", loss: "l1_penalty" },
  { label: "L2", loss: "l2_penalty" },
];
const FEATURES = [[1, 0.25], [-0.1, 1.15]];
const UNIT = 100;

const along = (angle, radius, [x, y] = [0, 0]) => [x + radius * Math.cos(angle), y + radius * Math.sin(angle)];
const dot = (a, b) => a[0] * b[0] + a[1] * b[1];
const total = (terms) => terms[0] + terms[1];
const screen = ([x, y]) => [(x * UNIT).toFixed(1), (-y * UNIT).toFixed(1)];
const outline = (points, name) => svg("polygon", { points: points.map(screen).join(" "), class: name });

function mark(point, name) {
  const [cx, cy] = screen(point);
  return svg("circle", { cx, cy, r: 5, class: name });
}

/** Where values that grow along a ray pass a level, between two of the RADII. */
function crossing(values, level) {
  const i = values.findIndex((value) => value >= level);
  return RADII[i - 1] + ((level - values[i - 1]) / (values[i] - values[i - 1])) * (RADII[i] - RADII[i - 1]);
}

/** For each penalty, its contours. The service gives the penalty at points along rays from the origin. */
async function penaltyContours() {
  const onAxis = LEVELS.map((level) => [level, 0]);
  const coefficients = [...onAxis, ...ANGLES.flatMap((angle) => RADII.map((radius) => along(angle, radius)))];
  const results = await batch(PENALTIES.map(({ loss }) => ({ loss, coefficients, reduction: "none" })));
  return results.map(({ terms }) => {
    const values = terms.map(total);
    const levels = values.splice(0, LEVELS.length);
    const ray = (i) => values.slice(i * RADII.length, (i + 1) * RADII.length);
    return levels.map((level) => ANGLES.map((angle, i) => along(angle, crossing(ray(i), level))));
  });
}

/** A call for the squared error at many weights at once, where `free` fits exactly. */
const errors = (weights, free) => ({
  loss: "mse",
  prediction: weights.map((w) => FEATURES.map((row) => dot(row, w))),
  target: weights.map(() => FEATURES.map((row) => dot(row, free))),
  reduction: "none",
});

export function drawContours(card) {
  const error = element("p", { class: "error", role: "alert" });
  const [contours, fits] = [svg("g"), svg("g")];
  const axes = [
    svg("path", { d: "M-135 0H250M0 -190V145", class: "axis" }),
    svg("text", { x: 248, y: -7, "text-anchor": "end" }, "w₁"),
    svg("text", { x: 7, y: -178 }, "w₂"),
  ];
  const description = "Diamonds of equal L1 penalty and circles of equal L2 penalty, over two weights";
  const picture = svg("svg", { viewBox: "-135 -190 385 335", role: "img", "aria-label": description }, axes, contours, fits);
  const sliders = [
    slider("free fit's w₁", { min: 1.1, max: 2, step: 0.05, value: 1.55 }, () => fit()),
    slider("free fit's w₂", { min: -1.4, max: 1.8, step: 0.05, value: 0.4 }, () => fit()),
  ];
  const cells = PENALTIES.map(() => [element("td"), element("td")]);
  const row = ({ label }, i) => {
    const toggle = ({ target }) => picture.classList.toggle(`without-${i}`, !target.checked);
    const box = element("input", { type: "checkbox", checked: true, class: `series-${i}`, onchange: toggle });
    return element("tr", {}, element("th", { scope: "row" }, element("label", {}, box, `best within ${label}`)), cells[i]);
  };
  const head = element("tr", {}, element("td"), ["w₁", "w₂"].map((name) => element("th", { scope: "col" }, name)));
  card.append(
    error,
    picture,
    element("p", { class: "hint" }, "Dashed: equal squared error around the fit with no penalty."),
    element("table", { class: "legend" }, element("thead", {}, head), element("tbody", {}, PENALTIES.map(row))),
    ...sliders.map(({ node }) => node),
  );

  let shapes;
  const fit = latest(async () => {
    const free = sliders.map(({ input }) => input.valueAsNumber);
    try {
      shapes ??= await penaltyContours();
      const around = ANGLES.map((angle) => along(angle, 1, free));
      const results = await batch([around, ...shapes.map((it) => it[BOLD])].map((weights) => errors(weights, free)));
      const [atOne, ...onContours] = results.map(({ terms }) => terms.map(total));
      const best = onContours.map((costs, i) => {
        const cost = Math.min(...costs);
        const point = shapes[i][BOLD][costs.indexOf(cost)];
        point.forEach((w, axis) => (cells[i][axis].textContent = fixed(w)));
        // The error grows with the square of the distance from the free fit.
        const ellipse = ANGLES.map((angle, k) => along(angle, Math.sqrt(cost / atOne[k]), free));
        return svg("g", { class: `series-${i}` }, outline(ellipse, "fit"), mark(point, "best"));
      });
      const rings = (levels) => levels.map((points, k) => outline(points, k === BOLD ? "contour bold" : "contour"));
      contours.replaceChildren(...shapes.map((levels, i) => svg("g", { class: `series-${i}` }, rings(levels))));
      fits.replaceChildren(...best, mark(free, "free"));
      error.textContent = "";
    } catch ({ message }) {
      error.textContent = message;
    }
  });
  fit();
}
