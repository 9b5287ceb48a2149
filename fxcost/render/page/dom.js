// How elements and figures are made. Text only ever enters the page as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const sum = (items) => items.reduce((total, item) => total + item, 0);
const largest = (items) => items.reduce((most, item) => Math.max(most, item), 0);
const best = (items, score) => items.reduce((a, b) => (score(b) > score(a) ? b : a), items[0]);
const distinct = (items) => [...new Set(items)];
const range = (start, end) => Array.from({ length: end - start }, (_, at) => start + at);
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const palette = (index) => `var(--c${index % 8})`;

// The entry of a map, made on first use.
function entry(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}

function grouped(items, key) {
  const groups = new Map();
  for (const item of items) entry(groups, key(item), () => []).push(item);
  return [...groups.values()];
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== undefined) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}
const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const refill = (node, ...children) => (node.replaceChildren(), fill(node, {}, children));
const link = (text, onclick) => el("button", { class: "link", onclick }, text);

// As fxcost.records.units writes them. Like Python, it rounds an exact half to the even digit.
function scaled(value, base, units) {
  let power = 0;
  for (; Math.abs(value) >= 999.5 && power < units.length - 1; power++) value /= base;
  const size = Math.abs(value), digits = size >= 99.95 || (power === 0 && Number.isInteger(value)) ? 0 : size >= 9.995 ? 1 : 2;
  const isHalf = (size * 2 ** (digits + 1)) % 2 === 1, down = Math.trunc(value * 10 ** digits);
  return `${(isHalf && down % 2 === 0 ? down / 10 ** digits : value).toFixed(digits)} ${units[power]}`.trim();
}
const bytes = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
const count = (value) => scaled(value, 1000, ["", "K", "M", "G", "T", "P", "E"]);
const seconds = (value) => (value ? scaled(value * 1e6, 1000, ["µs", "ms", "s"]) : "0 s");
const flops = (value) => `${count(value)}${value < 999.5 ? " " : ""}FLOPs`;
const percent = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(1)}%`;
const plural = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

// Each entry is a name, a CSS background and, for a line, a class.
const legend = (entries) => entries.filter(Boolean).map(([name, paint, kind]) => el("span", {}, el("i", { class: kind, style: `--paint:${paint}` }), name));

// Runs the action that `actions` has for a key, if no modifier but Shift is held.
function onKeys(node, actions) {
  node.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
    if (actions[event.key](event) !== false) event.preventDefault();
  });
}

// Makes the items in a container one stop for Tab, with arrow keys between them. Enter or Space clicks one.
function roving(container, selector, [back, forth] = ["ArrowLeft", "ArrowRight"]) {
  const items = () => [...container.querySelectorAll(selector)];
  const go = (pick) => ({ target }) => target.matches(selector) && pick(items(), items().indexOf(target))?.focus();
  const click = ({ target }) => target.matches(selector) && void target.dispatchEvent(new MouseEvent("click", { bubbles: true }));
  onKeys(container, {
    [back]: go((all, at) => all[at - 1]), [forth]: go((all, at) => all[at + 1]),
    Home: go((all) => all[0]), End: go((all) => all.at(-1)), Enter: click, " ": click,
  });
  const stopAt = (stop) => items().forEach((item, at) => item.setAttribute("tabindex", (stop ? item === stop : at === 0) ? 0 : -1));
  container.addEventListener("focusin", ({ target }) => target.matches(selector) && stopAt(target));
  stopAt();
  return stopAt;
}
