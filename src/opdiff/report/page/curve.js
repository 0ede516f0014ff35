// Error along the network, in execution order and on a log scale.

const DECADES = 10; // at most, below 100% or the top of the axis
const FLAGGED = 12;

const hasGap = (op) => op.tensors.some((x) => x.direction !== "input" && isGap(x));
const plotted = ops.filter((op) => op.output || op.replayed || op.state === "culprit" || hasGap(op));
const errorOf = (op) => op.output?.error ?? null;
// A report of 0.1.0 has own errors without floors, and so no chart of its own for them.
const dashOf = (op) => (op.replayed?.floor === null ? op.replayed.ownError : null);
let zoomed = null;

/**
 * The axis is linear in log10(error). Zero and infinity have no place on it, so each gets a
 * level of its own, one step beyond the other values.
 */
function errorScale() {
  const values = plotted.flatMap((op) => [errorOf(op), dashOf(op), op.output?.tolerance]);
  const logs = values.filter((x) => x > 0 && x < Infinity).map(Math.log10);
  const top = Math.ceil(logs.reduce((a, b) => Math.max(a, b), logs[0] ?? 0));
  const least = Math.floor(logs.reduce((a, b) => Math.min(a, b), top - 2));
  const bottom = Math.max(least, Math.min(top, 0) - DECADES);
  const step = Math.ceil((top - bottom) / 8);
  const ticks = [];
  for (let tick = top; tick > bottom - step; tick -= step) ticks.unshift(tick);
  const [zero, infinity] = [ticks[0] - step, top + step];
  if (values.includes(0)) ticks.unshift(zero);
  if (values.includes(Infinity)) ticks.push(infinity);
  const special = { [zero]: "0", [infinity]: NOT_FINITE };
  return {
    ticks,
    range: [ticks[0] - step / 4, ticks.at(-1) + step / 4],
    level: (x) => (x === Infinity ? infinity : x ? Math.max(Math.log10(x), bottom) : zero),
    label: (tick) => special[tick] ?? percent(10 ** tick),
  };
}

/** The band below the tolerance, which steps where the precision changes. */
function paintBand(context, measured, half, { width, height }) {
  const edge = measured.flatMap(({ at, allowed }, i) => [
    ...(allowed === measured[i - 1]?.allowed ? [] : [[Math.max(at - half, 0), allowed]]),
    ...(allowed === measured[i + 1]?.allowed ? [] : [[Math.min(at + half, width), allowed]]),
  ]);
  if (!edge.length) return;
  line(context, edge, colour("agrees"), [4, 3]);
  context.lineTo(edge.at(-1)[0], height);
  context.lineTo(edge[0][0], height);
  context.fillStyle = colour("band");
  context.fill();
}

// Thousands of operators can share a pixel, and one mark there is enough.
const marks = (side, points) =>
  new Map(points.filter((x) => x[side] !== null).map((x) => [(x.at << 12) + (x[side] | 0), x]));

function paintMarks(context, visible, half) {
  const radius = clamp(half, 1.2, 3.5);
  context.fillStyle = colour("own");
  for (const { at, own } of marks("own", visible).values()) {
    context.fillRect(at - radius, own - 1.25, 2 * radius, 2.5);
  }
  for (const state of Object.keys(states()).reverse()) {
    const [ink, points] = [colour(state), visible.filter(({ op }) => op.state === state)];
    for (const { at, error } of marks("error", points).values())
      dot(context, at, error, radius, ink);
  }
}

function paintFlags(context, visible, height) {
  const culprits = visible.filter(({ op }) => op.rank).sort((a, b) => b.op.rank - a.op.rank);
  const ink = colour("culprit");
  Object.assign(context, {
    font: "bold 11px sans-serif",
    textAlign: "center",
    textBaseline: "middle",
  });
  for (const { op, at, error } of culprits.slice(-FLAGGED)) {
    upright(context, at, -6, error ?? height, ink, [2, 2]);
    if (error !== null) dot(context, at, error, 5, ink);
    dot(context, at, -13, 9, ink);
    context.fillStyle = colour("surface");
    context.fillText(op.rank, at, -12.5);
  }
}

function paintGaps(context, visible, half, { width, height }) {
  context.fillStyle = colour("line");
  for (const { at } of visible.filter(({ error }) => error === null)) {
    const [left, right] = [at - half, at + half].map((side) => Math.round(clamp(side, 0, width)));
    context.fillRect(left, 0, right - left, height);
  }
}

function paintSelection(context, visible, height) {
  const chosen = selected();
  const at = visible.find(({ op }) => op === chosen)?.at;
  if (at !== undefined) upright(context, at, 0, height, colour("selection"), [], 12);
}

function paintCurve(context, frame, level) {
  const { x, y, width, height } = frame;
  const place = (value) => (value === null ? null : Math.min(y(level(value)), height));
  const visible = plotted
    .map((op, i) => ({
      op,
      at: x(i),
      error: place(errorOf(op)),
      own: place(dashOf(op)),
      allowed: place(op.output?.tolerance ?? null),
    }))
    .filter(({ at }) => at >= 0 && at <= width);
  const measured = visible.filter(({ error }) => error !== null);
  const half = (x(1) - x(0)) / 2;
  paintBand(context, measured, half, frame);
  paintGaps(context, visible, half, frame);
  paintSelection(context, visible, height);
  const path = measured.map(({ at, error }) => [at, error]);
  if (half > 0.5) line(context, path, colour("faint")); // any denser, it would hide the marks
  paintMarks(context, visible, half);
  paintFlags(context, visible, height);
}

function describeOp(op) {
  return [
    h("code", op.label),
    h("p", badge(op.state, states()[op.state]), " ", checkBadge(op), h("span.type", op.type)),
    facts("dl", [
      [t("Accumulated error"), percent(errorOf(op))],
      [t("Tolerance"), percent(op.output?.tolerance ?? null)],
      ...replayFacts(op.replayed),
      ...checkFacts(op),
    ]),
  ];
}

const linked = new Set(); // the holders of the charts that zoom together

function zoomAll({ scales: { x } }, key) {
  if (key !== "x" || (x.min === zoomed?.min && x.max === zoomed?.max)) return;
  zoomed = { min: x.min, max: x.max };
  for (const holder of linked) charts.get(holder)?.setScale("x", zoomed);
}

/** A chart with a column for each operator. `paint` draws on the levels of `scale`. */
function drawAlong(holder, height, scale, paint) {
  const whole = [-0.5, plotted.length - 0.5];
  const plot = chart(
    holder,
    height,
    {
      describe: (index) => describeOp(plotted[index]),
      padding: [data.culprits.length ? 26 : 8, 12, 0, 0],
      cursor: { y: false, points: { show: false }, drag: { dist: 6 } },
      scales: {
        x: { range: (_, min, max) => (max - min < plotted.length - 1 ? [min, max] : whole) },
        y: { range: scale.range },
      },
      axes: [
        indexAxis(t("Operators, in execution order")),
        axis({ size: 62, splits: () => scale.ticks, values: (_, ticks) => ticks.map(scale.label) }),
      ],
      series: [{}, UNDRAWN],
      hooks: {
        draw: [drawing((context, frame) => paint(context, frame, scale.level))],
        setScale: [zoomAll],
      },
    },
    [plotted.map((_, i) => i), plotted.map(() => 0)],
  );
  if (zoomed) plot.setScale("x", zoomed);
  linked.add(holder);
  let before;
  // A double click resets the zoom, but its first click has already selected.
  plot.over.addEventListener("dblclick", () => setFragment("op", before));
  plot.over.addEventListener("click", ({ offsetX, detail }) => {
    if (detail > 1) return;
    before = fragment("op");
    // Among many operators to a pixel, a click near a culprit means that culprit.
    const isNear = (op, i) => op.rank && Math.abs(plot.valToPos(i, "x") - offsetX) < 4;
    select(plotted.find(isNear) ?? plotted[plot.posToIdx(offsetX)]);
  });
}

const showAlong = (holder, height, scale, paint) =>
  charts.has(holder) ? charts.get(holder).redraw(false) : drawAlong(holder, height, scale(), paint);

function curveView() {
  if (!plotted.some((op) => op.output)) return null;
  const holder = h("div.chart");
  const present = new Set(plotted.filter((op) => op.output).map((op) => op.state));
  const keys = Object.entries(states()).filter(([state]) => present.has(state));
  if (plotted.some((op) => dashOf(op) !== null)) keys.push(["own", t("Own error, replayed")]);
  keys.push(["band", t("Expected noise")]);
  if (plotted.some((op) => !op.output)) keys.push(["gap", t("Not compared")]);
  const hint = t(
    "Each dot is the error accumulated at an operator's output. Click to select, drag to zoom, double-click to reset.",
  );
  return {
    element: section("curve", t("Error along the network"), hint, holder, legend(keys)),
    show: () => showAlong(holder, 280, errorScale, paintCurve),
  };
}
