// The sortable tree of modules.
"use strict";

function drawModules() {
  const COLUMNS = [["Params", count], ["Fwd FLOPs", count], ["Bwd FLOPs", count], ["Saved", bytes], ["Time", seconds]];
  const ROWS_AT_FIRST = 21, TIME = 4;
  const read = ([label, type, figures, children]) => ({ label, type, figures, children: children.map(read), open: false });
  const root = read(data.modules);
  let sortBy = -1, descending = true;

  function visible(row, depth) {
    const children = [...row.children];
    if (sortBy >= 0) children.sort((a, b) => (descending ? 1 : -1) * (b.figures[sortBy] - a.figures[sortBy]));
    return children.flatMap((child) => [[child, depth], ...(child.open ? visible(child, depth + 1) : [])]);
  }

  function line(row, depth) {
    const marker = row.children.length ? (row.open ? "▾ " : "▸ ") : "";
    const share = (100 * row.figures[TIME]) / (root.figures[TIME] || 1);
    const bar = `background:linear-gradient(to left, color-mix(in srgb, var(--heat) 35%, transparent) ${share}%, transparent 0)`;
    return el("tr", { class: marker ? "parent" : "", onclick: () => ((row.open = !row.open), render()) },
      el("td", { class: "text", style: `padding-left:${6 + 14 * depth + (marker ? 0 : 11)}px` }, marker + row.label, el("small", {}, row.type)),
      COLUMNS.map(([, format], at) => el("td", at === TIME ? { style: bar } : {}, format(row.figures[at]))));
  }

  function heading(title, column) {
    const onclick = () => {
      descending = column !== sortBy || !descending;
      sortBy = column;
      render();
    };
    return el("th", { class: column < 0 ? "text" : "", onclick }, title + (column >= 0 && column === sortBy ? (descending ? " ↓" : " ↑") : ""));
  }

  function render() {
    byId("modules").replaceChildren(el("tr", {}, heading("Module", -1), COLUMNS.map(([title], at) => heading(title, at))),
      ...visible(root, 0).map(([row, depth]) => line(row, depth)), line({ ...root, label: "total", type: "", children: [] }, 0));
  }

  for (;;) {
    const rows = visible(root, 0).map(([row]) => row);
    const closed = rows.filter((row) => !row.open && row.children.length && rows.length + row.children.length <= ROWS_AT_FIRST);
    if (!closed.length) break;
    closed.reduce((a, b) => (b.figures[TIME] > a.figures[TIME] ? b : a)).open = true;
  }
  render();
}
