// The dataflow graph. Each open box is laid out on its own, so only what is on show costs time.
"use strict";

const graph = (() => {
  const HEADER = 26, PADDING = 12, HEIGHT = 38, MOST_EDGES_FROM_A_BOX = 6, SMALLEST_FIRST_SCALE = 0.75;
  const MEASURES = { time: ["time", seconds], FLOPs: ["flops", (n) => `${count(n)} FLOPs`], memory: ["saved", bytes] };
  const canvas = byId("graph"), all = [], view = { x: 0, y: 0, scale: 1 };
  let scene, selected, dragged = false;

  function read([label, detail, module, start, end, repeats = 1, open = 0, children = [], edges = []], parent) {
    const box = { label: data.texts[label], detail: data.texts[detail], module: data.texts[module], start, end, repeats, parent, edges };
    all.push(box);
    return Object.assign(box, { open: !!open, openAtFirst: !!open, children: children.map((child) => read(child, box)) });
  }
  const root = read(data.root, null);
  const total = (box, field) => sum(ops.slice(box.start, box.end).map((op) => op[field]));
  const name = (box) => box.label + (box.repeats > 1 ? ` ×${box.repeats}` : "");
  const stages = (box) => [ops[box.start].stage, ops[box.end - 1].stage];
  const stageText = ([first, last]) => (first === last ? `stage ${first}` : `stages ${first}–${last}`);

  function figure(box) {
    const [field, format] = MEASURES[byId("colour").value] ?? MEASURES.time;
    return [box.detail, format(total(box, field)), data.plan && stageText(stages(box))].filter(Boolean).join(" · ");
  }

  function layOut(box) {
    box.width = Math.max(8.2 * name(box).length + 44, 6.3 * figure(box).length + 24);
    box.height = HEIGHT;
    if (!box.open) return;
    const layout = new dagre.graphlib.Graph().setGraph({ ranksep: 18, nodesep: 18, edgesep: 8 });
    box.children.forEach((child, at) => {
      layOut(child);
      layout.setNode(String(at), { width: child.width, height: child.height });
    });
    // A table that every block reads would hide the rest behind its edges.
    const fanOut = new Map(), drawn = new Map();
    for (const [from] of box.edges) fanOut.set(from, (fanOut.get(from) ?? 0) + 1);
    for (const [from, to, op] of box.edges) {
      const many = fanOut.get(from) > MOST_EDGES_FROM_A_BOX, before = drawn.get(from) ?? 0;
      if (many && before) continue;
      drawn.set(from, before + 1);
      const text = ops[op].shape.split(" ")[0] + (many ? ` to ${fanOut.get(from)} boxes` : "");
      const cut = ops[op].stage !== ops[box.children[to].start].stage;
      layout.setEdge(String(from), String(to), { text, cut, width: 5.6 * text.length, height: 11, labelpos: "c", weight: to === from + 1 ? 4 : 1 });
    }
    dagre.layout(layout);
    box.width = Math.max(box.width, layout.graph().width + 2 * PADDING);
    box.height = layout.graph().height + HEADER + PADDING;
    box.inset = (box.width - layout.graph().width) / 2;
    box.routes = layout.edges().map((edge) => layout.edge(edge));
    box.children.forEach((child, at) => {
      child.x = layout.node(String(at)).x - child.width / 2;
      child.y = layout.node(String(at)).y - child.height / 2;
    });
  }

  function curve(points) {
    const middle = (a, b) => `${(a.x + b.x) / 2},${(a.y + b.y) / 2}`, last = points.at(-1);
    const bends = points.slice(1, -1).map((point, at) => `Q${point.x},${point.y} ${middle(point, points[at + 2])}`);
    return `M${points[0].x},${points[0].y}L${middle(points[0], points[1])}${bends.join("")}L${last.x},${last.y}`;
  }

  const shown = (box) => (box.open ? box.children.flatMap(shown) : [box]);

  // A closed box that a cut passes through: its lower half has the later stage's colour.
  function cutThrough(box, paint) {
    if (stages(box)[0] === stages(box)[1]) return null;
    const half = box.height / 2, later = byId("colour").value === "stage" && paint({ start: box.end - 1 });
    return [
      later && svg("path", { d: `M.5,${half}h${box.width - 1}v${half - 7}q0,6.5 -6.5,6.5H7q-6.5,0 -6.5,-6.5z`, style: `fill:${later}` }),
      svg("path", { class: "limit", d: `M-22,${half}h22M${box.width},${half}h22`, "stroke-width": 1.8 }),
    ];
  }

  function draw(box, paint) {
    const activate = (event) => {
      event.stopPropagation();
      if (!dragged) toggle(box);
    };
    const size = { width: box.width, height: box.height, rx: 7 };
    const group = svg("g", {
      class: `box${box.open ? " open" : ""}${box === selected ? " selected" : ""}`, "data-label": name(box), tabindex: 0, role: "button",
      transform: `translate(${box.x ?? 0},${box.y ?? 0})`, onclick: activate, onkeydown: (event) => event.key === "Enter" && activate(event),
    });
    if (!box.open) {
      return fill(group, {}, [
        box.repeats > 1 && svg("rect", { ...size, x: 4, y: 4, style: `fill:${paint(box)}` }),
        svg("rect", { ...size, style: `fill:${paint(box)}` }),
        cutThrough(box, paint),
        svg("text", { class: "name", x: box.width / 2, y: 16, "text-anchor": "middle" }, name(box)),
        svg("text", { class: "figure", x: box.width / 2, y: 31, "text-anchor": "middle" }, figure(box)),
        box.children.length > 0 && svg("text", { x: box.width - 14, y: 16 }, "+"),
      ]);
    }
    const routes = box.routes.map((route) => svg("g", { class: `edge${route.cut ? " cut" : ""}` },
      svg("path", { d: curve(route.points) }), svg("text", { x: route.x, y: route.y + 3, "text-anchor": "middle" }, route.text)));
    return fill(group, {}, [
      box !== root && [svg("rect", size), svg("text", { class: "name", x: 10, y: 17 }, `− ${name(box)}`)],
      svg("g", { transform: `translate(${box.inset},${HEADER})` }, routes, box.children.map((child) => draw(child, paint))),
    ]);
  }

  function painter() {
    const tint = (colour, share) => `color-mix(in srgb, ${colour} ${share.toFixed(1)}%, var(--card))`;
    const measure = MEASURES[byId("colour").value];
    if (!measure) return (box) => tint(palette(ops[box.start].stage), 38);
    const most = largest(shown(root).map((box) => total(box, measure[0]))) || 1;
    return (box) => tint("var(--heat)", 4 + 76 * Math.sqrt(total(box, measure[0]) / most));
  }

  function render() {
    layOut(root);
    const arrow = svg("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto", markerUnits: "userSpaceOnUse" },
      svg("path", { d: "M0,0L8,4L0,8z" }));
    scene = svg("g", {}, draw(root, painter()));
    canvas.replaceChildren(svg("defs", {}, arrow), scene);
    move(0, 0);
  }

  function move(dx, dy) {
    view.x += dx;
    view.y += dy;
    scene.setAttribute("transform", `translate(${view.x},${view.y}) scale(${view.scale})`);
  }

  // Where the middle of a box's top edge is on the canvas.
  function place(box) {
    let x = box.width / 2, y = 0;
    for (let each = box; each.parent; each = each.parent) {
      x += each.x + each.parent.inset;
      y += each.y + HEADER;
    }
    return [view.x + view.scale * x, view.y + view.scale * y];
  }

  function toggle(box) {
    const [x, y] = place(box);
    if (box !== root) box.open = !box.open && box.children.length > 0;
    select(box);
    move(x - place(box)[0], y - place(box)[1]);
  }

  function select(box) {
    selected = box;
    render();
    const own = ops.slice(box.start, box.end), hottest = own.reduce((a, b) => (b.time > a.time ? b : a));
    const time = total(box, "time"), measured = sum(own.map((op) => op.measured * op.time)) / (time || 1);
    const pairs = [
      ["Time", `${seconds(time)} (${((100 * time) / (total(root, "time") || 1)).toFixed(1)}%)`],
      ["Bound by", (hottest.bound || "nothing: no kernel") + (own.length > 1 ? `, in ${hottest.op}` : "")],
      ["Forward", `${seconds(total(box, "forward"))}, ${count(total(box, "forwardFlops"))} FLOPs`],
      ["Backward", `${seconds(total(box, "backward"))}, ${count(total(box, "backwardFlops"))} FLOPs`],
      ["Forward MACs", total(box, "macs").toLocaleString("en")],
      ["Measured", measured ? `${Math.round(100 * measured)}% of the time` : "no, estimated"],
      ["Saved", bytes(total(box, "saved"))],
      own.length > 1 ? ["Ops", own.length.toLocaleString("en")] : ["Gives", `${hottest.shape}, ${bytes(hottest.output)}`],
      ...(own.length > 1 ? [] : [["Temporary", bytes(hottest.temporary)], ["Gradients", bytes(hottest.gradient)]]),
      ...(total(box, "recompute") ? [["Recompute", seconds(total(box, "recompute"))]] : []),
      ...(data.plan ? [["In", stageText(stages(box))]] : []),
    ];
    const isModule = box.module && box.detail && box.detail !== "ops" && box.repeats === 1;
    byId("selected").textContent = isModule ? `${box.module} (${box.detail})` : name(box) + (box.module ? ` in ${box.module}` : "");
    byId("details").replaceChildren(...pairs.flatMap(([key, value]) => [el("dt", {}, key), el("dd", {}, value)]),
      el("dt", { class: "long" }, "Source"), el("dd", { class: "long", title: hottest.source }, hottest.source.replace(/^.*[\\/]site-packages[\\/]/, "") || "unknown"));
  }

  function reset() {
    for (const box of all) box.open = box.openAtFirst;
    select(root);
    const { width, height } = canvas.getBoundingClientRect();
    view.scale = Math.min(1.15, width / root.width, Math.max(height / root.height, SMALLEST_FIRST_SCALE));
    view.x = (width - view.scale * root.width) / 2;
    view.y = Math.max(-HEADER / 2, (height - view.scale * root.height) / 2);
    move(0, 0);
  }

  let matches = [], current = 0;
  function showMatch() {
    byId("found").textContent = matches.length ? `${current + 1} of ${matches.length}` : byId("search").value && "none";
    if (!matches.length) return;
    for (const box of all) box.open = box.openAtFirst;
    for (let box = matches[current].parent; box; box = box.parent) box.open = true;
    select(matches[current]);
    const { width, height } = canvas.getBoundingClientRect();
    view.scale = Math.max(view.scale, 0.9);
    move(width / 2 - place(selected)[0], height / 2 - place(selected)[1]);
  }
  function search() {
    const wanted = byId("search").value.trim().toLowerCase();
    const words = (box) => (box.detail && box.detail !== "ops" && box.repeats === 1 ? [box.module, box.detail] : []).concat(box.children.length ? [] : ops[box.start].op);
    const hit = (box) => box !== root && words(box).some((word) => word.toLowerCase().includes(wanted));
    // Everything below a module has its name too, so only the outermost counts.
    matches = wanted ? all.filter((box) => hit(box) && !(box.parent.module.toLowerCase().includes(wanted) && box.parent.repeats === 1 && box.parent !== root)) : [];
    current = 0;
    showMatch();
  }

  function listen() {
    byId("search").addEventListener("input", search);
    byId("search").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || !matches.length) return;
      current = (current + (event.shiftKey ? matches.length - 1 : 1)) % matches.length;
      showMatch();
    });
    byId("colour").addEventListener("change", render);
    byId("reset").addEventListener("click", reset);
    canvas.addEventListener("pointerdown", (down) => {
      let last = down;
      dragged = false;
      const follow = (event) => {
        dragged ||= Math.hypot(event.clientX - down.clientX, event.clientY - down.clientY) > 4;
        move(event.clientX - last.clientX, event.clientY - last.clientY);
        last = event;
      };
      addEventListener("pointermove", follow);
      addEventListener("pointerup", () => {
        removeEventListener("pointermove", follow);
        setTimeout(() => (dragged = false));
      }, { once: true });
    });
    canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      const { left, top } = canvas.getBoundingClientRect();
      const scale = Math.min(4, Math.max(0.03, view.scale * Math.exp(-Math.max(-40, Math.min(40, event.deltaY)) / 150)));
      const growth = scale / view.scale - 1;
      view.scale = scale;
      move((view.x - event.clientX + left) * growth, (view.y - event.clientY + top) * growth);
    }, { passive: false });
  }

  return { start: () => (listen(), reset()) };
})();
