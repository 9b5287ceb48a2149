// A plan: its schedule, the balance of its stages, and the memory of its ranks.
"use strict";

function drawTimeline() {
  const { ranks, stages, stepTime } = data.plan, canvas = byId("timeline"), LEFT = 54, COLOURS = [0, 2, 2, 3];
  const row = Math.max(3, Math.min(24, Math.floor(400 / ranks.length))), width = canvas.clientWidth, height = row * ranks.length + 20;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const pen = canvas.getContext("2d"), style = getComputedStyle(canvas), scale = (width - LEFT) / stepTime;
  const ink = (name) => style.getPropertyValue(`--${name}`), colours = COLOURS.map((index) => ink(`c${index}`));
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  ranks.forEach(({ order, waits }, rank) => {
    const own = stages.filter((stage) => stage.rank === rank), done = new Map(), top = rank * row, tall = row - (row > 6 ? 2 : 0);
    let clock = 0;
    pen.fillStyle = ink("line");
    pen.fillRect(LEFT, top, width - LEFT, tall);
    pen.textAlign = "center";
    order.forEach((code, at) => {
      const start = clock + waits[at] * 1e-9, length = own[code >> 2].times[code & 3], wide = length * scale;
      const key = (code & 3) === 1 ? code + 1 : code; // whole and split backwards take micro-batches from one queue
      done.set(key, (done.get(key) ?? -1) + 1);
      clock = start + length;
      pen.globalAlpha = (code >> 2) % 2 ? 0.65 : 1;
      pen.fillStyle = colours[code & 3];
      pen.fillRect(LEFT + start * scale, top, wide > 3 ? wide - 0.7 : wide, tall);
      pen.globalAlpha = 1;
      pen.fillStyle = "#fff";
      if (wide > 15 && row > 12) pen.fillText(done.get(key), LEFT + start * scale + wide / 2, top + tall / 2);
    });
    pen.fillStyle = ink("soft");
    pen.textAlign = "right";
    if (rank % Math.ceil(14 / row) === 0) pen.fillText(`rank ${rank}`, LEFT - 6, top + Math.max(5, tall / 2));
  });
  for (const share of [0, 0.25, 0.5, 0.75, 1]) {
    pen.textAlign = share === 0 ? "left" : share === 1 ? "right" : "center";
    pen.fillText(seconds(share * stepTime), LEFT + share * stepTime * scale, height - 8);
  }
  const split = ranks.some(({ order }) => order.some((code) => (code & 3) === 3));
  const parts = split ? [["backward, or its input part", palette(2)], ["weight gradient", palette(3)]] : [["backward", palette(2)]];
  byId("timeline-legend").replaceChildren(...legend([["forward", palette(0)], ...parts, ["bubble", "var(--line)"]]));
}

function bar(x, width, top, bottom, colour, title) {
  return svg("rect", { x, width, y: top, height: Math.max(0, bottom - top), style: `fill:${colour}` }, svg("title", {}, title));
}

function drawBalance() {
  const { stages, ranks, baselines, stepTime } = data.plan, BOTTOM = 180;
  const series = [{ name: "this plan", stepTime, fits: true, times: stages.map(({ times }) => times[0] + times[1]) }, ...baselines];
  // With several stages on a rank, it is their sum that has to be level.
  const byRank = stages.length > ranks.length && series.every(({ times }) => times.length === stages.length);
  if (byRank) series.forEach((each, at) => (series[at] = { ...each, times: ranks.map((_, rank) => sum(each.times.filter((_, stage) => stages[stage].rank === rank))) }));
  byId("balance-title").textContent = `Balance: one micro-batch on each ${byRank ? "rank" : "stage"}`;
  const [y, grid] = axis(largest(series.flatMap((each) => each.times)), BOTTOM, seconds);
  const slot = (FRAME.right - FRAME.left) / series.length;
  byId("balance").append(chart(BOTTOM + 38, grid, series.map((each, at) => {
    const left = FRAME.left + at * slot + 10, step = (slot - 20) / each.times.length, middle = left + slot / 2 - 10;
    return [
      each.times.map((time, stage) => bar(left + stage * step, step * (step > 4 ? 0.85 : 1), y(time), BOTTOM, palette(at ? 4 : 0), `${stage}: ${seconds(time)}`)),
      label(middle, BOTTOM + 16, each.name, "middle", "strong"),
      label(middle, BOTTOM + 32, `${seconds(each.stepTime)}${each.fits ? " a step" : ", does not fit"}`),
    ];
  })));
}

function drawRanks() {
  const { ranks } = data.plan, BOTTOM = 180;
  const PARTS = ["params", "optimizer", "grads", ...(ranks[0].state.length > 3 ? ["gathered"] : []), "activations"];
  const fullest = largest(ranks.map((rank) => rank.peak)), limit = largest(ranks.map((rank) => rank.limit));
  const [y, grid] = axis(Math.max(fullest, limit), BOTTOM, bytes, 2), slot = (FRAME.right - FRAME.left) / ranks.length;
  byId("ranks").append(
    chart(BOTTOM + 20, grid, ranks.map((rank, at) => {
      const left = FRAME.left + at * slot, edges = [0, ...rank.state.map((_, part) => Math.min(rank.peak, sum(rank.state.slice(0, part + 1)))), rank.peak];
      return [
        PARTS.map((name, part) => bar(left + 0.15 * slot, 0.7 * slot, y(edges[part + 1]), y(edges[part]), palette(CATEGORY_COLOURS[name]), `rank ${at}: ${bytes(rank.peak)} of ${bytes(rank.limit)}`)),
        svg("line", { x1: left, x2: left + slot, y1: y(rank.limit), y2: y(rank.limit), class: "limit" }),
        at % Math.ceil(ranks.length / 16) === 0 && label(left + slot / 2, BOTTOM + 16, String(at)),
      ];
    })),
    el("div", { class: "legend" }, legend([...PARTS.map((name) => [name, palette(CATEGORY_COLOURS[name])]), ["limit", "var(--bad)"]])),
  );
}

function drawPlan() {
  byId("explanation").textContent = data.plan.explanation;
  byId("memory-title").textContent = "Memory over one micro-batch, were the model on one device";
  byId("colour").append(el("option", { selected: "" }, "stage"));
  for (const table of data.plan.tables.filter(({ rows }) => rows.length)) {
    document.querySelector("main").append(el("section", {}, el("h2", {}, table.title), el("div", { class: "scroll" }, textTable(table))));
  }
  drawTimeline();
  drawBalance();
  drawRanks();
  addEventListener("resize", drawTimeline);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawTimeline);
}
