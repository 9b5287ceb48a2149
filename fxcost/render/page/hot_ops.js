// The ops by kind, and within a kind the groups of equal ones, the costliest first.
"use strict";

const opGroup = (own, name) => ({ ops: own, name, time: total(own, "time"), flops: total(own, "flops"), traffic: total(own, "traffic"), make: () => ofOps(`${name} ×${own.length}`, own) });
const nameOf = (group) => `${group.name} ×${group.ops.length}`;
const costliestFirst = (groups) => groups.sort((a, b) => b.time - a.time);

// Two convolutions may give one shape from unlike inputs, so a group's ops agree in their work and their time too.
const equalOps = costliestFirst(
  grouped(ops.filter((op) => op.time), (op) => [op.op, op.shape, op.fuses, op.flops, op.traffic, op.time.toPrecision(6)].join("|"))
    .map((own) => opGroup(own, `${own[0].op} ${own[0].shape}`.trim())));

function drawHotOps() {
  // Numbers are left out of a place that several blocks share.
  const places = (own) => distinct(own.map((op) => (own.length > 1 ? op.module.name.replace(/\d+(?=\.|$)/g, "*") : op.module.name).split(".").slice(-2).join(".")));
  const where = ({ ops: own }) => places(own).slice(0, 2).join(", ") + (places(own).length > 2 ? ", …" : "");
  const kinds = costliestFirst(grouped(equalOps, (group) => group.ops[0].op).map((groups) => {
    const kind = groups[0].ops[0].op;
    return { ...opGroup(ops.filter((op) => op.op === kind), kind), children: groups.map((group) => ({ ...group })) };
  }));
  if (kinds[0]?.children.length <= 8) kinds[0].open = true;
  treeTable(byId("hot"), [
    { title: "Op", isText: true, cell: (row) => (row.children ? row.name : [row.ops[0].shape, el("small", {}, where(row))]) },
    { title: "Calls", value: (row) => row.ops.length, cell: (row) => row.ops.length.toLocaleString("en") },
    { title: "FLOPs", value: (row) => row.flops, cell: (row) => count(row.flops) },
    { title: "Slowest", value: (row) => slowest(row.ops).time, cell: (row) => seconds(slowest(row.ops).time) },
    { title: "Bound", cell: (row) => slowest(row.ops).bound },
    { title: "Time", value: (row) => row.time, cell: (row) => seconds(row.time), share: (row) => row.time / (wholeTime || 1) },
  ], kinds);
  search.add(() => equalOps.map((group) => ({ titles: [group.name, nameOf(group), ...[where(group), ...places(group.ops)].filter(isPattern)], make: group.make })));
}
