// What `opdiff run` and `opdiff fix` did on the device.

const purposes = () => ({
  unchanged: t("The model, unchanged"),
  watched: t("Every tensor watched"),
  probed: t("A few tensors exposed"),
  cuts: t("Pieces of the model, side by side"),
  smallest: t("One piece alone"),
});

function outcomeBadge(outcome) {
  const look = { right: "agrees", wrong: "culprit", failed: "inconclusive" }[outcome];
  return badge(look, { right: t("Within tolerance"), wrong: t("Wrong"), failed: t("Failed") }[outcome]);
}

const milliseconds = (seconds) => `${number(seconds * 1000)} ms`;

/** As a POSIX shell reads it back. */
const shellLine = (words) =>
  words.map((x) => (/^[\w@%+=:,./-]+$/.test(x) ? x : `'${x.replaceAll("'", `'"'"'`)}'`)).join(" ");

const commandView = (words, where) =>
  words.length > 0 &&
  h("div.snippet", h("span", where), h("pre", shellLine(words)), copyButton(shellLine(words)));

/** Each of `rows` is what was built, its outcome, why it failed, and then its figures. */
function buildsTable(heads, rows) {
  const row = ([what, outcome, failure, ...figures], i) =>
    h(
      "tr",
      h("td.number", i + 1),
      h("td", what, failure && h("pre", said(failure))),
      h("td", outcomeBadge(outcome)),
      figures.map((x) => h("td.number", x)),
    );
  const figures = heads.map((title) => h("th.number", title));
  const head = h("tr", h("th"), h("th", t("What was built")), h("th", t("Its outputs")), figures);
  return h("div.scroller", h("table.builds", h("thead", head), h("tbody", rows.map(row))));
}

function deviceSection() {
  const { device: ran } = data;
  if (!ran) return null;
  const row = (x) => [purposes()[x.purpose], x.outcome, x.error, count(x.nodes), count(x.exposed)];
  return section(
    "device",
    t("On the device"),
    t("To watch a tensor can hide a fault, so the model ran unchanged first."),
    facts("dl.story", [
      [t("Device"), `${ran.device} · ${ran.precision}`],
      [t("Builds"), count(ran.builds)],
      [t("Runs"), count(ran.runs)],
      [t("Time for one run"), milliseconds(ran.seconds)],
      [t("Worst sample"), ran.samples > 1 && h("code", ran.worst_sample)],
      [t("Build command"), commandView(ran.build_command, t("in {folder}", { folder: "device_run/build" }))],
      [t("Smallest failing model"), ran.smallest && [h("code", ran.smallest.path), chips(ran.smallest.nodes)]],
    ]),
    buildsTable([t("Nodes"), t("Tensors exposed")], ran.attempts.map(row)),
  );
}

/** It stands above the diagnosis, which is about the model as it was. */
function fixSections() {
  const { fix } = data;
  if (!fix) return [];
  const isMended = fix.is_confirmed && fix.mends.length > 0;
  const word = isMended ? t("Fixed") : fix.is_confirmed ? t("Agrees") : t("Not fixed");
  const change = (show, before, after) => (after === null || !fix.mends.length ? show(before) : `${show(before)} → ${show(after)}`);
  const row = (x) => [said(x.mend), x.outcome, x.failure, percent(x.error, 2)];
  const files = Object.keys(fix.files);
  return [
    h(
      `section.banner.mended.${fix.is_confirmed ? "agree" : "diverge"}`,
      h("div.summary", verdictLine(fix.is_confirmed ? "agree" : "diverge", word), h("h1", said(fix.summary))),
      h(
        "div.figures",
        facts("dl.change", [
          [t("Error of the worst output"), change((x) => percent(x, 2), fix.error_before, fix.error_after)],
          [t("Time for one run, measured once"), change(milliseconds, fix.seconds_before, fix.seconds_after)],
          [t("Builds"), count(fix.builds)],
        ]),
      ),
      notesList(fix.notes),
    ),
    fix.tried.length > 1 &&
      section(
        "fix",
        isMended ? t("The mends") : t("What was tried"),
        "",
        facts("dl.story", [
          [t("Changes"), fix.mends.length > 0 && h("ol", fix.mends.map((x) => h("li", said(x))))],
          [t("Files in the output folder"), files.length > 0 && chips(files)],
          [t("Build command"), commandView(fix.command, t("in the output folder"))],
        ]),
        buildsTable([t("Error of the worst output")], fix.tried.map(row)),
      ),
    fix.mends.length > 0 && h("h2.before", t("The rest of this page is about the model before the mends.")),
  ];
}
