// Memory over the step, and the largest tensors at its peak.
"use strict";

function drawMemory() {
  const { categories, points, phases, peak, place, limit } = data.memory, BOTTOM = 200;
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
  const x = (edges[peak] + edges[peak + 1]) / 2, op = ops[data.memory.peakOp];
  const atPeak = () => ({ ...(op ? ofOp(op) : ofModel()), facts: [["Peak", `${bytes(top)}, in ${place}`]] });
  byId("memory").append(
    chart("Memory by category", BOTTOM + 22, grid, areas.reverse(), names,
      showLimit && [level(y(limit), "limit"), label(FRAME.left + 4, y(limit) - 5, `limit ${bytes(limit)}`, "start", "halo")],
      svg("circle", { cx: x, cy: y(top), r: 4, style: "fill:var(--ink)" }),
      label(x, y(top) - 9, `peak ${bytes(top)}`, x > FRAME.right - 60 ? "end" : "middle", "strong halo")),
    el("div", { class: "legend" }, legend([...used.map(([name]) => [name, palette(CATEGORY_COLOURS[name])]), showLimit && ["limit", "var(--bad)", "dashes"]])),
    el("p", { class: "caption" }, "The peak falls in ", op ? link(place, () => selection.set(atPeak())) : place, "."),
  );
  search.add(() => [{ titles: [place], make: atPeak }]);
}

function drawLargest() {
  const rows = data.memory.largest.map((tensor) => {
    const op = ops[tensor.op], module = op?.module ?? modules[tensor.module];
    const facts = [["At the peak", `${tensor.label}, ${bytes(tensor.bytes)} of ${tensor.category}`]];
    return { ...tensor, layer: module.name || (op ? "(top level)" : "(all)"), make: () => ({ ...(op ? ofOp(op) : ofModules([module])), facts }) };
  });
  const text = (title, field) => ({ title, isText: true, cell: (row) => row[field] });
  const columns = [text("Largest then", "label"), text("Layer", "layer"), { title: "Category", cell: (row) => row.category }, { title: "Bytes", cell: (row) => bytes(row.bytes) }];
  treeTable(byId("largest"), columns, rows, { follows: false });
  search.add(() => rows.map(({ label, layer, make }) => ({ titles: moduleNamed.has(layer) ? [label] : [label, layer], words: label.includes(" ") ? [label.split(" of ")[0]] : [], make })));
}
