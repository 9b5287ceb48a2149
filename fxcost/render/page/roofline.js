// The groups of equal ops against the device's peaks.
"use strict";

function drawRoofline() {
  const BOTTOM = 290, MOST_DOTS = 40, MOST_WITHOUT_FLOPS = 4, COLOURS = [0, 5, 2, 1, 3, 6, 7];
  const { flops: peak, bandwidth } = data.device, ridge = peak / bandwidth, slowestOp = slowest(ops);
  const intensity = (group) => group.flops / group.traffic, speed = (group) => group.flops / group.time;
  const canPlot = (group) => group.flops > 0 && group.traffic > 0, hasSlowest = (group) => group.ops.includes(slowestOp);
  // Ops on a few bytes lie decades below the roof, and would squeeze the others into a corner.
  const isNear = (group) => group.traffic / group.time > bandwidth / 100 || speed(group) > peak / 100;
  const hot = equalOps.filter((group) => canPlot(group) && (hasSlowest(group) || group.time > wholeTime / (isNear(group) ? 1000 : 50)))
    .filter((group, at) => at < MOST_DOTS || hasSlowest(group));
  const unplotted = equalOps.filter((group) => !canPlot(group) && group.time > wholeTime / 200).slice(0, MOST_WITHOUT_FLOPS);

  const decades = (values) => range(Math.floor(Math.log10(Math.min(...values))), Math.ceil(Math.log10(Math.max(...values))) + 1).map((power) => 10 ** power);
  const xs = decades([ridge / 10, ridge * 3, ...hot.map(intensity)]), top = 1.6 * largest([peak, ...hot.map(speed)]);
  const ys = decades([top, bandwidth * xs[0], ...hot.map(speed)]).filter((tick) => tick <= top);
  const along = (ticks, from, to) => (value) => from + ((to - from) * Math.log(value / ticks[0])) / Math.log(ticks.at(-1) / ticks[0]);
  const x = along(xs, FRAME.left, FRAME.right), y = along([ys[0], top], BOTTOM, FRAME.top), radius = (group) => 3.5 + 18 * Math.sqrt(group.time / wholeTime);
  const kinds = distinct(hot.map((group) => group.ops[0].op)), colour = (kind) => palette(COLOURS[kinds.indexOf(kind)] ?? 4);

  // It lies over all the dots, so that none can hide it.
  function pointer(group) {
    const cx = x(intensity(group)), cy = y(speed(group)), reach = (radius(group) + 22) * (cy < BOTTOM - 60 ? 1 : -1);
    return mark(svg("g", { id: "slowest-op" },
      svg("path", { class: "pointer", d: `M${cx},${cy}v${reach}` }), svg("circle", { cx, cy, r: 2.5, style: "fill:var(--ink)" }),
      label(cx, cy + reach + (reach > 0 ? 12 : -4), `slowest op, ${seconds(slowestOp.time)}`, cx > FRAME.right - 70 ? "end" : "middle", "strong"),
    ), opTitle(slowestOp), () => ofOp(slowestOp));
  }

  fill(byId("roofline"), {}, [
    chart("Roofline", BOTTOM + 38,
      ys.map((tick) => [level(y(tick)), label(FRAME.left - 6, y(tick) + 4, count(tick), "end")]),
      xs.map((tick) => label(x(tick), BOTTOM + 16, String(+tick.toPrecision(1)), tick === xs.at(-1) ? "end" : "middle")),
      label(FRAME.left - 6, 10, "FLOP/s", "end"), label((FRAME.left + FRAME.right) / 2, BOTTOM + 34, "FLOPs for each byte moved"),
      svg("path", { class: "roof", d: `M${FRAME.left},${y(bandwidth * xs[0])}L${x(ridge)},${y(peak)}H${FRAME.right}` }),
      hot.map((group) => mark(
        svg("circle", { cx: x(intensity(group)), cy: y(speed(group)), r: radius(group), style: `fill:${colour(group.ops[0].op)};fill-opacity:.7` }),
        `${nameOf(group)}: ${seconds(group.time)}, bound by ${group.ops[0].bound}`, group.make)),
      hot.filter(hasSlowest).map(pointer)),
    el("div", { class: "legend" }, legend([
      ...kinds.slice(0, COLOURS.length).map((kind) => [kind, colour(kind)]), kinds.length > COLOURS.length && ["other ops", palette(4)],
      ["the device's peaks", "var(--ink)", "line"],
    ]), "A dot is a group of equal ops, and grows with their time.",
    hot.some((group) => speed(group) > peak) && " One above the line runs in a faster dtype than most of the work, such as TF32."),
    slowestOp && el("p", { class: "caption", id: "slowest" }, "The slowest op is ", link(opTitle(slowestOp), () => selection.set(ofOp(slowestOp))), `, at ${seconds(slowestOp.time)}.`),
    unplotted.length > 0 && el("p", { class: "caption" }, "Without FLOPs, and so not plotted: ",
      unplotted.map((group, at) => [at > 0 && "; ", link(nameOf(group), () => selection.set(group.make())), `, ${seconds(group.time)}`])),
  ]);
}
