// What surrounds the views: the bar at the top, the URL fragment, and drawing the page anew.

const fragment = (name) => new URLSearchParams(location.hash.slice(1)).get(name);

let ownUrl = location.href; // the last that this page set, as against one that a reader typed or followed

/** It adds no step to the history, so that Back leaves the page. */
function setFragment(name, value) {
  const entries = new URLSearchParams(location.hash.slice(1));
  if (value === null) entries.delete(name);
  else entries.set(name, value);
  ownUrl = `${location.href.split("#")[0]}#${entries}`;
  location.replace(ownUrl);
}

const wantedLanguage = () => (/^zh/i.test(fragment("lang") ?? navigator.language) ? "zh" : "en");

const section = (id, title, hint, ...content) =>
  h("section.card", { id }, h("header", h("h2", title), hint && h("p.hint", hint)), content);

const placeLabel = (place) => t("Step {step}, rank {rank}", place);

const scrollToSection = (id) => document.getElementById(id).scrollIntoView();

const legend = (entries) =>
  h(
    "ul.legend",
    entries.map(([look, text]) => h("li", h(`i.key.${look}`), text)),
  );

/** Buttons of which one is pressed. `options` maps each value to its label. */
function choice(selector, options, chosen, choose) {
  const press = (value) => (event) => {
    for (const button of group.children) {
      button.setAttribute("aria-pressed", button === event.currentTarget);
    }
    choose(value);
  };
  const button = ([value, label]) =>
    h("button", { value, "aria-pressed": value === chosen, onclick: press(value) }, label);
  const group = h(selector, { role: "group" }, Object.entries(options).map(button));
  return group;
}

function topBar(sections) {
  const link = ({ id, firstChild }) =>
    h("button", { onclick: () => scrollToSection(id) }, firstChild.firstChild.textContent);
  const languages = { en: "EN", zh: "中文" };
  return [
    h("span.brand", "op", h("b", "diff")),
    h("nav", sections.filter((each) => each.matches(".card")).map(link)),
    choice("div.switch.languages", languages, language, (to) => setFragment("lang", to)),
  ];
}

/**
 * `layOut()` gives the page's sections, and `update()` fills what needs their size or depends on
 * the fragment. Both run again when the language, the width or the colour scheme changes.
 */
function start(layOut, update = () => {}) {
  const bar = h("div");
  const main = h("main");
  document.body.append(h("header.top", bar), main, tooltip);
  let width;

  function draw() {
    width = main.clientWidth > 0 && innerWidth; // a notebook's frame may not be showing yet
    if (!width) return;
    const scrolled = scrollY;
    language = wantedLanguage();
    document.documentElement.lang = language === "zh" ? "zh-CN" : "en";
    document.title = ["opdiff", data.moment && placeLabel(data.moment), summaryText()]
      .filter(Boolean)
      .join(" · ");
    const sections = layOut().filter(Boolean);
    fill(bar, topBar(sections));
    fill(main, sections, h("footer", `opdiff ${data.version}`));
    update();
    scrollTo({ top: scrolled, behavior: "instant" });
  }

  addEventListener("hashchange", () => {
    const part = document.activeElement.closest("section, .top");
    if (wantedLanguage() === language) update();
    else draw();
    // The button that was pressed may have been drawn anew, and the keyboard must keep its place.
    if (document.activeElement !== document.body) return;
    const current =
      "button[aria-current=true], [aria-current=true] button, .tabs [aria-pressed=true]";
    part
      ?.querySelector(`${current}, .languages [aria-pressed=true]`)
      ?.focus({ preventScroll: true });
  });
  // A frame may get its first size with no resize event. Drawing must not resize within the watch.
  const refit = () => requestAnimationFrame(() => innerWidth !== width && draw());
  new ResizeObserver(refit).observe(document.documentElement);
  addEventListener("scroll", hideTooltip);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  draw();
}
