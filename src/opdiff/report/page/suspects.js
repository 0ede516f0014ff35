// The suspect tensors: where the error lies, the two sides' values, and the worst elements.

const PLOT_HEIGHT = 220;
const HEAT = ["#fbf6ec", "#fde0a4", "#f9a857", "#e4572e", "#a81d45", "#45104a"];
const NONFINITE = ["#9fe0ea", "#07586b"];
const HEAT_STEPS = 64;

const suspects = data.plots
  .map((plots) => ({ ...plots, tensor: tensors.find((x) => x.name === plots.tensor) }))
  .filter(({ tensor }) => tensor);
let shownSuspect = suspects[0];

/** A culprit in a gap of the dump is shown by a later tensor. */
const isPlotOf = ({ tensor }, op) =>
  tensor.op === op || data.culprits.some((x) => x.op === op?.name && x.tensor === tensor.name);

const binCount = ({ start, stop, width }) => Math.ceil((stop - start) / width);
const axisLabel = ({ axis, letter }) => t("axis {axis}", { axis }) + (letter && ` (${letter})`);
const mapError = ({ errors, nonfinite }, i) =>
  errors[i] === null
    ? [NOT_FINITE, nonfinite.length ? t("{share} of the elements", { share: percent(nonfinite[i]) }) : "✓"]
    : [t("Error"), percent(errors[i])];
const largest = (errors) => Math.max(...errors.map((error) => error ?? 0));

function binLabel(bins, index) {
  const first = bins.start + index * bins.width;
  const last = Math.min(first + bins.width, bins.stop) - 1;
  return [axisLabel(bins), last > first ? `${first}–${last}` : String(first)];
}

/** The colours of the heat map's scale, from no error to the largest. */
function heatColours() {
  const context = h("canvas", { width: HEAT_STEPS, height: 1 }).getContext("2d");
  context.fillStyle = context.createLinearGradient(0, 0, HEAT_STEPS, 0);
  HEAT.forEach((stop, i) => context.fillStyle.addColorStop(i / (HEAT.length - 1), stop));
  context.fillRect(0, 0, HEAT_STEPS, 1);
  const pixels = context.getImageData(0, 0, HEAT_STEPS, 1).data;
  return Array.from({ length: HEAT_STEPS }, (_, i) => `rgb(${pixels.slice(4 * i, 4 * i + 3)})`);
}

/** Round indices along an axis, each beside the middle of its own row or column. */
function ruler(selector, side, bins, most) {
  const { start, stop, width } = bins;
  const step = WHOLE_STEPS.find((each) => (stop - start) / each <= most);
  const ticks = [];
  for (let index = Math.ceil(start / step) * step; index < stop; index += step) {
    const share = (index - start + 0.5) / (binCount(bins) * width);
    ticks.push(h("span.tick", { style: `${side}:${100 * share}%` }, index));
  }
  const room = `--digits:${String(stop - 1).length}ch`;
  return h(selector, h("div.ticks", { style: room }, ticks), h("span.label", axisLabel(bins)));
}

const ramp = (top, stops, title) =>
  h("div.ramp", percent(top, 2), h("i", { style: `background:linear-gradient(to top,${stops})` }), "0", h("b", title));

function drawHeatMap(holder, map) {
  const { axes, errors, nonfinite } = map;
  const [down, across] = axes;
  const [columns, most, colours] = [binCount(across), largest(errors), heatColours()];
  const mostBroken = largest(nonfinite);
  // Even one such element among thousands must stand out from a cell that has none.
  const broken = (share) => `color-mix(in srgb, ${NONFINITE[1]} ${100 * share}%, ${NONFINITE[0]})`;
  const canvas = cellCanvas(columns, binCount(down), (x, y) => {
    const i = y * columns + x;
    if (errors[i] === null) return broken(nonfinite[i] / mostBroken || 0.5);
    return colours[Math.round((errors[i] / (most || 1)) * (HEAT_STEPS - 1))];
  });
  canvas.addEventListener("mousemove", (event) => {
    const [x, y] = cellAt(event);
    const terms = [binLabel(down, y), binLabel(across, x), mapError(map, y * columns + x)];
    showTooltip(event.clientX, event.clientY, facts("dl", terms));
  });
  const scales = h(
    "div.ramps",
    most > 0 && ramp(most, HEAT, t("Error")),
    mostBroken > 0 && ramp(mostBroken, NONFINITE, NOT_FINITE),
  );
  const rulers = [ruler("div.down", "top", down, 7), ruler("div.across", "left", across, 8)];
  fill(holder, h("div.heat", rulers[0], canvas, scales, rulers[1]));
}

/** Where there are NaN or inf, a bar is their share of the elements, and no other error counts. */
function drawChannels(holder, map) {
  const { axes, errors, nonfinite } = map;
  const [bins] = axes;
  const isByShare = nonfinite.length > 0;
  const most = largest(isByShare ? nonfinite : errors) || 1;
  const middle = (i) => bins.start + i * bins.width + (bins.width - 1) / 2;
  const paint = (context, { x, y, height }) => {
    const [plain, broken] = [colour("actual"), colour("nonfinite")];
    const pitch = x(bins.width) - x(0);
    const width = Math.max(pitch > 4 ? pitch * 0.8 : pitch, 1);
    errors.forEach((error, i) => {
      const top = isByShare ? y(nonfinite[i]) : error === null ? 0 : y(error);
      context.fillStyle = error === null ? broken : plain;
      context.fillRect(x(middle(i)) - width / 2, top, width, height - top);
    });
  };
  const options = {
    describe: (i) => facts("dl", [binLabel(bins, i), mapError(map, i)]),
    scales: { x: { range: [bins.start - 0.5, bins.stop - 0.5] }, y: { range: [0, most * 1.05] } },
    axes: [
      indexAxis(axisLabel(bins)),
      axis({ size: 56, values: (_, ticks) => ticks.map((tick) => percent(tick)) }),
    ],
    series: [{}, UNDRAWN],
    hooks: { draw: [drawing(paint)] },
  };
  chart(holder, PLOT_HEIGHT, options, [errors.map((_, i) => middle(i)), errors]);
}

function drawHistogram(holder, { low, high, actual, reference }) {
  const edge = (i) => low + ((high - low) * i) / actual.length;
  // Counts are on a log scale, where a few stray values show. An empty bin lies on the axis.
  const level = (n) => (n ? Math.log10(n) : -0.3);
  const levels = (counts) => [...counts, 0].map(level);
  const steps = { paths: uPlot.paths.stepped({ align: 1 }), points: { show: false } };
  const top = Math.max(level(Math.max(...actual, ...reference)), 1);
  const options = {
    describe(index) {
      const i = Math.min(index, actual.length - 1);
      return facts("dl", [
        [t("Value"), `${number(edge(i))} … ${number(edge(i + 1))}`],
        [t("Actual"), count(actual[i])],
        [t("Reference"), count(reference[i])],
      ]);
    },
    scales: { y: { range: [level(0), top * 1.05] } },
    axes: [
      bottomAxis(t("Value"), { space: 60 }),
      axis({ size: 56, incrs: [1, 2], values: (_, ticks) => ticks.map((n) => count(10 ** n)) }),
    ],
    series: [
      {},
      { ...steps, width: 0, fill: colour("reference"), fillTo: level(0) },
      { ...steps, width: 1.5, stroke: colour("actual") },
    ],
  };
  const columns = [levels(actual).map((_, i) => edge(i)), levels(reference), levels(actual)];
  chart(holder, PLOT_HEIGHT, options, columns);
}

function drawScatter(holder, { actual, reference }) {
  const [low, high] = [Math.min, Math.max].map((end) => end(...actual, ...reference));
  const margin = (high - low) / 25 || Math.abs(low) || 1;
  const range = [low - margin, high + margin];
  const paint = (context, { x, y }) => {
    line(
      context,
      range.map((value) => [x(value), y(value)]),
      colour("muted"),
      [4, 3],
    );
    const ink = colour("actual");
    context.globalAlpha = actual.length > 200 ? 0.4 : 0.8;
    actual.forEach((value, i) => dot(context, x(reference[i]), y(value), 1.9, ink));
  };
  const options = {
    scales: { x: { range }, y: { range } },
    axes: [bottomAxis(t("Reference"), { space: 60 }), axis({ label: t("Actual"), size: 50 })],
    series: [{}, UNDRAWN],
    hooks: { draw: [drawing(paint)] },
  };
  chart(holder, PLOT_HEIGHT, options, [range, range]);
}

function drawWorst(holder, worst) {
  const row = ({ index, actual, reference }) => {
    const difference = Number(actual) - Number(reference);
    const cells = [actual, reference, Number.isFinite(difference) ? number(difference, 4) : ""];
    return h(
      "tr",
      h("td", h("code", `[${index}]`)),
      cells.map((x) => h("td.number", x)),
    );
  };
  const heads = [t("Actual"), t("Reference"), t("Difference")].map((x) => h("th.number", x));
  const head = h("thead", h("tr", h("th", t("Index")), heads));
  fill(holder, h("table.worst", head, h("tbody", worst.map(row))));
}

function extentNote({ tensor, starts, stops }) {
  const isWhole = stops.every((stop, i) => stop - starts[i] === tensor.shape[i]);
  const values = {
    shape: shapeLabel(tensor.shape),
    box: starts.map((start, i) => `${start}:${stops[i]}`).join(", "),
  };
  return isWhole
    ? t("The whole tensor, {shape}.", values)
    : t("The part [{box}] of {shape}, which holds the worst element.", values);
}

function drawSuspect(holder, suspect) {
  const { heat_map, channels, histogram, scatter, worst } = suspect;
  const broken = (map) =>
    map?.errors.includes(null) && legend([["nonfinite", t("NaN or inf on one side only")]]);
  const sides = legend([
    ["actual", t("Actual")],
    ["reference", t("Reference")],
  ]);
  const barsTitle = channels?.nonfinite.length
    ? t("Share of the elements")
    : heat_map
      ? t("Error per channel")
      : t("Error by position");
  const panels = [
    [t("Where the error lies"), drawHeatMap, heat_map, broken(heat_map)],
    [barsTitle, drawChannels, channels, broken(channels)],
    [t("Distribution of values"), drawHistogram, histogram, sides],
    [t("Actual against reference"), drawScatter, scatter.actual.length > 0 && scatter],
    [t("Worst elements"), drawWorst, worst.length > 0 && worst],
  ].filter(([, , values]) => values);
  const figures = panels.map(([title, , , key]) =>
    h("figure", h("figcaption", title, key), h("div")),
  );
  fill(holder, h("p.hint", extentNote(suspect)), h(`div.panels.of-${panels.length}`, figures));
  panels.forEach(([, draw, values], i) => draw(figures[i].lastChild, values));
}

function suspectsView() {
  if (!suspects.length) return null;
  const [tabs, holder] = [h("div"), h("div")];
  const label = ({ tensor }) => [
    h(`i.key.${tensor.op.state}`),
    h("code", tensor.op.label),
    h("small", portLabel(tensor)),
  ];
  function show(op) {
    const own = suspects.filter((each) => isPlotOf(each, op));
    if (!own.includes(shownSuspect)) shownSuspect = own[0];
    const chosen = String(suspects.indexOf(shownSuspect));
    fill(tabs, choice("div.tabs", suspects.map(label), chosen, choose));
    if (shownSuspect) drawSuspect(holder, shownSuspect);
    else fill(holder, h("p.notice", t("No plots were kept for the selected operator. Choose a tensor above.")));
  }
  function choose(index) {
    shownSuspect = suspects[index];
    show(shownSuspect.tensor.op);
    select(shownSuspect.tensor.op);
  }
  const hint = t(
    "The first culprits, and the last output that differs. Errors are rms, over the reference's rms.",
  );
  return { element: section("suspects", t("Suspect tensors"), hint, tabs, holder), show };
}
