// The page's data, and how elements and figures are made. Text only ever enters the page as text nodes.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const sum = (items) => items.reduce((total, item) => total + item, 0);
const largest = (items) => items.reduce((most, item) => Math.max(most, item), 0);
const palette = (index) => `var(--c${index % 8})`;

const ops = data.ops.map(([op, source, shape, bound, ...figures]) => {
  const [forward, backward, recompute, forwardFlops, backwardFlops, recomputeFlops, macs, traffic, ...memory] = figures;
  const [output, saved, temporary, gradient, measured] = memory;
  return {
    op: data.texts[op], source: data.texts[source], shape: data.texts[shape], bound: data.texts[bound],
    forward, backward, recompute, forwardFlops, backwardFlops, macs, traffic, output, saved, temporary, gradient, measured,
    time: forward + backward + recompute, flops: forwardFlops + backwardFlops + recomputeFlops, stage: 0,
  };
});
data.plan?.stages.forEach((stage, index, stages) => {
  for (const op of ops.slice(stage.start, stages[index + 1]?.start)) op.stage = index;
});

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}
const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function scaled(value, base, units) {
  let power = 0;
  for (; Math.abs(value) >= 999.5 && power < units.length - 1; power++) value /= base;
  const digits = value >= 99.95 || (power === 0 && Number.isInteger(value)) ? 0 : value >= 9.995 ? 1 : 2;
  return `${value.toFixed(digits)} ${units[power]}`.trim();
}
const bytes = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
const count = (value) => scaled(value, 1000, ["", "K", "M", "G", "T", "P", "E"]);
const seconds = (value) => (value ? scaled(value * 1e6, 1000, ["µs", "ms", "s"]) : "0 s");

const legend = (entries) => entries.map(([name, colour]) => el("span", {}, el("i", { style: `background:${colour}` }), name));

function textTable({ columns, rows, text_columns: text }) {
  const line = (tag, cells) => el("tr", {}, cells.map((cell, at) => el(tag, text.includes(at) ? { class: "text" } : {}, cell)));
  return el("table", {}, line("th", columns), rows.map((row) => line("td", row)));
}
