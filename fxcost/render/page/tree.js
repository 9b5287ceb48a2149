// A table whose rows can be selected, opened and sorted, by mouse or by keyboard.
"use strict";

// A column has a `title` and gives each row's `cell`. With a `value` it sorts, and with a `share` it has a bar.
// A row has `children`, perhaps `open`, and can `make` its selection. With `follows`, the row that holds the page's selection is marked.
function treeTable(table, columns, roots, { footer, follows = true } = {}) {
  const body = el("tbody"), isTree = roots.some((row) => row.children?.length);
  let sortBy = null, descending = true, shown = [];

  function visible(rows, parent, depth) {
    const sorted = sortBy?.value ? rows.toSorted((a, b) => (descending ? 1 : -1) * (sortBy.value(b) - sortBy.value(a))) : rows;
    return sorted.flatMap((row) => [Object.assign(row, { parent, depth }), ...(row.open ? visible(row.children, row, depth + 1) : [])]);
  }

  function cells(row) {
    const marker = isTree && el("span", { class: "marker", style: `margin-left:${12 * (row.depth ?? 0)}px`, "aria-hidden": true }, row.children?.length > 0 && (row.open ? "▾" : "▸"));
    return columns.map((column, at) => el("td", {
      class: column.isText ? "text" : column.share && "share", style: column.share && `--share:${100 * column.share(row)}%`,
    }, at === 0 && isTree ? el("div", { class: "branch" }, marker, el("span", {}, column.cell(row))) : column.cell(row)));
  }

  // A click opens a row. Its marker or the keyboard can close it again.
  function activate(row, event) {
    const closes = row.open && (!event.isTrusted || event.target.matches(".marker"));
    if (row.children?.length) setOpen(row, !closes);
    selection.set(row.make(), row);
  }

  function setOpen(row, open) {
    row.open = open;
    render(row);
    row.node.focus();
  }

  function render(stop) {
    shown = visible(roots, null, 0);
    refill(body, shown.map((row) => (row.node = el("tr", {
      "aria-level": isTree ? row.depth + 1 : undefined, "aria-expanded": row.children?.length ? !!row.open : undefined, onclick: (event) => activate(row, event),
    }, cells(row)))));
    stopAt(stop?.node);
    if (selection.current) mark(selection.current);
  }

  function mark(chosen) {
    const holds = (row) => ((row.held ??= new Set(row.make().ops)), chosen.lead.every((op) => row.held.has(op)));
    const marked = shown.includes(chosen.origin) ? chosen.origin : follows && !chosen.isModel && chosen.lead.length > 0 && shown.findLast(holds);
    for (const row of shown) row.node.setAttribute("aria-selected", row === marked);
  }

  function sort(column) {
    descending = column !== sortBy || !descending;
    sortBy = column;
    headings.forEach((heading, at) => heading.setAttribute("aria-sort", columns[at] === column && column.value ? (descending ? "descending" : "ascending") : "none"));
    render();
  }

  // The first heading puts the rows back in their own order.
  const sorts = (column) => column.value || (column === columns[0] && columns.some((each) => each.value));
  const headings = columns.map((column) => el("th", { class: column.isText ? "text" : undefined },
    sorts(column) ? el("button", { onclick: () => sort(column) }, column.title) : column.title));
  fill(table, { role: isTree ? "treegrid" : "grid", class: "rows" }, [el("thead", {}, el("tr", {}, headings)), body, footer && el("tfoot", {}, el("tr", {}, cells(footer)))]);
  const stopAt = roving(body, "tr", ["ArrowUp", "ArrowDown"]), focused = ({ target }) => shown.find((row) => row.node === target);
  onKeys(body, {
    ArrowRight: (event) => focused(event).children?.length > 0 && setOpen(focused(event), true),
    ArrowLeft: (event) => (focused(event).open ? setOpen(focused(event), false) : focused(event).parent?.node.focus()),
  });
  selection.listen(mark);
  render();
  return table;
}

// One of `fxcost.render.tables`. With `make`, which gives the selection for a row's position, its rows can be chosen.
function textTable({ columns, rows, text_columns: text }, make) {
  if (make) {
    const own = columns.map((title, at) => ({ title, isText: text.includes(at), cell: (row) => row.cells[at] }));
    return treeTable(el("table"), own, rows.map((cells, at) => ({ cells, make: () => make(at) })));
  }
  const line = (tag, cells) => el("tr", { class: cells.includes("chosen") ? "chosen" : undefined }, cells.map((cell, at) => el(tag, text.includes(at) ? { class: "text" } : {}, cell)));
  return el("table", {}, el("thead", {}, line("th", columns)), el("tbody", {}, rows.map((row) => line("td", row))));
}
