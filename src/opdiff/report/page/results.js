// The model's results as its users measure them, and what each quantised layer costs.

const LOSSES_OPEN = 10;
const OUTPUTS_LISTED = 30;

function resultsSection() {
  const lines = data.outputs.map((words) => h("li", said(words)));
  const hint = t("The model's outputs on the device, against those of the reference.");
  const outputs = modelOutputs.slice(0, OUTPUTS_LISTED).map(outputView);
  const unlisted = modelOutputs.length - outputs.length;
  return (
    lines.length + outputs.length > 0 &&
    section(
      "results",
      t("Results"),
      hint,
      h("div.outputs", outputs),
      unlisted > 0 && h("p.hint", t("For the other {n}, search the tensors.", { n: count(unlisted) })),
      lines.length > 0 && h("ul.results", lines),
    )
  );
}

const outputView = ({ name, tensor }) =>
  h(
    "p",
    h("button.link", { title: tensor.op.name, onclick: () => reveal(tensor.op) }, breakable(name)),
    badge(tensor.status, statuses()[tensor.status]),
    h("b", percent(tensor.error, 2)),
  );

function lossTable(losses) {
  const costOf = (loss) => loss.effect ?? loss.own;
  const most = costOf(data.losses[0]) || 1;
  const row = (loss) => {
    const op = opsByName.get(loss.op);
    const width = `width:${100 * Math.min(costOf(loss) / most, 1)}%`;
    return h(
      "tr",
      h("td", op ? operatorButton(op) : h("code", loss.op)),
      h("td.cost", h("span.meter.inherits", h("i", { style: width }))),
      [loss.effect, loss.own, loss.clipping, loss.accumulated].map((x) =>
        h("td.number", percent(x, 2)),
      ),
    );
  };
  const heads = [t("At the outputs"), t("Own loss"), t("From clipping"), t("Accumulated error")];
  const head = h(
    "tr",
    h("th", t("Layer")),
    h("th.cost"),
    heads.map((title) => h("th.number", title)),
  );
  return h("div.scroller", h("table.losses", h("thead", head), h("tbody", losses.map(row))));
}

function lossesSection() {
  if (!data.losses.length) return null;
  const rest = data.losses.slice(LOSSES_OPEN);
  const more = t("The next {shown} of {all}", { shown: rest.length, all: data.losses.length });
  return section(
    "losses",
    t("Costly layers"),
    t("What quantising loses in each layer, even if its kernel is sound. The costliest is first."),
    lossTable(data.losses.slice(0, LOSSES_OPEN)),
    rest.length > 0 && h("details.more", h("summary", more), lossTable(rest)),
  );
}
