// Each operator's own error as a multiple of its floor, in execution order and on a log scale.

const LEAST_DECADE = -1;
const MOST_DECADE = 6;

/** An exact copy has no own error to give, and an overflow no finite one. */
function floorsOf(op) {
  if (op.replayed) return op.replayed.floors;
  if (!op.output || !["model", "operator", "span"].includes(op.basis)) return null;
  if (op.check === "wrong") return op.output.error === Infinity ? Infinity : null;
  return op.check === "sound" && op.basis === "operator" ? 0 : null;
}

function floorScale() {
  const all = plotted.map(floorsOf);
  const most = all.reduce((a, b) => (b < Infinity ? Math.max(a, b) : a), 10);
  const isEndless = most > 10 ** MOST_DECADE || all.includes(Infinity);
  const top = Math.min(Math.ceil(Math.log10(most)) + isEndless, MOST_DECADE);
  const ticks = Array.from({ length: top - LEAST_DECADE + 1 }, (_, i) => LEAST_DECADE + i);
  const sign = (tick) => (tick === LEAST_DECADE ? "≤ " : tick === top && isEndless ? "≥ " : "");
  return {
    ticks,
    range: [LEAST_DECADE - 0.2, top + 0.2],
    level: (floors) => clamp(Math.log10(floors), LEAST_DECADE, top),
    label: (tick) => `${sign(tick)}${number(10 ** tick)}×`,
  };
}

function paintFloors(context, frame, level) {
  const { x, y, width, height } = frame;
  const place = (op) => (floorsOf(op) === null ? null : y(level(floorsOf(op))));
  const visible = plotted
    .map((op, i) => ({ op, at: x(i), error: place(op) }))
    .filter(({ at }) => at >= 0 && at <= width);
  const [half, allowed] = [(x(1) - x(0)) / 2, y(level(data.floorsAllowed))];
  const ends = [0, width].map((at) => ({ at, allowed }));
  paintBand(context, ends, 0, frame);
  paintGaps(context, visible, half, frame);
  paintSelection(context, visible, height);
  const radius = clamp(half, 1.2, 3.5);
  const inks = { sound: "agrees", unchecked: "not_compared", wrong: "culprit" };
  const surface = colour("surface");
  for (const [check, name] of Object.entries(inks)) {
    const [ink, points] = [colour(name), visible.filter(({ op }) => op.check === check)];
    for (const { op, at, error } of marks("error", points).values()) {
      dot(context, at, error, radius, ink);
      if (isSample(op.replayed)) dot(context, at, error, radius * 0.6, surface);
    }
  }
  paintFlags(context, visible, height);
}

function floorsView() {
  const replayed = plotted.filter((op) => floorsOf(op) !== null);
  if (!replayed.length) return null;
  const holder = h("div.chart");
  const keys = Object.entries(checks()).filter(([key]) => replayed.some((op) => op.check === key));
  if (replayed.some((op) => isSample(op.replayed))) keys.push(["sample", t("Measured on a sample")]);
  keys.push(["band", t("Up to {n} × floor", { n: data.floorsAllowed })]);
  if (replayed.length < plotted.length) keys.push(["gap", t("Not replayed")]);
  const hint = t(
    "The floor is what rounding alone does to an operator. One wrong element or channel is a fault even below the line.",
  );
  return {
    element: section("floors", t("Own error against the floor"), hint, holder, legend(keys)),
    show: () => showAlong(holder, 230, floorScale, paintFloors),
  };
}
