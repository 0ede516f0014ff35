// A PyTorch model as its author knows it: modules within modules, each with its line of source.

const CHILDREN_LISTED = 200;

const childrenOf = new Map([[null, []]]);
for (const op of ops) {
  op.parent = opsByName.get(op.parent) ?? null;
  if (!childrenOf.has(op.parent)) childrenOf.set(op.parent, []);
  childrenOf.get(op.parent).push(op);
}

/** The modules that an operator ran within. A set, so that it ends even if they form a circle. */
function enclosing(op) {
  const found = new Set();
  for (let outer = op?.parent; outer && !found.has(outer); outer = outer.parent) found.add(outer);
  return found;
}

const culpritOps = ops.filter((op) => op.state === "culprit");
const holdsCulprit = new Set(culpritOps.flatMap((op) => [...enclosing(op)]));
const unfolded = new Set(holdsCulprit);

function moduleRow(op) {
  const onclick = (event) => {
    event.preventDefault(); // it would also fold the module
    reveal(op);
  };
  return h(
    "span.module",
    { "aria-current": op === selected() },
    h(`i.key.${op.state}`, { title: states()[op.state] }),
    h("button.link", { onclick }, breakable(op.label)),
    h("small", op.type),
    op.state === "culprit" && badge("culprit", states().culprit),
    holdsCulprit.has(op) && badge("inherits", t("Holds a culprit")),
    h("code.source", op.source),
    h("b", percent(errorOf(op), 2)),
  );
}

/** Children are made only once their module is unfolded, as a model may have 100,000. */
function moduleList(parent) {
  const all = childrenOf.get(parent);
  const isTelling = (op) => op.state === "culprit" || op === selected() || unfolded.has(op);
  const listed = all.filter((op, i) => i < CHILDREN_LISTED || isTelling(op));
  const item = (op) => {
    if (!childrenOf.has(op)) return h("li.leaf", moduleRow(op));
    const inside = h("div", unfolded.has(op) && moduleList(op));
    const ontoggle = ({ target }) => {
      unfolded[target.open ? "add" : "delete"](op);
      if (target.open && !inside.firstChild) fill(inside, moduleList(op));
    };
    const open = unfolded.has(op) ? "" : null;
    return h("li", h("details", { open, ontoggle }, h("summary", moduleRow(op)), inside));
  };
  const rest = count(all.length - listed.length);
  return h(
    "ul",
    listed.map(item),
    listed.length < all.length && h("li.leaf.hint", t("{n} more, in the table of tensors", { n: rest })),
  );
}

function modulesView() {
  if (childrenOf.size === 1) return null;
  const holder = h("div.modules");
  const hint = t("Each line has the source line that called it, and the error at its output.");
  return {
    element: section("modules", t("Modules"), hint, holder),
    show(op) {
      for (const outer of enclosing(op)) unfolded.add(outer);
      fill(holder, moduleList(null));
      const row = holder.querySelector("[aria-current=true]");
      if (row) holder.scrollTop = row.offsetTop - holder.clientHeight / 2;
    },
  };
}
