// The page's one selection. Any part may set it, and every part shows it.
//
// A selection has a `title`, and the `ops` whose costs it sums. It may also have: the ops to `lead` to in the graph, where
// those are others; its very `box`; its `stage`; `isCut`, `isRank` or `isModel`; `params`; and `facts` as pairs of texts.
"use strict";

const selection = (() => {
  const listeners = [];
  return {
    current: null,
    listen: (listener) => listeners.push(listener),
    // `origin` is the row, dot or part of the page on which it was chosen.
    set(chosen, origin = null) {
      this.current = { lead: chosen.ops, facts: [], ...chosen, origin };
      for (const listener of listeners) listener(this.current);
    },
  };
})();

const ofModel = () => ({ title: data.texts[data.root[1]], ops, params: modules[0].params, isModel: true });
const ofOp = (op) => ({ title: opTitle(op), ops: [op] });
const ofOps = (title, own) => (own.length === 1 ? ofOp(own[0]) : { title, ops: own });
const ofStage = (stage) => ({ title: `stage ${stage.index} on rank ${stage.rank}`, ops: stage.ops, stage });
const ofCut = (stage) => ({ title: `cut before stage ${stage.index}, at ${stage.cut}`, ops: [], lead: [stage.ops[0]], stage, isCut: true });

function ofRank(rank) {
  const own = stages.filter((stage) => stage.rank === rank);
  const title = `rank ${rank}: stages ${own.map((stage) => stage.index).join(", ")}`;
  return own.length === 1 ? ofStage(own[0]) : { title, ops: own.flatMap((stage) => stage.ops), isRank: true };
}

// One module, or a run of equal siblings with the `label` of its row.
function ofModules(members, label = "") {
  const [first] = members, own = members.flatMap((module) => module.ops);
  if (!first.parent) return ofModel();
  const name = members.length > 1 ? [first.parent.name, label].filter(Boolean).join(".") : first.name;
  return { title: `${name} (${first.type})`, ops: own, lead: own.length ? own : opsNear(first), params: total(members, "params") };
}

// For a module that is never called: the ops that read its parameters, or else those of the module around it.
function opsNear(module) {
  const readers = ops.filter((op) => op.params.some((name) => name.startsWith(`${module.name}.`)));
  if (readers.length || !module.parent) return readers;
  return module.parent.ops.length ? module.parent.ops : opsNear(module.parent);
}
