// How sure the answer is: the evidence for each operator, and what would check the rest.

const NAMES_LISTED = 30;

// Best first.
const bases = () => ({
  model: t("Replayed from the model"),
  operator: t("Replayed as compiled"),
  span: t("Replayed across a gap in the dump"),
  growth: t("Judged by how its error grew"),
  summary: t("Judged from statistics alone"),
  tolerance: t("Judged by a tolerance alone"),
});

const checks = () => ({ sound: t("Sound"), wrong: t("Wrong"), unchecked: t("Unchecked") });

const isSample = (tensor) => (tensor?.share ?? 1) < 1;

/** Rounded down, so that a sample never reads as 100%. */
const sampleLabel = (tensor) =>
  isSample(tensor) &&
  t("in a sample of {share}", { share: percent(Math.min(tensor.share, 0.99), 2) });

/** Own error beside its floor, as the terms of `facts`. */
function replayFacts(tensor) {
  if (!tensor || tensor.ownError === null) return [];
  const floors = tensor.floor > 0 && t("{n} × floor", { n: number(tensor.floors, 2) });
  return [
    [t("Own error"), [percent(tensor.ownError), floors, sampleLabel(tensor)].filter(Boolean).join(" · ")],
    [t("Floor"), percent(tensor.floor)],
  ];
}

const unseen = new Set(data.certainty?.unseen);
const hasModel = ops.some((op) => op.basis === "model");
const isUndumped = (op) => op.tensors.every((x) => x.skip === "not_dumped");

function whatWouldCheck(op) {
  const has = (skip) => op.tensors.some((x) => x.skip === skip && x.direction !== "input");
  if (has("damaged")) return t("A file is damaged. Copy it again.");
  if (unseen.has(op.name)) return t("Not dumped, and no later tensor would show a fault. Add to the dump.");
  if (isUndumped(op)) return t("Not dumped. Add to the dump.");
  if (op.basis === "summary") return t("Only statistics were recorded. Dump the tensors.");
  if (has("shape_mismatch")) return t("The shapes differ. Give both sides the same input.");
  if (has("unsupported")) return t("opdiff cannot read this dtype or layout. A plug-in (-c) can add a layout.");
  if (has("no_reference")) return t("No reference. Capture every node, or give the model with --model.");
  if (!op.tensors.some((x) => x.direction === "input") && op.producers.some(isUndumped))
    return t("The inputs were not dumped. Dump again with dump_mode set to all.");
  const isAfterNaN = op.producers.some((each) => each.output?.error === Infinity);
  if (!hasModel && !isAfterNaN) return t("It could not be replayed from the dump alone. Give the model with --model.");
  return op.state === "inherits"
    ? t("It could not be replayed, and its inputs are already wrong. Fix the culprit, and compare again.")
    : t("It could not be replayed, even with the model. Test it alone, with opdiff extract.");
}

/** One operator's ruling, as the terms of `facts`. */
const checkFacts = (op) => [
  [t("Evidence"), op.check !== "unchecked" && bases()[op.basis]],
  [t("To check it"), op.check === "unchecked" && whatWouldCheck(op)],
];

const checkBadge = (op) => op.check && op.state !== "culprit" && badge(op.check, checks()[op.check]);

function uncheckedGroups() {
  const groups = new Map();
  for (const op of ops.filter((each) => each.check === "unchecked")) {
    const advice = whatWouldCheck(op);
    if (!groups.has(advice)) groups.set(advice, []);
    groups.get(advice).push(op);
  }
  return [...groups].map(([advice, members]) =>
    h(
      "li",
      h("p", badge("unchecked", count(members.length)), " ", advice),
      h(
        "p.names",
        members.slice(0, NAMES_LISTED).map(operatorButton),
        members.length > NAMES_LISTED &&
          h("small", t("For the rest, search the tensors for “unchecked”.")),
      ),
    ),
  );
}

function checksSection() {
  const { certainty } = data;
  if (!certainty) return null;
  const entries = Object.entries(bases()).map(([key, label]) => [
    `by-${key}`,
    label,
    certainty.checked[key],
  ]);
  entries.push(["unchecked", t("Unchecked"), certainty.unchecked]);
  if (!entries.some(([, , n]) => n)) return null;
  const sizes = [
    [t("Smallest fault that would show, in a typical operator"), percent(certainty.smallest_fault, 2)],
    [t("In the least sensitive operator"), percent(certainty.smallest_fault_anywhere, 2)],
    [t("Operators replayed on a sample only"), certainty.sampled > 0 && count(certainty.sampled)],
  ];
  const groups = uncheckedGroups();
  return section(
    "checks",
    t("How it was checked"),
    t("To replay an operator is to compute it again on the CPU, from the inputs that the device had."),
    tally(entries),
    facts("dl.sizes", sizes),
    groups.length > 0 && h("ul.unchecked-groups", groups),
  );
}
