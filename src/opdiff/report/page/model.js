// A comparison's operators and tensors, linked to each other, and which operator is selected.

const ops = records(data.ops);
const tensors = records(data.tensors);
const opsByName = new Map(ops.map((op) => [op.name, op]));

for (const op of ops) Object.assign(op, { tensors: [], consumers: [], outputNames: [], output: null, replayed: null });
for (const op of ops) {
  op.originals ??= [op.name];
  op.label = shortName(op.name);
  op.producers = op.producers.map((index) => ops[index]);
  for (const producer of op.producers) producer.consumers.push(op);
}
for (const tensor of tensors) {
  const op = (tensor.op = ops[tensor.op]);
  tensor.name = tensor.direction ? `${op.name}:${tensor.direction}:${tensor.slot}` : op.name;
  op.tensors.push(tensor);
  // An operator is shown by its most wrong output.
  const isOutput = tensor.direction === "output" && tensor.error !== null;
  if (isOutput && !(op.output?.error >= tensor.error)) op.output = tensor;
  if (tensor.ownError === null) continue;
  // Where the result must be exact the floor is 0. A report of 0.1.0 has no floors.
  tensor.floors = tensor.floor === null ? null : tensor.ownError && tensor.ownError / tensor.floor;
  if (!(op.replayed?.floors >= tensor.floors)) op.replayed = tensor;
}
for (const op of ops) {
  op.isConstant = op.state === "not_compared" && op.tensors.every((x) => x.skip === "constant");
}
const outputTensors = new Set(data.modelOutputs.map((output) => output.tensor));
const holders = new Map(tensors.filter((x) => outputTensors.has(x.name)).map((x) => [x.name, x]));
const modelOutputs = data.modelOutputs
  .map(({ name, tensor }) => ({ name, tensor: holders.get(tensor) }))
  .filter(({ tensor }) => tensor);
for (const { name, tensor } of modelOutputs) tensor.op.outputNames.push(name);
data.culprits.forEach((finding, i) => {
  const op = opsByName.get(finding.op);
  if (op) op.rank ??= i + 1;
  finding.share = op?.tensors.find((x) => x.name === finding.tensor)?.share;
});

// Most urgent first.
const states = () => ({
  culprit: t("Culprit"),
  inherits: t("Inherits error"),
  excused: t("No fault"),
  agrees: t("Agrees"),
  not_compared: t("Not compared"),
});

const statuses = () => ({
  diverges: t("Diverges"),
  agrees: t("Agrees"),
  not_compared: t("Not compared"),
});

const portLabel = ({ direction, slot }) =>
  direction && (direction === "input" ? t("input {slot}", { slot }) : t("output {slot}", { slot }));
const shapeLabel = (shape) => shape && (shape.join("×") || t("scalar"));
const badge = (look, label) => h(`span.badge.${look}`, label);

const isGap = ({ skip }) =>
  ["damaged", "shape_mismatch", "no_reference", "unsupported"].includes(skip);

/** Before any choice: the first culprit, else what stood in the way, else the largest error. */
function mostTelling() {
  const gap = data.verdict === "inconclusive" && tensors.find(isGap);
  const larger = (a, b) => ((b.output?.error ?? -1) > (a.output?.error ?? -1) ? b : a);
  return opsByName.get(data.culprits[0]?.op) ?? (gap ? gap.op : ops.reduce(larger, ops[0]));
}

const usualOp = mostTelling();
const spelled = (name) => name.replace(/[ ./\\]/g, "_"); // as in a file's name
const removedNotice = (names) =>
  t("The compiler removed or folded {names}. No operator on the device stands for it.", { names });

/** The operator that a name means, if any, and what a reader must be told about that. */
function meaningOf(name) {
  if (!name) return { op: usualOp };
  if (opsByName.has(name)) return { op: opsByName.get(name) };
  const output = modelOutputs.find((each) => each.name === name);
  if (output) return { op: output.tensor.op };
  const isMeant = (other) => spelled(other) === spelled(name);
  const exact = ops.filter((op) => op.originals.includes(name));
  const made = exact.length ? exact : ops.filter((op) => [op.name, ...op.originals].some(isMeant));
  const op = made.find((each) => each.state === "culprit") ?? made.at(-1);
  if (op) {
    const ops = made.map((each) => each.label).join(t(", "));
    return { op, notice: () => t("{name} was compiled into {ops}.", { name, ops }) };
  }
  if (data.removed.some(isMeant)) return { op: null, notice: () => removedNotice(name) };
  return { op: null, notice: () => t("No operator or original node is named {name}.", { name }) };
}

let meant = {};

function selection() {
  const name = fragment("op");
  if (meant.name !== name) meant = { name, ...meaningOf(name) };
  return meant;
}

const selected = () => selection().op;
const select = (op) => setFragment("op", op.name);

/** For a choice that is made far from the view that shows it. */
function reveal(op) {
  select(op);
  scrollToSection("dataflow");
}

const operatorButton = (op) =>
  h("button.link", { title: op.name, onclick: () => reveal(op) }, breakable(op.label));
