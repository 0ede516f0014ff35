// Error against step, on a log scale, with a line for each rank. A drift slopes, and a fault jumps.

const LEAST_ERROR = 1e-8;

/** The rank where the error first rises stands out. */
function drawCurve(holder, grid) {
  const { steps, ranks } = grid;
  const onset = data.onset?.graph === grid.name ? data.onset : null;
  const marked = onset?.rank ?? ranks[0];
  const errorAt = (step, rank) => grid.at(step, rank)?.typical_error ?? null;
  // A fault in one module hardly moves the median.
  const worst = grid.members.filter((cell) => cell.rank === marked && Number.isFinite(cell.error));
  const typical = grid.members.map((cell) => cell.typical_error).filter(Number.isFinite);
  const errors = [...typical, ...worst.map((cell) => cell.error)];
  const power = (error) => Math.log10(Math.max(error, LEAST_ERROR));
  const low = Math.floor(power(errors.reduce((a, b) => Math.min(a, b), 1)));
  const high = Math.max(Math.ceil(power(errors.reduce((a, b) => Math.max(a, b), 0))), low + 1);
  const paint = (context, { x, y, height }) => {
    if (onset) upright(context, x(onset.step), 0, height, colour("muted"), [4, 3]);
    const peaks = worst.map((cell) => [x(cell.step), y(power(cell.error))]);
    line(context, peaks, colour("culprit"));
    for (const rank of [...ranks.filter((each) => each !== marked), marked]) {
      const tone = colour(rank === marked ? "accent" : "faint");
      const finite = steps.filter((step) => Number.isFinite(errorAt(step, rank)));
      const points = finite.map((step) => [x(step), y(power(errorAt(step, rank)))]);
      line(context, points, tone, [], rank === marked ? 2 : 1);
      if (points.length === 1) dot(context, ...points[0], 3, tone);
      for (const step of steps.filter((each) => errorAt(each, rank) === Infinity)) {
        dot(context, x(step), 0, 3, colour("nonfinite"));
      }
    }
  };
  const describe = (index) => {
    const found = ranks.map((rank) => grid.at(steps[index], rank)).filter(Boolean);
    return cellFacts(found.reduce((a, b) => (b.typical_error > a.typical_error ? b : a)));
  };
  const powers = Array.from({ length: high - low + 1 }, (_, i) => low + i);
  const values = (_, ticks) => ticks.map((tick) => percent(10 ** tick));
  const options = {
    describe,
    scales: { y: { range: [low, high] } },
    axes: [indexAxis(t("Step")), axis({ size: 72, splits: powers, values })],
    series: [{}, UNDRAWN],
    hooks: { draw: [drawing(paint)] },
  };
  chart(holder, 220, options, [steps, steps.map(() => low)]);
}
