// Memory over the step, and the roofline.
"use strict";

const FRAME = { width: 660, left: 72, right: 648, top: 22 };
const CATEGORY_COLOURS = { params: 0, buffers: 4, optimizer: 1, grads: 2, inputs: 7, activations: 5, temporaries: 3, gathered: 4 };

const chart = (height, ...children) => svg("svg", { viewBox: `0 0 ${FRAME.width} ${height}`, role: "img" }, children);
const label = (x, y, text, anchor = "middle", kind = "") => svg("text", { x, y, "text-anchor": anchor, class: kind }, text);
const level = (y, kind = "grid") => svg("line", { x1: FRAME.left, x2: FRAME.right, y1: y, y2: y, class: kind });

// A scale from zero to `most`, and its grid lines at round numbers.
function axis(most, bottom, format, base = 10) {
  const y = (value) => bottom - ((bottom - FRAME.top) * value) / (most || 1);
  const unit = base ** Math.floor(Math.log((most || 1) / 3) / Math.log(base));
  const step = unit * [1, 2, 5, 10].find((factor) => most / (unit * factor) <= 6);
  const ticks = Array.from({ length: Math.floor(most / step) + 1 }, (_, at) => at * step);
  return [y, ticks.map((tick) => [level(y(tick)), label(FRAME.left - 6, y(tick) + 4, format(tick), "end")])];
}

function drawMemory() {
  const { categories, points, phases, peak, place, limit, largest: tensors } = data.memory, BOTTOM = 270;
  const top = sum(points[peak]), showLimit = limit < 1.5 * top;
  const [y, grid] = axis(showLimit ? Math.max(top, limit) : top, BOTTOM, bytes, 2);
  // The optimizer is one point among thousands, and needs room to be seen.
  const widths = [...phases].map((phase) => (phase === "o" ? Math.max(1, points.length / 14) : 1)), edges = [FRAME.left];
  const unit = (FRAME.right - FRAME.left) / sum(widths);
  for (const width of widths) edges.push(edges.at(-1) + width * unit);
  const used = categories.map((name, at) => [name, at]).filter(([, at]) => points.some((point) => point[at] > top / 500));
  const areas = used.map(([name, at]) => {
    const outline = points.map((point, step) => `V${y(sum(point.slice(0, at + 1))).toFixed(1)}H${edges[step + 1].toFixed(1)}`);
    return svg("path", { d: `M${FRAME.left},${BOTTOM}${outline.join("")}V${BOTTOM}z`, style: `fill:${palette(CATEGORY_COLOURS[name])}` });
  });
  const names = [["f", "forward"], ["b", "backward"], ["o", "update"]].filter(([key]) => phases.includes(key))
    .map(([key, name]) => label((edges[phases.indexOf(key)] + edges[phases.lastIndexOf(key) + 1]) / 2, BOTTOM + 16, name));
  const x = (edges[peak] + edges[peak + 1]) / 2;
  byId("memory").append(
    chart(BOTTOM + 22, grid, areas.reverse(), names,
      showLimit && [level(y(limit), "limit"), label(FRAME.left + 4, y(limit) - 5, `limit ${bytes(limit)}`, "start")],
      svg("circle", { cx: x, cy: y(top), r: 4, style: "fill:var(--ink)" }),
      label(x, y(top) - 9, `peak ${bytes(top)}`, x > 560 ? "end" : "middle", "strong")),
    el("div", { class: "legend" }, legend(used.map(([name]) => [name, palette(CATEGORY_COLOURS[name])]))),
    el("p", { style: "margin-top:8px" }, `The peak falls in ${place}.`),
    textTable({ columns: ["Largest then", "Category", "Bytes"], rows: tensors.map(([name, kind, size]) => [name, kind, bytes(size)]), text_columns: [0, 1] }),
  );
}

function drawRoofline() {
  const BOTTOM = 400, MOST_POINTS = 40, groups = new Map(), whole = sum(ops.map((op) => op.time));
  for (const op of ops.filter((each) => each.flops && each.traffic && each.time)) {
    const key = `${op.op} ${op.shape} ${op.flops}`, group = groups.get(key) ?? { ...op, calls: 0 };
    group.calls++;
    groups.set(key, group);
  }
  const { flops: peak, bandwidth } = data.device, ridge = peak / bandwidth;
  // Ops on a few bytes lie decades below the roof, and would squeeze the others into a corner.
  const near = (op) => op.traffic / op.time > bandwidth / 100 || op.flops / op.time > peak / 100;
  const hot = [...groups.values()].sort((a, b) => b.time * b.calls - a.time * a.calls)
    .filter((op) => op.time * op.calls > whole / (near(op) ? 1000 : 50)).slice(0, MOST_POINTS);
  const range = (values) => [Math.floor(Math.log10(Math.min(...values))), Math.ceil(Math.log10(Math.max(...values)))];
  const [x0, x1] = range([ridge / 10, ridge * 3, ...hot.map((op) => op.flops / op.traffic)]);
  const [y0, y1] = range([peak, bandwidth * 10 ** x0, ...hot.map((op) => op.flops / op.time)]);
  const x = (value) => FRAME.left + ((FRAME.right - FRAME.left) * (Math.log10(value) - x0)) / (x1 - x0);
  const y = (value) => BOTTOM - ((BOTTOM - FRAME.top) * (Math.log10(value) - y0)) / (y1 - y0);
  const decades = (from, to) => Array.from({ length: to - from + 1 }, (_, at) => 10 ** (from + at));
  const kinds = [...new Set(hot.map((op) => op.op))].slice(0, 7);
  const colour = (op) => (kinds.includes(op) ? palette([0, 5, 2, 1, 3, 6, 7][kinds.indexOf(op)]) : palette(4));
  byId("roofline").append(
    chart(BOTTOM + 38,
      decades(y0, y1).map((tick) => [level(y(tick)), label(FRAME.left - 6, y(tick) + 4, count(tick), "end")]),
      decades(x0, x1).map((tick) => label(x(tick), BOTTOM + 16, String(+tick.toPrecision(1)), tick === 10 ** x1 ? "end" : "middle")),
      label(FRAME.left, 12, "FLOP/s", "end"), label((FRAME.left + FRAME.right) / 2, BOTTOM + 34, "FLOPs for each byte moved"),
      svg("path", { class: "roof", d: `M${FRAME.left},${y(bandwidth * 10 ** x0)}L${x(ridge)},${y(peak)}H${FRAME.right}` }),
      hot.map((op) => svg("circle", {
        cx: x(op.flops / op.traffic), cy: y(op.flops / op.time), r: 3 + 20 * Math.sqrt((op.time * op.calls) / whole),
        style: `fill:${colour(op.op)};fill-opacity:.7;stroke:var(--card)`,
      }, svg("title", {}, `${op.op} ${op.shape} ×${op.calls}: ${seconds(op.time * op.calls)}, bound by ${op.bound}`)))),
    el("div", { class: "legend" }, legend(kinds.map((op) => [op, colour(op)])), "area: share of the time"),
  );
}
