// The page of one comparison. Each view has an `element`, and can `show` the selected operator.

const skips = () => ({
  damaged: t("damaged"),
  shape_mismatch: t("of another shape"),
  no_reference: t("without a reference"),
  unsupported: t("unsupported"),
  not_dumped: t("not dumped"),
  quantised: t("quantised"),
  internal: t("with no counterpart"),
  constant: t("constants"),
});

function coverageFigures() {
  const { compared, activations, skipped } = data.coverage;
  // Constants, and operators that only hand results to the host, have nothing to compare.
  const isLeftOut = (tensor) => tensor.skip && tensor.skip !== "constant" && tensor.op.type !== "NetOutput";
  const counted = ops.filter((op) => op.state !== "not_compared" || op.tensors.some(isLeftOut));
  const having = (state) => counted.filter((op) => op.state === state).length;
  const left = Object.entries(skips()).filter(([skip]) => skipped[skip]);
  const rows = left.map(([skip, what]) => t("{n} {what}", { n: count(skipped[skip]), what }));
  return [
    h(
      "p.coverage",
      h("b", count(compared)),
      ` / ${count(activations)} `,
      t("activations compared"),
    ),
    rows.length > 0 && h("p.hint", t("Rows left out: {rows}", { rows: rows.join(t(", ")) })),
    h("h2", t("Operators")),
    tally(Object.entries(states()).map(([state, label]) => [state, label, having(state)])),
  ];
}

function operatorLink({ op }, content) {
  const onclick = () => {
    setFragment("op", op);
    scrollToSection("dataflow");
  };
  const source = opsByName.get(op)?.source;
  return [h("button.link", { onclick }, content), source && h("code.source", source)];
}

let views = [];

start(
  () => {
    views = [floorsView(), curveView(), dataflowView(), modulesView(), suspectsView(), tableView()].filter(Boolean);
    return [
      ...fixSections(),
      verdictBanner(coverageFigures()),
      findingsSection("culprits", t("Culprits"), data.culprits, operatorLink),
      findingsSection("excused", t("Differences that are no fault"), data.excused, operatorLink),
      resultsSection(),
      lossesSection(),
      deviceSection(),
      checksSection(),
      ...views.map((view) => view.element),
    ];
  },
  () => views.forEach((view) => view.show(selected())),
);

// A link to an operator must show it. A frame in a notebook must not move the page around it.
const showLinked = () => fragment("op") && ops.length && parent === window && scrollToSection("dataflow");
addEventListener("hashchange", () => location.href !== new URL(ownUrl).href && showLinked());
addEventListener("load", showLinked);
