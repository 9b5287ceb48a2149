// The schedule as bars on a canvas, since a large plan has a hundred thousand. A second canvas shows the selection.
"use strict";

function drawTimeline() {
  const LEFT = 54, AXIS = 20, KEY_ZOOM = 2, CELL = 2, PALER = 0.62, IDLE = "line";
  const { ranks, stepTime } = plan, frame = byId("schedule"), actions = ranks.map(actionsOf);
  const row = clamp(Math.floor(260 / ranks.length), 2, 26), tall = row - (row > 6 ? 2 : 0), height = row * ranks.length + AXIS;
  const labelWidth = 6.5 * String(largest(actions[0].map((action) => action.microbatch))).length;
  const shown = { from: 0, span: stepTime };
  let cursor = actions[0][0];
  const x = (time) => LEFT + ((time - shown.from) * (frame.clientWidth - LEFT)) / shown.span;
  const timeAt = (event) => shown.from + ((event.clientX - frame.getBoundingClientRect().left - LEFT) * shown.span) / (frame.clientWidth - LEFT);

  function prepare(canvas) {
    Object.assign(canvas, { width: frame.clientWidth * devicePixelRatio, height: height * devicePixelRatio });
    const pen = canvas.getContext("2d"), style = getComputedStyle(canvas), inks = new Map(), width = frame.clientWidth;
    const ink = (name) => entry(inks, name, () => style.getPropertyValue(`--${name}`)), scale = (width - LEFT) / shown.span;
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: `10.5px ${style.fontFamily}`, textBaseline: "middle", textAlign: "center" });
    function span(start, end) {
      const left = Math.max(LEFT, LEFT + (start - shown.from) * scale);
      return [left, Math.min(width, LEFT + (end - shown.from) * scale) - left];
    }
    function bar(colour, rank, start, end, gap = 0) {
      const [left, wide] = span(start, end);
      if (wide <= 0) return;
      pen.fillStyle = ink(colour);
      pen.fillRect(left, rank * row, wide > 4 ? wide - gap : wide, tall);
    }
    return { pen, ink, span, bar };
  }

  const isDense = () => (actions[0].length * shown.span) / stepTime > (frame.clientWidth - LEFT) / 1.5;

  // Each cell shows something that happens in it, and each colour gets its share of the cells.
  function sampled(rank, bar) {
    const cells = Math.floor((frame.clientWidth - LEFT) / CELL), length = shown.span / cells;
    const shares = Object.fromEntries([IDLE, ...new Set(Object.values(PAINTS))].map((colour) => [colour, new Float64Array(cells)]));
    shares[IDLE].fill(1);
    eachSpan(rank, actions[rank], (paint, start, end) => {
      const first = Math.max(0, (start - shown.from) / length), last = Math.min(cells, (end - shown.from) / length), own = shares[paint];
      for (let cell = Math.floor(first); cell < last; cell++) {
        const part = Math.min(last, cell + 1) - Math.max(first, cell);
        own[cell] += part;
        shares[IDLE][cell] -= part;
      }
    });
    const colours = Object.keys(shares), owed = colours.map(() => 0);
    for (let cell = 0; cell < cells; cell++) {
      let pick = 0;
      colours.forEach((colour, at) => (owed[at] += shares[colour][cell]));
      colours.forEach((colour, at) => shares[colour][cell] > 1e-6 && (shares[colours[pick]][cell] <= 1e-6 || owed[at] > owed[pick]) && (pick = at));
      owed[pick]--;
      bar(colours[pick], rank, shown.from + cell * length, shown.from + (cell + 1) * length);
    }
  }

  function paint() {
    const { pen, ink, span, bar } = prepare(byId("timeline"));
    ranks.forEach((_, rank) => {
      bar(IDLE, rank, 0, stepTime);
      if (isDense()) return sampled(rank, bar);
      eachSpan(rank, actions[rank], (colour, start, end, action) => {
        pen.globalAlpha = action?.local % 2 ? PALER : 1;
        bar(colour, rank, start, end, action ? 0.7 : 0);
        pen.globalAlpha = 1;
        const [left, wide] = span(start, end);
        if (action && row > 12 && wide > labelWidth) Object.assign(pen, { fillStyle: "#fff" }).fillText(action.microbatch, left + wide / 2, rank * row + tall / 2);
      });
    });
    byId("sampled").hidden = !isDense();
    Object.assign(pen, { fillStyle: ink("soft"), textAlign: "right" });
    for (let rank = 0; rank < ranks.length; rank += 2 ** Math.ceil(Math.log2(Math.max(1, 14 / row)))) pen.fillText(`rank ${rank}`, LEFT - 4, rank * row + Math.max(5, tall / 2), LEFT - 4);
    for (const share of [0, 0.25, 0.5, 0.75, 1]) {
      pen.textAlign = share === 0 ? "left" : share === 1 ? "right" : "center";
      pen.fillText(seconds(shown.from + share * shown.span), x(shown.from + share * shown.span), height - 8);
    }
    highlight();
  }

  // The stages that the selection has no part in fade.
  function highlight() {
    const { pen, ink, span, bar } = prepare(byId("timeline-selection")), chosen = selection.current;
    const held = new Set(chosen?.lead.map((op) => op.stage));
    pen.globalAlpha = 0.6;
    for (const own of held.size ? actions : []) {
      if (!own.some((action) => held.has(action.stage.index))) bar("card", own[0].rank, 0, stepTime);
      else if (!isDense()) for (const action of own) if (!held.has(action.stage.index)) bar("card", action.rank, action.start, action.end);
    }
    const [left, wide] = span(cursor.start, cursor.end);
    if (wide <= 0 || !(chosen?.action || frame.matches(":focus-visible"))) return;
    Object.assign(pen, { globalAlpha: 1, strokeStyle: ink("ink"), lineWidth: 2 }).strokeRect(left, cursor.rank * row + 1, wide, Math.max(1, tall - 2));
  }

  function look(from, span) {
    shown.span = clamp(span, stepTime / 4096, stepTime);
    shown.from = clamp(from, 0, stepTime - shown.span);
    paint();
  }
  const zoom = (factor, about = (cursor.start + cursor.end) / 2) => look(about - (about - shown.from) / factor, shown.span / factor);

  function choose(action) {
    cursor = action ?? cursor;
    if (cursor.end < shown.from || cursor.start > shown.from + shown.span) look(cursor.start - shown.span / 2, shown.span);
    selection.set(ofAction(cursor));
  }
  const nearest = (rank, time) => actions[rank] && best(actions[rank], ({ start, end }) => Math.min(0, time - start, end - time));
  const beside = (step) => () => choose(actions[cursor.rank][cursor.at + step]);
  const above = (step) => () => choose(nearest(cursor.rank + step, (cursor.start + cursor.end) / 2));
  const zoomIn = () => zoom(KEY_ZOOM), zoomOut = () => zoom(1 / KEY_ZOOM);

  frame.addEventListener("click", (event) => {
    const action = nearest(Math.floor((event.clientY - frame.getBoundingClientRect().top) / row), timeAt(event));
    if (action) choose(action);
  });
  frame.addEventListener("wheel", (event) => {
    const zooms = event.ctrlKey || event.metaKey;
    if (!zooms && Math.abs(event.deltaX) <= Math.abs(event.deltaY)) return;
    event.preventDefault();
    if (zooms) zoom(Math.exp(-clamp(event.deltaY, -40, 40) / 80), timeAt(event));
    else look(shown.from + (event.deltaX * shown.span) / frame.clientWidth, shown.span);
  }, { passive: false });
  onKeys(frame, {
    ArrowLeft: beside(-1), ArrowRight: beside(1), ArrowUp: above(-1), ArrowDown: above(1), Enter: beside(0), " ": beside(0),
    Home: () => choose(actions[cursor.rank][0]), End: () => choose(actions[cursor.rank].at(-1)), "+": zoomIn, "=": zoomIn, "-": zoomOut,
  });
  byId("stretch").addEventListener("click", zoomIn);
  byId("shrink").addEventListener("click", zoomOut);
  for (const change of ["focus", "blur"]) frame.addEventListener(change, highlight);
  selection.listen(highlight);
  new ResizeObserver(() => byId("timeline").width !== Math.floor(frame.clientWidth * devicePixelRatio) && paint()).observe(frame);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paint);
  paint();

  const any = (field) => actions.some((own) => own.some((action) => action[field])), isSplit = ranks.some(({ order }) => order.some((code) => (code & 3) === WEIGHT));
  const named = (name, paint) => [name, `var(--${paint})`];
  refill(byId("timeline-legend"), legend([
    named("forward", PAINTS[FORWARD]), named(isSplit ? "backward, or its input part" : "backward", PAINTS[BACKWARD]),
    isSplit && named("weight gradient", PAINTS[WEIGHT]),
    (any("collectives") || ranks.some((rank) => rank.reduce)) && named("exposed collectives, summed in each bar", PAINTS.collectives),
    any("transfer") && named("exposed transfer", PAINTS.transfer), ranks.some((rank) => rank.optimizer) && named("optimizer", PAINTS.optimizer), named("idle", IDLE),
    any("local") && ["paler: every second stage of a rank", `color-mix(in srgb, ${palette(0)} ${100 * PALER}%, var(--line))`],
  ]));
}
