// The tree of the graph's boxes, and which of them show a selection.
"use strict";

const boxes = [];

function addBox(parent, fields) {
  const box = { id: boxes.length, parent, detail: "", children: [], ops: [], open: false, ...fields };
  box.openAtFirst = box.open;
  boxes.push(box);
  parent?.children.push(box);
  return box;
}

// A plan's root holds its stages, with a cut between each two.
function readBox(fields, parent) {
  if (!Array.isArray(fields)) return addBox(parent, { kind: "op", name: ops[fields].op, module: ops[fields].module, ops: [ops[fields]] });
  const [kind, name, detail] = fields.slice(0, 3).map((at) => data.texts[at]), [module, start, end, open, children = []] = fields.slice(3);
  const stage = kind === "stage" ? stages[ops[start].stage] : undefined;
  if (stage?.index) stage.cutBox = addBox(parent, { kind: "cut", name: `cut before ${name}`, stage });
  const box = addBox(parent, { kind, name, detail, stage, module: modules[module], ops: ops.slice(start, end), open: !!open });
  if (stage) stage.box = box;
  if (stage?.remade.length) {
    const remade = stage.remade.map((at) => ops[at]);
    const names = distinct(remade.map((op) => (op.module.ops.length < ops.length / 10 && op.module.name.split(".").at(-1)) || op.op));
    const label = names.slice(0, 2).join(", ") + (names.length > 2 ? ` +${names.length - 2}` : "");
    stage.remadeBox = addBox(box, { kind: "remade", name: label, detail: "made again here", stage, remade });
  }
  for (const child of children) readBox(child, box);
  return box;
}
const root = readBox(data.root, null);

const shownBoxes = (box = root) => [box, ...(box.open ? box.children.flatMap((child) => shownBoxes(child)) : [])];
const ancestors = (box) => (box.parent ? [...ancestors(box.parent), box.parent] : []);

function ofBox(box) {
  const within = box.module?.name ? ` in ${box.module.name}` : "", whole = box.ops.length === box.module?.ops.length;
  const kinds = {
    model: ofModel,
    stage: () => ofStage(box.stage),
    cut: () => ofCut(box.stage),
    op: () => ofOp(box.ops[0]),
    ops: () => ofOps(box.name + within, box.ops),
    fold: () => ofOps(box.name + within, box.ops),
    module: () => (whole ? ofModules([box.module]) : { title: `part of ${box.module.name} (${box.detail})`, ops: box.ops }),
    remade: () => ({
      title: `${box.name}, made again in stage ${box.stage.index}`, ops: box.remade,
      facts: [["Not sent", "it follows from the inputs and constants alone, so each stage makes its own"]],
    }),
  };
  return { ...kinds[box.kind](), box };
}

// The fewest boxes that hold just the ops to which a selection leads, the costliest first.
function boxesOf(chosen) {
  const own = chosen.box ?? (chosen.isCut ? chosen.stage.cutBox : chosen.stage?.box);
  if (own || chosen.isModel) return [own ?? root];
  const wanted = new Set(chosen.lead);
  const cover = (box) => {
    const held = box.ops.filter((op) => wanted.has(op)).length;
    if (!held) return [];
    const isWhole = held === box.ops.length && box !== root && (box.kind !== "stage" || chosen.isRank);
    return isWhole ? [box] : box.children.flatMap(cover);
  };
  return cover(root).map((box) => [box, +total(box.ops, "time").toPrecision(9)]).sort((a, b) => b[1] - a[1]).map(([box]) => box);
}
