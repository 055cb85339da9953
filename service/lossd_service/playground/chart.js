// A line chart with a probe. Its lines stretch with the page, and its text and dots do not.

import { fixed, svg } from "./dom.js";

const percent = (value, [from, to]) => `${((value - from) / (to - from)) * 100}%`;

function ticks([low, high], step) {
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

/** `point(x)` hears where the pointer is. `draw(series, index)` shows the values over `xs`, probed at an index. */
export function chart({ label, xs, range: [low, high], point }) {
  const domain = [xs[0], xs.at(-1)];
  const [left, top] = [(x) => percent(x, domain), (y) => percent(y, [high, low])];
  const upright = (x, name) => svg("line", { x1: left(x), x2: left(x), y2: "100%", class: name });
  const grid = [
    ticks(domain, 1).map((x) => [
      upright(x, x ? "grid" : "axis"),
      svg("text", { x: left(x), y: "100%", dy: 15, "text-anchor": "middle" }, fixed(x, 0)),
    ]),
    ticks([low, high], high - low > 5 ? 2 : 1).map((y) => [
      svg("line", { y1: top(y), y2: top(y), x2: "100%", class: y ? "grid" : "axis" }),
      svg("text", { x: -7, y: top(y), dy: 4, "text-anchor": "end" }, fixed(y, 0)),
    ]),
  ];
  const viewBox = [domain[0], -high, domain[1] - domain[0], high - low].join(" ");
  const [lines, probe] = [svg("svg", { viewBox, preserveAspectRatio: "none" }), svg("g")];
  const follow = ({ clientX }) => {
    const box = node.getBoundingClientRect();
    point(domain[0] + ((clientX - box.left) / box.width) * (domain[1] - domain[0]));
  };
  const attributes = { class: "chart", role: "img", "aria-label": label, onpointerdown: follow, onpointermove: follow };
  const node = svg("svg", attributes, grid, lines, probe);

  function draw(series, index) {
    const line = (ys, i) => svg("polyline", { class: `series-${i}`, points: ys.map((y, k) => `${xs[k]},${-y}`).join(" ") });
    const dot = ({ [index]: y }, i) =>
      y >= low && y <= high ? svg("circle", { class: `series-${i}`, cx: left(xs[index]), cy: top(y), r: 3.5 }) : [];
    lines.replaceChildren(...series.map(line));
    probe.replaceChildren(upright(xs[index], "probe"), ...series.flatMap(dot));
  }
  return { node, draw };
}
