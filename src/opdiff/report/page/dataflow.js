// The selected operator: the dataflow around it, and what is known of it.

const HOPS = 2;
const PER_HOP = 3;
const TENSORS_LISTED = 8;

/** The operators within `HOPS` on one side, the most urgent first where there are too many. */
function neighbours(centre, side) {
  const urgency = Object.keys(states());
  const found = new Set();
  let layer = [centre];
  for (let hop = 0; hop < HOPS; hop++) {
    layer = [...new Set(layer.flatMap((op) => op[side]))]
      .filter((op) => !op.isConstant && !found.has(op) && op !== centre)
      .sort((a, b) => urgency.indexOf(a.state) - urgency.indexOf(b.state))
      .slice(0, PER_HOP);
    for (const op of layer) found.add(op);
  }
  return [...found];
}

/** Rows of operators, such that each lies below its producers and no row is crowded. */
function layers(shown, perRow) {
  const rowOf = new Map();
  const rows = [];
  for (const op of shown) {
    let row = op.producers.reduce((low, x) => Math.max(low, (rowOf.get(x) ?? -1) + 1), 0);
    while (rows[row]?.length >= perRow) row++;
    rowOf.set(op, row);
    (rows[row] ??= []).push(op);
  }
  return rows;
}

function flowNode(op, shown) {
  const isHidden = (other) => !other.isConstant && !shown.includes(other);
  const more = (others, arrow) => {
    const hidden = others.filter(isHidden).length;
    return hidden > 0 && h("span.hidden", { title: t("Not shown") }, arrow, count(hidden));
  };
  return h(
    `button.node.${op.state}`,
    { title: op.name, "aria-current": op === selected(), onclick: () => select(op) },
    h("code", h("bdi", op.label)),
    h(
      "small",
      h("span", op.type, more(op.producers, "↑"), more(op.consumers, "↓")),
      h("b", percent(errorOf(op), 2)),
    ),
  );
}

/** An edge that passes other rows swings out to the side of them. */
function flowEdge(from, to, isLong) {
  const [x1, x2] = [from, to].map((node) => node.offsetLeft + node.offsetWidth / 2);
  const [y1, y2] = [from.offsetTop + from.offsetHeight, to.offsetTop - 1];
  if (!isLong) return `M${x1} ${y1}C${x1} ${y1 + 14} ${x2} ${y2 - 18} ${x2} ${y2 - 4}V${y2}`;
  const side = x1 + x2 < from.offsetParent.clientWidth - 2 ? -1 : 1;
  const [a, b] = [x1 + (side * from.offsetWidth) / 2, x2 + side * (to.offsetWidth / 2 + 1)];
  const [top, bottom] = [y1 - from.offsetHeight / 2, y2 + to.offsetHeight / 2];
  const out = side * (Math.max(side * a, side * b) + 38);
  return `M${a} ${top}C${out} ${top} ${out} ${bottom} ${b + side * 4} ${bottom}H${b}`;
}

function drawFlow(holder, centre) {
  const around = [centre, ...neighbours(centre, "producers"), ...neighbours(centre, "consumers")];
  const shown = [...new Set(around)].sort((a, b) => a.index - b.index);
  const nodes = new Map(shown.map((op) => [op, flowNode(op, shown)]));
  const rows = layers(shown, holder.clientWidth < 480 ? 2 : 3);
  const rowOf = (op) => rows.findIndex((row) => row.includes(op));
  const edges = svg("svg.edges");
  fill(
    holder,
    edges,
    rows.map((row) =>
      h(
        "div.row",
        row.map((op) => nodes.get(op)),
      ),
    ),
  );
  const arrow = { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, orient: "auto" };
  const size = { markerWidth: 5, markerHeight: 5 };
  const edge = (from, to) =>
    svg("path.edge", {
      d: flowEdge(nodes.get(from), nodes.get(to), rowOf(to) !== rowOf(from) + 1),
    });
  fill(
    edges,
    svg("marker", { ...arrow, ...size }, svg("path", { d: "M0 0L8 4L0 8z" })),
    shown.map((op) => op.producers.filter((x) => nodes.has(x)).map((x) => edge(x, op))),
  );
}

function tensorSummary(tensor) {
  const stored = (side) => side && side.join(" ");
  const reference = [tensor.referenceName, stored(tensor.reference)].filter(Boolean).join(" · ");
  return h(
    "li",
    h(
      "p",
      h("b", portLabel(tensor)),
      badge(tensor.status, statuses()[tensor.status]),
      h("span.figure", percent(tensor.error)),
    ),
    tensor.reason && h("p", said(tensor.reason)),
    facts("dl.sources.replay", replayFacts(tensor)),
    facts("dl.sources", [
      [t("Actual"), [shapeLabel(tensor.shape), stored(tensor.actual)].filter(Boolean).join(" · ")],
      [t("Reference"), reference],
    ]),
  );
}

/** The drawing has room for only a few neighbours, so the details list them all. */
function operatorList(others) {
  const listed = others.filter((op) => !op.isConstant);
  return listed.length > 0 && h("p.names", listed.map(operatorButton));
}

function operatorDetails(op) {
  const own = op.tensors.filter((tensor) => op.isConstant || tensor.skip !== "constant");
  const listed = own.slice(-TENSORS_LISTED);
  const unlisted = op.tensors.length - listed.length;
  return [
    h("h3", h("code", breakable(op.label))),
    h(
      "p",
      badge(op.state, states()[op.state]),
      " ",
      checkBadge(op),
      op.type && h("span.type", op.type),
      op.label !== op.name && copyButton(op.name, t("Copy the full name")),
    ),
    facts("dl.sources.ruling", [...checkFacts(op), [t("Source"), op.source], [t("Model output"), op.outputNames.join(t(", "))]]),
    facts("dl.originals", [[t("Original nodes"), op.originals.length > 0 && chips(op.originals)]]),
    facts("dl.neighbours", [
      [t("Reads"), operatorList(op.producers)],
      [t("Read by"), operatorList(op.consumers)],
    ]),
    h("ul.ports", listed.map(tensorSummary)),
    unlisted > 0 && h("p.hint", t("Constants and others not listed: {n}", { n: count(unlisted) })),
  ];
}

function dataflowView() {
  if (!ops.length) return null;
  const [flow, details] = [h("div.flow"), h("div.operator")];
  const [notice, split] = [h("p.notice", { role: "status" }), h("div.split", flow, details)];
  const hint = t("Click a neighbour to follow the data. Constants are not drawn.");
  return {
    element: section("dataflow", t("Dataflow"), hint, notice, split),
    show(op) {
      fill(notice, selection().notice?.());
      split.style.display = op ? "" : "none";
      fill(details, op && operatorDetails(op));
      if (op) drawFlow(flow, op);
    },
  };
}
