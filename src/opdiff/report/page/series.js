// The page of many steps and ranks: a grid for each graph, whose cells lead to their own reports.

const CELL_PIXELS = 26;
const GRAPHS_OPEN = 4;

const cells = records(data.cells);
const isFirst = (cell) => ["graph", "step", "rank"].every((key) => cell[key] === data.first?.[key]);
const isWanted = (name) => name === fragment("graph");
const firstCell = cells.find(isFirst);
const distinct = (values) => [...new Set(values)].sort((a, b) => a - b);

function grids() {
  const byGraph = new Map(firstCell ? [[firstCell.graph, []]] : []);
  for (const cell of cells) {
    if (!byGraph.has(cell.graph)) byGraph.set(cell.graph, []);
    byGraph.get(cell.graph).push(cell);
  }
  return [...byGraph].map(([name, members], i) => {
    const byPlace = new Map(members.map((cell) => [`${cell.step} ${cell.rank}`, cell]));
    return {
      name,
      members,
      steps: distinct(members.map((cell) => cell.step)),
      ranks: distinct(members.map((cell) => cell.rank)),
      at: (step, rank) => byPlace.get(`${step} ${rank}`),
      isOpen: i < GRAPHS_OPEN || isWanted(name),
      around: isWanted(name) ? Number(fragment("step")) : undefined, // the middle step shown
    };
  });
}

/** It starts with "./", so no folder's name can make it lead off this machine. */
function reportLink({ folder }, around) {
  if (!folder) return null;
  const path = folder.split(/[/\\]/).map(encodeURIComponent).join("/");
  const wayBack = around === undefined ? "" : `&around=${around}`;
  return `./${path}/report.html#lang=${language}${wayBack}`;
}

/** How strongly to colour a cell: a diverging one by its error, from 0.1% to 100%. */
function strength({ verdict, error }) {
  if (verdict !== "diverge") return verdict === "agree" ? 0.3 : 0.8;
  return clamp(1 + Math.log10(error ?? 1) / 5, 0.4, 1);
}

const cellFacts = (cell) => [
  h("p", h("b", placeLabel(cell)), h(`span.badge.${cell.verdict}`, verdicts()[cell.verdict])),
  h("p", said(cell.summary)),
  facts("dl", [
    [t("Typical error"), percent(cell.typical_error)],
    [t("Largest error"), percent(cell.error)],
    [t("Loss"), number(cell.loss, 5)],
    [t("The reference's loss"), number(cell.reference_loss, 5)],
  ]),
];

const offer = h("div.offer", { role: "status" });

/** In a long series, a pair that agrees has only its report.json. */
function offerPage(cell) {
  const command = `opdiff report './${cell.folder.replaceAll("'", "'\\''")}'`;
  fill(
    offer,
    h("p", h("b", placeLabel(cell)), " ", said(cell.summary)),
    h("p.hint", t("This pair has no page yet. To make one, run this in the folder of this report.")),
    h("div.snippet", h("code", command), copyButton(command)),
    h("p", h("a.link", { href: reportLink(cell) }, t("Open its report"), " →")),
  ).scrollIntoView({ block: "nearest" });
}

function cellView(cell, around) {
  if (!cell) return h("td");
  const describe = ({ target }) => {
    const { right, bottom } = target.getBoundingClientRect();
    showTooltip(right - 10, bottom - 10, cellFacts(cell));
  };
  const attributes = {
    href: reportLink(cell, around),
    "aria-label": `${placeLabel(cell)}: ${verdicts()[cell.verdict]}`,
    style: `--strength:${strength(cell)}`,
    onmouseenter: describe,
    onfocus: describe,
    onmouseleave: hideTooltip,
    onblur: hideTooltip,
    onclick(event) {
      if (cell.has_page || !cell.folder) return;
      event.preventDefault();
      offerPage(cell);
    },
  };
  const mark = { diverge: "×", inconclusive: "?" }[cell.verdict];
  return h(
    "td",
    h(`a.cell.${cell.verdict}.${cell === firstCell ? "first" : ""}`, attributes, mark),
  );
}

function gridTable(grid, steps, around) {
  const every = Math.ceil(String(steps.at(-1)).length / 3); // long numbers need more than a cell
  const heading = (step, i) => i % every === 0 && h("th", { colspan: every, scope: "col" }, step);
  const row = (rank) =>
    h(
      "tr",
      h("th", { scope: "row" }, rank),
      steps.map((step) => cellView(grid.at(step, rank), around)),
    );
  return h(
    "table.grid",
    { style: `max-width:${72 + steps.length * 2 * CELL_PIXELS}px` },
    h("thead", h("tr", h("th.corner", t("Rank ╲ Step")), steps.map(heading))),
    h("tbody", grid.ranks.map(row)),
  );
}

/** All steps at a glance. A column covers several where they are many, and shows their worst. */
function overview(grid, width) {
  const { steps, ranks } = grid;
  const span = Math.ceil(steps.length / (width / 2));
  const looks = { diverge: "culprit", inconclusive: "inherits", agree: "calm" };
  const colours = Object.entries(looks).map(([verdict, look]) => [verdict, colour(look)]);
  const canvas = cellCanvas(Math.ceil(steps.length / span), ranks.length, (x, y) => {
    const found = steps.slice(x * span, (x + 1) * span).map((step) => grid.at(step, ranks[y]));
    return colours.find(([verdict]) => found.some((cell) => cell?.verdict === verdict))?.[1];
  });
  canvas.style.height = `${clamp(ranks.length * 4, 32, 128)}px`;
  return canvas;
}

/** As many steps as fit. Where there are more, a slider over the overview chooses which. */
function drawGrid(holder, grid) {
  const { steps } = grid;
  const fitting = Math.max(Math.floor((holder.clientWidth - 72) / CELL_PIXELS), 4);
  if (steps.length <= fitting) return fill(holder, gridTable(grid, steps));
  const [table, frame] = [h("div"), h("i.window")];
  function centreOn(index) {
    grid.around = steps[index];
    const from = clamp(index - Math.floor(fitting / 2), 0, steps.length - fitting);
    const share = (n) => `${(100 * n) / steps.length}%`;
    Object.assign(frame.style, { left: share(from), width: share(fitting) });
    fill(table, gridTable(grid, steps.slice(from, from + fitting), grid.around));
  }
  const telling = grid.members.find((cell) => cell.verdict === "diverge") ?? grid.members[0];
  const centre = steps.indexOf(steps.includes(grid.around) ? grid.around : telling.step);
  centreOn(centre);
  const slider = h("input", {
    type: "range",
    max: steps.length - 1,
    value: centre,
    "aria-label": t("Steps shown"),
    oninput: ({ target }) => centreOn(target.valueAsNumber),
    onchange() {
      // So that the browser's Back, from a pair's report, comes to these steps again.
      history.replaceState(null, "", seriesFragment(grid.name, grid.around));
    },
  });
  const hint = t("All steps. Click or drag to choose those shown below.");
  fill(
    holder,
    h("div.overview", overview(grid, holder.clientWidth), frame, slider),
    h("p.hint.ends", h("span", steps[0]), h("span", hint), h("span", steps.at(-1))),
    table,
  );
}

function graphView(grid) {
  const [curve, holder] = [h("div.curve"), h("div")];
  const hasCurve = grid.steps.length > 1 && grid.members.some((x) => x.typical_error !== null);
  const ontoggle = ({ target }) => {
    grid.isOpen = target.open;
    if (target.open && hasCurve) drawCurve(curve, grid);
    if (target.open) drawGrid(holder, grid);
  };
  const having = (verdict) => grid.members.filter((cell) => cell.verdict === verdict).length;
  const counts = Object.entries(verdicts()).map(
    ([verdict, label]) =>
      having(verdict) > 0 && h(`span.badge.${verdict}`, `${label} ${count(having(verdict))}`),
  );
  const summary = h("summary", h("code", grid.name || t("Graph")), counts);
  const hint = t("Each rank's median error. Red is the largest error on the blue rank, and the dashed line marks where the error starts to rise.");
  const plot = hasCurve && [h("p.hint", hint), curve];
  return h("details.graph", { open: grid.isOpen ? "" : null, ontoggle }, summary, plot, holder);
}

function seriesFigures() {
  const having = (verdict) => cells.filter((cell) => cell.verdict === verdict).length;
  const link = firstCell && reportLink(firstCell);
  return [
    firstCell && h("p.coverage", h("b", placeLabel(firstCell))),
    link && h("p", h("a.action", { href: link }, t("Open its report"), " →")),
    h("h2", t("Comparisons")),
    tally(Object.entries(verdicts()).map(([verdict, label]) => [verdict, label, having(verdict)])),
  ];
}

function culpritLink({ op }, content) {
  const link = firstCell && reportLink(firstCell);
  return h("a.link", { href: link && `${link}&${new URLSearchParams({ op })}` }, content);
}

const graphs = grids();

start(() => [
  verdictBanner(seriesFigures()),
  findingsSection("culprits", t("Culprits"), data.culprits, culpritLink),
  section(
    "steps",
    t("Step against rank"),
    t(
      "Click a cell for its own report. The ring marks where the runs first diverge, and deeper red is larger error.",
    ),
    graphs.map(graphView),
    fill(offer),
  ),
]);
