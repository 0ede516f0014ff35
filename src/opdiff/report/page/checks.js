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

const toCheck = data.toCheck.map(([remedy, places]) => ({ remedy, members: places.map((i) => ops[i]) }));
for (const { remedy, members } of toCheck) for (const op of members) op.toCheck = remedy;

/** One operator's ruling, as the terms of `facts`. */
const checkFacts = (op) => [
  [t("Evidence"), op.check !== "unchecked" && bases()[op.basis]],
  [t("Why it was not replayed"), said(op.declined)],
  [t("To check it"), said(op.toCheck?.advice)],
];

const checkBadge = (op) => op.check && op.state !== "culprit" && badge(op.check, checks()[op.check]);

const uncheckedGroup = ({ remedy, members }) =>
  h(
    "li",
    members.length > 0 && badge("unchecked", count(members.length)),
    remedyView(remedy),
    h(
      "p.names",
      members.slice(0, NAMES_LISTED).map(operatorButton),
      members.length > NAMES_LISTED &&
        h("small", t("For the rest, search the tensors for “unchecked”.")),
    ),
  );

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
  const n = count(Object.values(certainty.checked).reduce((a, b) => a + b, 0));
  const sizes = [
    [t("Smallest fault that would show, in a typical one of the {n} checked", { n }), percent(certainty.smallest_fault, 2)],
    [t("In the least sensitive of them"), percent(certainty.smallest_fault_anywhere, 2)],
    [t("In the {n} unchecked", { n: count(certainty.unchecked) }), certainty.unchecked > 0 && t("Any fault could hide")],
    [t("Operators replayed on a sample only"), certainty.sampled > 0 && count(certainty.sampled)],
  ];
  const groups = toCheck.map(uncheckedGroup);
  return section(
    "checks",
    t("How it was checked"),
    t("To replay an operator is to compute it again on the CPU, from the inputs that the device had."),
    tally(entries),
    facts("dl.sizes", sizes),
    groups.length > 0 && h("ul.unchecked-groups", groups),
  );
}
