// Where boxes and edges go. Each open box is laid out on its own, from the inside out: its children in rows down a
// spine, and each edge that skips a row in a lane beside them, so that no edge runs through a closed box.
//
// A box's x is that of its spine, from which it reaches `left` and `right`; its label needs `overhang` on the left.
// An open box has the x at which each net crosses its top border in `entries`, and its bottom border in `exits`.
"use strict";

const layout = (() => {
  const HEADER = 30, PADDING = 12, FOOT = 18, ROW_GAP = 24, BOX_GAP = 16, LANE_GAP = 11, ANCHOR_GAP = 22, MOST_IN_A_ROW = 6;
  const mean = (items) => sum(items) / (items.length || 1);
  const inner = (net) => [...net.targets].filter(Boolean);

  // A child goes as high as its inputs allow. A side branch, such as a mask, then sinks to just above its reader.
  function rowsOf(box, nets) {
    const children = box.children.filter((child) => child.kind !== "remade"), filled = [];
    if (children[0]?.kind === "stage") return children.map((child, row) => ((child.row = row), [child]));
    for (const child of children) Object.assign(child, { above: [], below: [], isFed: false });
    for (const net of nets) {
      for (const target of inner(net)) {
        if (!net.source) target.isFed = true;
        else if (net.source.kind !== "remade") {
          target.above.push(net.source);
          net.source.below.push(target);
        }
      }
    }
    const put = (child, row) => ((child.row = row), (filled[row] = (filled[row] ?? 0) + 1));
    children.forEach((child, at) => {
      const isLoose = !child.above.length && !child.below.length && !child.isFed;
      let row = isLoose && at ? children[at - 1].row : largest(child.above.map((each) => each.row + 1));
      while (filled[row] >= MOST_IN_A_ROW) row++;
      put(child, row);
    });
    let head = best(children, (child) => child.row);
    while (head?.above.length) head = best(head.above, (child) => child.row);
    for (const child of children) child.isFed ||= child === head || child.above.some((each) => each.isFed);
    for (const child of children.toReversed()) {
      if (child.isFed || !child.below.length) continue;
      let row = best(child.below, (each) => -each.row).row - 1;
      filled[child.row]--;
      while (row > child.row && filled[row] >= MOST_IN_A_ROW) row--;
      put(child, row);
    }
    const rows = grouped(children, (child) => child.row).sort((a, b) => a[0].row - b[0].row);
    rows.forEach((row, at) => row.forEach((child) => (child.row = at)));
    return rows;
  }

  // Side by side, each under its inputs as far as the order goes. An open box keeps to the spine.
  function placeRow(members, top) {
    const pull = new Map(members.map((child) => [child, mean((child.above ?? []).map((each) => each.x))]));
    members.sort((a, b) => pull.get(a) - pull.get(b));
    let x = 0;
    for (const child of members) {
      const left = Math.max(child.left, child.overhang ?? 0);
      Object.assign(child, { x: x + left, y: top });
      x += left + child.right + BOX_GAP;
    }
    const open = members.filter((child) => child.open), width = x - BOX_GAP;
    const spine = members.length === 1 ? members[0].x : open.length === 1 ? open[0].x : (members[0].x - members[0].left + width) / 2;
    for (const child of members) child.x -= spine;
    return { top, bottom: top + largest(members.map((child) => child.height)), left: spine, right: width - spine };
  }

  // Short lanes lie nearest to the boxes.
  function placeLanes(nets, rows) {
    for (const net of nets) {
      net.first = net.source ? net.source.row + 1 : 0;
      net.end = largest([...net.targets].map((target) => target?.row ?? rows.length));
    }
    for (const net of nets.filter((each) => each.first < each.end).sort((a, b) => a.end - a.first - (b.end - b.first))) {
      const passed = rows.slice(net.first, net.end), reach = (side) => largest(passed.map((row) => row[side])) + LANE_GAP;
      const ends = inner(net).filter((target) => target.row === net.end).map((target) => meeting(target, net, "entries"));
      if (net.source) ends.push(meeting(net.source, net, "exits"));
      const [side, sign] = mean(ends) < -1 ? ["left", -1] : ["right", 1];
      const distance = Math.max(reach(side), ends.length ? Math.min(...ends.map((x) => sign * x)) : 0);
      for (const row of passed) row[side] = distance;
      net.lane = sign * distance;
    }
  }

  // Where a net must meet a child, from its spine. On a closed box it may be anywhere.
  function portOf(child, net, border) {
    if (child.kind === "cut") return child.slots[border === "entries" ? net.edge.toSlot : net.edge.fromSlot];
    return child.open ? child[border].get(net.key) : undefined;
  }

  const meeting = (child, net, border) => child.x + (portOf(child, net, border) ?? 0);

  // Ends that share a border of a closed box keep the order of their lines, and the straightest gets the middle.
  function spread(child, ends, border) {
    const slot = ({ net }) => net.edge.toSlot ?? net.edge.fromSlot ?? 0;
    ends.sort((a, b) => a.towards - b.towards || slot(b) - slot(a));
    const middle = ends.indexOf(best(ends, (end) => -Math.abs(end.towards - child.x)));
    const gap = Math.min(ANCHOR_GAP, (child.right - 10) / Math.max(1, middle, ends.length - 1 - middle));
    ends.forEach((end, at) => end.set(child.x + (portOf(child, end.net, border) ?? (at - middle) * gap)));
  }

  function placeEnds(box, nets) {
    const exits = new Map(), entries = new Map();
    for (const net of nets.filter((each) => each.source)) {
      const next = inner(net).filter((target) => target.row === net.first).map((target) => meeting(target, net, "entries"));
      entry(exits, net.source, () => []).push({ net, towards: next.length ? mean(next) : (net.lane ?? net.source.x), set: (x) => (net.from = x) });
    }
    for (const [child, ends] of exits) spread(child, ends, "exits");
    for (const net of nets) {
      net.to = new Map();
      for (const target of inner(net)) {
        const towards = target.row > net.first ? net.lane : (net.from ?? target.x);
        entry(entries, target, () => []).push({ net, towards, set: (x) => net.to.set(target, x) });
      }
    }
    for (const [child, ends] of entries) spread(child, ends, "entries");
    Object.assign(box, { entries: new Map(), exits: new Map() });
    for (const net of nets) {
      const next = inner(net).filter((target) => target.row === 0).map((target) => net.to.get(target));
      if (!net.source) box.entries.set(net.key, (net.from = next.length ? mean(next) : net.lane));
      if (net.targets.has(null)) box.exits.set(net.key, net.lane ?? net.from);
    }
  }

  // What a stage makes again lies above its first row, to the right of all that enters.
  function stepAside(remade, stage, nets) {
    const shift = largest([...stage.entries.values()]) + BOX_GAP;
    remade.x += shift;
    for (const net of nets) if (net.source === remade) net.from += shift;
    stage.right = Math.max(stage.right, remade.x + remade.right + PADDING);
  }

  function arrange(box, measure) {
    measure(box);
    if (!box.open) return;
    for (const child of box.children) arrange(child, measure);
    const nets = [...box.nets.values()], openStages = box.children.filter((child) => child.kind === "stage" && child.open);
    const common = { left: largest(openStages.map((each) => each.left)), right: largest(openStages.map((each) => each.right)) };
    for (const stage of openStages) Object.assign(stage, common);
    const forks = nets.some((net) => !net.source && net.targets.size > 1);
    const remade = box.children.find((child) => child.kind === "remade");
    let top = box.parent ? HEADER + (forks ? 12 : 0) : PADDING;
    if (remade) top = Object.assign(remade, { row: -1, x: remade.left, y: HEADER - 4 }).y + remade.height + ROW_GAP;
    box.rows = rowsOf(box, nets).map((members) => {
      const row = placeRow(members, top);
      top = row.bottom + ROW_GAP;
      return row;
    });
    placeLanes(nets, box.rows);
    placeEnds(box, nets);
    if (remade) stepAside(remade, box, nets);
    for (const side of ["left", "right"]) box[side] = Math.max(box[side], largest(box.rows.map((row) => row[side])) + PADDING);
    box.height = top - ROW_GAP + FOOT;
  }

  // The corners of one hop of an edge, within its open box.
  function corners({ box, net, target }) {
    const { rows } = box, { source } = net, row = target?.row ?? rows.length;
    const start = [[net.from, source ? source.y + source.height : 0], [net.from, rows[net.first - 1]?.bottom ?? rows[0].top - ROW_GAP + 4]];
    const lane = row > net.first ? [[net.lane, rows[net.first].top], [net.lane, rows[row - 1].bottom]] : [];
    return [...start, ...lane, target ? [net.to.get(target), target.y] : [box.exits.get(net.key), box.height]];
  }

  // `measure` gives a box its size when closed, or its least when open. Each box gets its `place` on the whole drawing,
  // and each edge its `points`.
  return (edges, measure) => {
    distribute(edges);
    arrange(root, measure);
    for (const box of shownBoxes()) {
      const spine = box.parent ? box.parent.place.spine + box.x : 0, y = box.parent ? box.parent.place.y + box.y : 0;
      box.place = { spine, x: spine - box.left, y, width: box.left + box.right, height: box.height };
    }
    for (const edge of edges) edge.points = edge.hops.flatMap((hop) => corners(hop).map(([x, y]) => [hop.box.place.spine + x, hop.box.place.y + y]));
  };
})();
