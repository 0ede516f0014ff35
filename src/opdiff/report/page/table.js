// Every tensor, in a table that can be sorted, searched and filtered. It shows a page at a time.

const PAGE_ROWS = 20;
const REMOVED_NAMED = 5;
const listing = { search: "", status: "all", constants: false, sort: "order", sign: 1, page: 0 };
const inExecutionOrder = [...tensors].sort((a, b) => a.op.index - b.op.index);
inExecutionOrder.forEach((tensor, i) => (tensor.order = i + 1));

/** The bar spans 0.001% to 100%, on a log scale. */
function errorCell({ error, status }) {
  if (error === null) return null;
  const share = clamp(1 + Math.log10(error) / 5, 0, 1);
  return [percent(error), h(`span.meter.${status}`, h("i", { style: `width:${100 * share}%` }))];
}

const ownErrorCell = (tensor) => [percent(tensor.ownError), h("small", sampleLabel(tensor))];
const floorsCell = ({ floors, floor }) =>
  floor !== null && [number(floors, 2), h("small", t("of {floor}", { floor: percent(floor, 2) }))];
const statusCell = ({ status, op, direction }) => [
  badge(status, statuses()[status]),
  direction !== "input" && op.check === "unchecked" && h("small", checks().unchecked),
];

const tensorCell = (tensor) => [
  h("button.link", { title: tensor.op.name }, breakable(tensor.op.label)),
  h("small", portLabel(tensor)),
];

/** By key: the heading, what to sort by, the cell, and the first direction of sorting. */
const tableColumns = () => ({
  order: ["#", (x) => x.order, (x) => x.order, 1],
  name: [t("Tensor"), (x) => x.name, tensorCell, 1],
  type: [t("Type"), (x) => x.op.type, (x) => x.op.type, 1],
  status: [
    t("Status"),
    (x) => ["diverges", "not_compared", "agrees"].indexOf(x.status),
    statusCell,
    1,
  ],
  error: [t("Error"), (x) => x.error, errorCell, -1],
  own: [t("Own error"), (x) => x.ownError, ownErrorCell, -1],
  floors: [t("× floor"), (x) => x.floors ?? null, floorsCell, -1],
  cosine: [t("Cosine"), (x) => x.cosine, (x) => x.cosine?.toFixed(6), 1],
  peak: [t("Max abs error"), (x) => x.maxError, (x) => number(x.maxError), -1],
  shape: [
    t("Shape"),
    (x) => x.shape?.reduce((a, b) => a * b, 1) ?? null,
    (x) => [shapeLabel(x.shape), h("small", x.actual?.join(" "))],
    -1,
  ],
  reason: [t("Reason"), (x) => said(x.reason) || null, (x) => said(x.reason), 1],
});

const searchWords = () => listing.search.toLowerCase().split(/\s+/).filter(Boolean);

/** Nodes that the search would find, had the compiler kept them. */
function removedHits() {
  const words = searchWords().map(spelled);
  const holdsAll = (name) => words.every((word) => spelled(name).toLowerCase().includes(word));
  const found = words.length ? data.removed.filter(holdsAll) : [];
  const names = [...found.slice(0, REMOVED_NAMED), ...(found.length > REMOVED_NAMED ? ["…"] : [])];
  return found.length > 0 && removedNotice(names.join(t(", ")));
}

/** The tensors that the search and the box for constants leave, whatever their status. */
function searched() {
  const [words, rulings] = [searchWords(), checks()];
  const holdsAll = (x) => {
    const parts = [x.name, x.op.type, x.op.originals, x.op.outputNames, x.op.source, x.referenceName, x.actual, said(x.reason)];
    const text = [...parts, rulings[x.op.check]].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  };
  return inExecutionOrder.filter(
    (x) => (listing.constants || x.skip !== "constant") && (!words.length || holdsAll(x)),
  );
}

/** Rows without a value come last, in either direction. */
function sortedBy(rows, key, sign) {
  const compare = ([a], [b]) => (a === null) - (b === null) || sign * ((a > b) - (a < b));
  return rows
    .map((row) => [key(row), row])
    .sort(compare)
    .map(([, row]) => row);
}

function tableView() {
  const columns = Object.entries(tableColumns());
  const [filters, head, body, pager] = [h("div"), h("tr"), h("tbody"), h("div.pager")];
  const notice = h("p.notice", { role: "status" });
  let rows = [];

  function change(changes) {
    Object.assign(listing, { page: 0 }, changes);
    list();
    drawPage();
  }

  function list() {
    const found = searched();
    fill(notice, removedHits());
    const having = (status) => found.filter((x) => status === "all" || x.status === status);
    rows = sortedBy(having(listing.status), tableColumns()[listing.sort][1], listing.sign);
    for (const button of filters.querySelectorAll("button")) {
      fill(button.lastChild, count(having(button.value).length));
    }
    const direction = listing.sign > 0 ? "ascending" : "descending";
    columns.forEach(([key], i) =>
      head.children[i].setAttribute("aria-sort", key === listing.sort ? direction : "none"),
    );
  }

  function drawPage() {
    const first = listing.page * PAGE_ROWS;
    const shown = rows.slice(first, first + PAGE_ROWS);
    const row = (tensor) =>
      h(
        "tr",
        { "aria-current": tensor.op === selected(), onclick: () => reveal(tensor.op) },
        columns.map(([key, [, , cell]]) => h(`td.${key}`, cell(tensor))),
      );
    const nothing = h("tr", h("td.empty", { colspan: columns.length }, t("No tensor matches.")));
    fill(body, shown.length ? shown.map(row) : nothing);
    const range = {
      first: count(first + 1),
      last: count(first + shown.length),
      all: count(rows.length),
    };
    fill(place, shown.length > 0 && t("{first}–{last} of {all}", range));
    for (const [button, to] of turns) button.disabled = pageAt(to()) === listing.page;
  }

  const pageAt = (page) => clamp(page, 0, Math.max(Math.ceil(rows.length / PAGE_ROWS) - 1, 0));
  const place = h("span");
  const turns = [
    ["«", t("First page"), () => 0],
    ["‹", t("Previous page"), () => listing.page - 1],
    ["›", t("Next page"), () => listing.page + 1],
    ["»", t("Last page"), () => Infinity],
  ].map(([mark, title, to]) => {
    const onclick = () => {
      listing.page = pageAt(to());
      drawPage();
    };
    return [h("button", { title, "aria-label": title, onclick }, mark), to];
  });
  fill(
    pager,
    place,
    h(
      "div.switch",
      turns.map(([button]) => button),
    ),
  );

  const heading = ([sort, [title, , , sign]]) => {
    const onclick = () => change({ sort, sign: sort === listing.sort ? -listing.sign : sign });
    return h(`th.${sort}`, h("button", { onclick }, title));
  };
  fill(head, columns.map(heading));

  const options = { all: t("All"), ...statuses() };
  for (const status in options) options[status] = [options[status], h("small")];
  fill(
    filters,
    choice("div.switch", options, listing.status, (status) => change({ status })),
  );
  const prompt = t("Search names, types and reasons");
  const search = h("input", {
    type: "search",
    placeholder: prompt,
    "aria-label": prompt,
    value: listing.search,
    oninput: ({ target }) => change({ search: target.value }),
  });
  const constants = h("input", {
    type: "checkbox",
    checked: listing.constants ? "" : null,
    onchange: ({ target }) => change({ constants: target.checked }),
  });
  const constantCount = data.coverage.skipped.constant;
  const controls = h(
    "div.controls",
    search,
    filters,
    constantCount > 0 && h("label", constants, t("Constants"), h("small", count(constantCount))),
  );
  const table = h("div.scroller", h("table.tensors", h("thead", head), body));
  list();
  return {
    element: section("tensors", t("Tensors"), "", controls, notice, table, pager),
    show(op) {
      const onPage = rows.slice(listing.page * PAGE_ROWS, (listing.page + 1) * PAGE_ROWS);
      const first = rows.findIndex((x) => x.op === op);
      if (first >= 0 && !onPage.some((x) => x.op === op))
        listing.page = Math.floor(first / PAGE_ROWS);
      drawPage();
    },
  };
}
