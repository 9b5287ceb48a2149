// What the graph's boxes, cuts and edges look like, and the legend that says so.
"use strict";

const drawing = (() => {
  const HEIGHT = 38, BADGES = 17, SLOT_HEIGHT = 32, SLOT_GAP = 8, LONGEST_NAME = 48;
  const MEASURES = { time: ["time", seconds], FLOPs: ["flops", flops], memory: ["saved", (size) => `${bytes(size)} saved`] };
  const pen = document.createElement("canvas").getContext("2d"), widths = new Map(), { fontFamily } = getComputedStyle(document.body);
  const textWidth = (text, font) => entry(widths, font + text, () => ((pen.font = `${font} ${fontFamily}`), pen.measureText(text).width));
  const tint = (colour, share) => `color-mix(in srgb, ${colour} ${share.toFixed(1)}%, var(--card))`;
  const heat = (share) => tint("var(--heat)", 4 + 70 * Math.sqrt(share));
  const stageColour = (index) => tint(palette(index), 34);
  const measure = () => MEASURES[byId("colour").value];
  const middled = (kind, x, y, text) => svg("text", { class: kind, x, y, "text-anchor": "middle" }, text);

  const shortened = (text) => (text.length > LONGEST_NAME ? `${text.slice(0, LONGEST_NAME / 2 - 2)} … ${text.slice(2 - LONGEST_NAME / 2)}` : text);
  const title = (box) => shortened(box.name);
  function figure(box) {
    const [field, format] = measure() ?? MEASURES.time;
    const amount = format(total(box.ops, field));
    if (box.kind === "stage") return [box.detail, !box.open && shortened(box.stage.layers), `its ops ${amount}`].filter(Boolean).join(" · ");
    return [box.detail, box.ops.length && amount].filter(Boolean).join(" · ");
  }

  function badges(box) {
    const isPartly = (mark) => mark.name === "recomputed" && box.ops.some((op) => op.forward && !mark.has(op) && op.saved);
    return (box.badges ??= MARKS.filter((mark) => box.ops.some(mark.has)).map((mark) => {
      const text = isPartly(mark) ? `partly ${mark.name}` : mark.name;
      return { mark, text, width: textWidth(text, "9px") + 10 };
    }));
  }
  const badgesWidth = (box) => sum(badges(box).map(({ width }) => width + 3)) - 3;

  function cutTexts({ stage }) {
    const { rank, transfer } = stages[stage.index - 1];
    return [bytes(total(stage.received, "bytes")), rank === stage.rank ? "on one rank" : `sent in ${seconds(transfer)}`];
  }
  const slotWidth = (tensor) => Math.max(textWidth(tensor.shape, "10px"), 62) + 12;

  function size(box, shape) {
    box.overhang = shape ? textWidth(shape, "10px") + 6 : 0;
    if (box.kind === "cut") {
      const own = box.stage.received.map(slotWidth), half = sum(own.map((width) => width + SLOT_GAP)) / 2;
      // The oldest tensor comes down a lane on the right, so its slot is there.
      box.slots = own.map((width, at) => half - sum(own.slice(0, at)) - SLOT_GAP * (at + 0.5) - width / 2);
      return Object.assign(box, { left: half + 100, right: half + 30, height: SLOT_HEIGHT });
    }
    const name = textWidth(title(box), "600 13px"), figures = textWidth(figure(box), "11px");
    const width = box.open ? name + figures + 48 : Math.max(name + 40, figures + 20, badgesWidth(box) + 16);
    Object.assign(box, { left: width / 2, right: width / 2, height: HEIGHT + (badges(box).length ? BADGES : 0) });
  }

  function closed(box, paint) {
    const { width, height } = box.place, shape = { width, height, rx: 7, style: `fill:${paint(box)}` };
    let x = (width - badgesWidth(box)) / 2;
    return [
      box.kind === "fold" && svg("rect", { ...shape, x: 3, y: 3 }),
      svg("rect", { ...shape, class: "outline" }),
      middled("name", width / 2, 16, title(box)),
      middled("figure", width / 2, 31, figure(box)),
      box.children.length > 0 && middled("", width - 10, 15, "+"),
      badges(box).map((badge) => svg("g", { class: "badge", transform: `translate(${(x += badge.width + 3) - badge.width - 3},${HEIGHT - 1})` },
        svg("rect", { width: badge.width, height: 13, rx: 6.5, style: `--paint:${badge.mark.colour}` }), middled("", badge.width / 2, 9.5, badge.text))),
    ];
  }

  // Only its heading takes a click.
  function opened(box) {
    const { width, height } = box.place, name = textWidth(`− ${title(box)}`, "600 13px");
    return [
      svg("rect", { class: "outline", width, height, rx: 9 }),
      svg("rect", { class: "heading", x: 4, y: 3, width: name + textWidth(figure(box), "11px") + 20, height: 19, rx: 5 }),
      svg("text", { class: "name", x: 10, y: 17 }, `− ${title(box)}`),
      svg("text", { class: "figure", x: name + 18, y: 17 }, figure(box)),
    ];
  }

  function cut(box) {
    const { width, height } = box.place, [sent, time] = cutTexts(box);
    return [
      svg("rect", { class: "outline", width, height, rx: 7 }),
      svg("path", { class: "limit", d: `M96,${height / 2}H${width}` }),
      svg("text", { class: "name", x: 92, y: 14, "text-anchor": "end" }, sent),
      svg("text", { class: "figure", x: 92, y: 27, "text-anchor": "end" }, time),
      box.stage.received.map((tensor, at) => svg("g", { class: "slot", transform: `translate(${box.left + box.slots[at]},0)` },
        svg("rect", { x: -slotWidth(tensor) / 2, width: slotWidth(tensor), height, rx: 5 }),
        middled("", 0, 13, tensor.shape || "in all"), middled("", 0, 26, bytes(tensor.bytes)))),
    ];
  }

  function drawBox(box, paint) {
    const { x, y } = box.place;
    return (box.node = svg("g", {
      class: `box ${box.kind}${box.open ? " open" : ""}`, transform: `translate(${x},${y})`, "data-id": box.id, "data-label": box.name,
      "data-ops": box.ops.length ? `${box.ops[0].index}-${box.ops.at(-1).index + 1}` : undefined,
      role: "treeitem", tabindex: -1, "aria-level": ancestors(box).length, "aria-expanded": box.children.length ? box.open : undefined,
      "aria-label": [box.name, ...(box.kind === "cut" ? cutTexts(box) : [figure(box)])].join(", "),
    }, box.kind === "cut" ? cut(box) : box.open ? opened(box) : closed(box, paint)));
  }

  function drawEdge(edge) {
    const bends = edge.points.slice(1).map(([x, y], at) => {
      const [fromX, fromY] = edge.points[at], turn = (fromY + y) / 2;
      return Math.abs(x - fromX) < 0.01 ? `V${y}` : `C${fromX},${turn + 4} ${x},${turn - 8} ${x},${y - 4}V${y}`;
    });
    return (edge.node = svg("path", {
      class: edge.tensor ? "edge cut" : "edge", d: `M${edge.points[0]}${bends.join("")}`,
      "data-from": edge.from.id, "data-to": edge.to.id, "data-bytes": edge.tensor?.bytes,
    }));
  }

  // The shape of what a box gives is written once, beside its edges.
  function shapeOf(edges) {
    const shapes = distinct(edges.flatMap((edge) => [...edge.sources].flatMap((op) => op.shape.split(" "))));
    return shapes[0] + (shapes.length > 1 ? ` +${shapes.length - 1}` : "");
  }
  const drawShape = ([{ place }, shape]) => svg("text", { class: "shape", x: place.spine - 6, y: place.y + place.height + 13, "text-anchor": "end" }, shape);

  function drawLegend(most) {
    const every = (index) => (stages.length > 8 + index ? `${index}, ${index + 8}…` : `${index}`);
    const fills = measure()
      ? [[`0 to ${measure()[1](most)}`, `linear-gradient(to right, ${[0, 0.25, 0.5, 0.75, 1].map((share) => heat(share))})`, "ramp"]]
      : stages.slice(0, 8).map(({ index }) => [index ? every(index) : `stage ${every(0)}`, stageColour(index)]);
    refill(byId("graph-legend"), legend([
      ...fills, stages.length > 1 && ["sent over a cut", "var(--bad)", "dashes"], ["selected", "var(--chosen)", "ring"],
      ...MARKS.map((mark) => [`${mark.name}: ${mark.meaning}`, mark.colour, "pill"]),
    ]));
  }

  // Draws what is open, and returns the edges.
  return () => {
    const edges = edgesOnShow(), shown = shownBoxes().slice(1), own = (box) => total(box.ops, measure()[0]);
    const shapes = new Map(grouped(edges.filter((edge) => edge.sources.size), (edge) => edge.from).map((own) => [own[0].from, shapeOf(own)]));
    layout(edges, (box) => (box === root ? Object.assign(box, { left: 0, right: 0 }) : size(box, shapes.get(box))));
    const most = measure() ? largest(shown.filter((box) => !box.open).map(own)) : 0;
    const paint = (box) => (!box.ops.length ? "var(--card)" : measure() ? heat(own(box) / (most || 1)) : stageColour(box.ops[0].stage));
    refill(byId("scene"),
      shown.filter((box) => box.open).map(({ place: { x, y, width, height } }) => svg("rect", { class: "frame", x, y, width, height, rx: 9 })),
      svg("g", {}, edges.map(drawEdge)), [...shapes].map(drawShape),
      shown.map((box) => drawBox(box, paint)));
    drawLegend(most);
    return edges;
  };
})();
