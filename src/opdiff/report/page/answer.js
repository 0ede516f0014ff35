// The top of the page: the verdict, and each finding with its evidence and remedy.

const FINDINGS_OPEN = 3;
const FINDINGS_MOST = 100;

const verdicts = () => ({
  agree: t("Agrees"),
  diverge: t("Diverges"),
  inconclusive: t("Inconclusive"),
});

const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const chips = (names) =>
  h(
    "span.chips",
    names.map((name) => h("code", breakable(name))),
  );

/** The clipboard API is closed to pages in a notebook's frame; this way is not. */
function copyText(text) {
  const area = h("textarea.offscreen", text);
  document.body.append(area);
  area.select();
  const copied = document.execCommand("copy");
  area.remove();
  return copied;
}

function copyButton(text, label = t("Copy")) {
  const button = h("button.copy", label);
  button.addEventListener("click", () => {
    if (copyText(text)) fill(button, t("Copied"));
    button.focus();
    setTimeout(() => fill(button, label), 1500);
  });
  return button;
}

function summaryText() {
  const name = data.culprits[0]?.op;
  return name ? said(data.summary).split(name).join(shortName(name)) : said(data.summary);
}

/** It makes the page of a series show the steps around `step`. */
const seriesFragment = (graph, step) => `#${new URLSearchParams({ lang: language, graph, step })}`;

/** Which pair of a series this is. A page that was sent on alone has nothing to lead back to. */
function momentView(moment) {
  const isInPlace = /\/steps\/[^/]+\/step\d+\/rank\d+\/[^/]+$/.test(location.pathname);
  const href = `../../../../report.html${seriesFragment(moment.graph, fragment("around") ?? moment.step)}`;
  return h(
    "p.moment",
    isInPlace && h("a.link", { href }, "← ", t("All steps and ranks")),
    h("b", placeLabel(moment)),
    moment.graph && h("code", moment.graph),
  );
}

function verdictLine(verdict, word = verdicts()[verdict]) {
  const mark = { agree: "M4 10.5l4 4 8-9", diverge: "M5 5l10 10M15 5L5 15" }[verdict];
  const icon = svg("svg", { viewBox: "0 0 20 20" }, svg("path", { d: mark ?? "M10 4v7M10 15v.5" }));
  return h("p.verdict", icon, word);
}

const notesList = (notes) => notes.length > 0 && h("ul.notes", notes.map((note) => h("li", said(note))));

/** `figures` stand beside the summary. */
function verdictBanner(figures) {
  const [, headline, rest] = summaryText().match(/^(.*?(?:[^.]\.(?= )|。|$)) *(.*)$/s);
  const sources = [
    [t("Actual"), data.actual],
    [t("Reference"), data.reference],
    [t("Graph"), data.graph],
  ];
  return h(
    `section.banner.${data.verdict}`,
    h(
      "div.summary",
      data.moment && momentView(data.moment),
      verdictLine(data.verdict),
      h("h1", breakable(headline)),
      rest && h("p.rest", rest),
      facts("dl.sources", sources),
    ),
    h("div.figures", figures),
    notesList(data.notes),
  );
}

/** A bar divided among `[look, label, count]` entries, over their legend. */
function tally(entries) {
  const present = entries.filter(([, , n]) => n);
  return [
    h(
      "div.tally",
      present.map(([look, , n]) => h(`i.${look}`, { style: `flex-grow:${n}` })),
    ),
    legend(present.map(([look, label, n]) => [look, [label, h("b", count(n))]])),
  ];
}

function findingText({ op, op_type, originals, title, evidence, remedy }) {
  const lines = [
    [op_type ? `${op} (${op_type})` : op, said(title)],
    [t("Original nodes"), originals.join(", ")],
    [t("Evidence"), said(evidence)],
    [t("Remedy"), said(remedy.advice)],
    [t("Add to atc"), remedy.flag],
    [remedy.file, remedy.content && `\n${remedy.content}`],
  ];
  return lines.flatMap(([term, value]) => (value ? `${term}: ${value}` : [])).join("\n");
}

/** In a series, it lies with the report of the pair that first differs. */
const remedyPath = (file) => (data.first?.folder ? `${data.first.folder}/${file}` : file);

function remedyView({ advice, flag, file, content }) {
  if (!advice && !flag && !file) return null;
  return [
    h(
      "p",
      said(advice)
        .split("`")
        .map((part, i) => (i % 2 ? h("code", part) : part)),
    ),
    flag && h("div.snippet", h("span", t("Add to atc")), h("code", flag), copyButton(flag)),
    file &&
      h(
        "details",
        h("summary", h("code", remedyPath(file)), " ", h("small", t("in the output folder"))),
        h("div.snippet", h("pre", content), copyButton(content)),
      ),
  ];
}

function addedLabel({ replayed, share }) {
  if (!replayed) return t("Added error");
  return (share ?? 1) < 1 ? t("Own error, in a sample") : t("Own error, replayed");
}

/** `link(finding, content)` makes the operator's name lead to it. */
function findingView(finding, rank, link) {
  const { op, op_type, originals, title, evidence, remedy, error, effect } = finding;
  const isFused = originals.some((name) => name !== op);
  return h(
    `article.finding.${rank ? "culprit" : "excused"}`,
    h(
      "header",
      h("span.rank", rank || "i"),
      h(
        "div",
        h("h3", capitalised(said(title))),
        h(
          "p.named",
          { title: op },
          link(finding, breakable(shortName(op))),
          op_type && h("span.type", op_type),
        ),
      ),
      facts("dl.sizes", [
        [addedLabel(finding), percent(error, 2)],
        [t("At the outputs"), percent(effect, 2)],
      ]),
      copyButton(findingText(finding), t("Copy finding")),
    ),
    facts("dl.story", [
      [t("Evidence"), said(evidence)],
      [t("Remedy"), remedyView(remedy)],
      [t("Original nodes"), isFused && chips(originals)],
    ]),
  );
}

function findingsSection(id, title, findings, link) {
  if (!findings.length) return null;
  const views = findings
    .slice(0, FINDINGS_MOST)
    .map((finding, i) => findingView(finding, id === "culprits" ? i + 1 : 0, link));
  const rest = views.splice(FINDINGS_OPEN);
  const more = t("The next {shown} of {all}", { shown: rest.length, all: count(findings.length) });
  return section(
    id,
    title,
    "",
    views,
    rest.length > 0 && h("details.more", h("summary", more), rest),
  );
}
