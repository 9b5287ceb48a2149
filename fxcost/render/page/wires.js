// The edges between the boxes on show. Each runs from the box that makes a tensor to one that reads it, through the
// borders of the open boxes between them. A tensor that crosses a cut runs to its slot in that cut, and on from there.
"use strict";

// Edges of one `net` carry the same thing from one box, and so may share a line.
function edgesOnShow() {
  const owner = [], edges = new Map();
  const shownAs = (box) => ancestors(box).find((each) => !each.open) ?? box;
  for (const box of shownBoxes()) if (!box.open) for (const op of box.ops) owner[op.index] = box;
  function join(from, to, fields = {}) {
    const net = fields.net ?? `${from.id}`;
    return from === to ? null : entry(edges, `${net}>${to.id}`, () => ({ from, to, net, sources: new Set(), ...fields }));
  }

  const remade = stages.map((stage) => new Set(stage.remade));
  for (const op of ops) {
    for (const at of op.inputs) {
      if (ops[at].stage === op.stage) join(owner[at], owner[op.index])?.sources.add(ops[at]);
      else if (remade[op.stage].has(at)) join(shownAs(stages[op.stage].remadeBox), owner[op.index]);
    }
  }
  for (const { cutBox: cut, received, index } of stages) {
    received.forEach((tensor, slot) => {
      const before = stages[index - 1], passed = before.received.findIndex(({ op, result }) => op === tensor.op && result === tensor.result);
      const source = passed < 0 ? owner[tensor.op] : before.cutBox;
      join(source, cut, { net: `into ${index}.${slot}`, fromSlot: passed, toSlot: slot, tensor });
      for (const at of tensor.readers) join(cut, owner[at], { net: `out of ${index}.${slot}`, fromSlot: slot });
    });
  }
  return [...edges.values()];
}

// Gives each open box its `nets`, each with the child that is its `source` and the children that are its `targets`.
// Null stands for the box's own border. Each edge gets its `hops`, one for each open box that it runs in.
function distribute(edges) {
  for (const box of shownBoxes()) box.nets = new Map();
  for (const edge of edges) {
    const up = [...ancestors(edge.from), edge.from], down = [...ancestors(edge.to), edge.to];
    const fork = up.findIndex((box, depth) => box !== down[depth]);
    const hop = (box, source, target) => {
      const net = entry(box.nets, edge.net, () => ({ key: edge.net, edge, source, targets: new Set() }));
      net.targets.add(target);
      return { box, net, target };
    };
    edge.hops = [
      ...range(fork, up.length - 1).reverse().map((depth) => hop(up[depth], up[depth + 1], null)),
      hop(up[fork - 1], up[fork], down[fork]),
      ...range(fork, down.length - 1).map((depth) => hop(down[depth], null, down[depth + 1])),
    ];
  }
}
