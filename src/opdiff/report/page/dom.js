// Elements, numbers and the page's data. html_file.py joins the scripts, so they share one scope.
"use strict";

const embedded = (id) => JSON.parse(document.getElementById(id).textContent);
const data = embedded("data");

/** One column of page_data.py, as an array. */
function column(packed) {
  if (Array.isArray(packed)) return packed;
  if (packed.codes) return packed.codes.map((code) => packed.values[code]);
  if (typeof packed === "object") return Array(packed.length).fill(packed.value);
  const text = atob(packed);
  const bytes = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i));
  return Array.from(new Float32Array(bytes.buffer), (x) => (Number.isNaN(x) ? null : x));
}

/** Columns by name, as one object per row. */
function records(columns) {
  const names = Object.keys(columns);
  const values = Object.values(columns).map(column);
  return values[0].map((_, index) => {
    const record = { index };
    names.forEach((name, i) => (record[name] = values[i][index]));
    return record;
  });
}

/** Children become text or stay elements. Nothing is ever parsed as HTML, so names stay text. */
function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

function build(element, classes, children) {
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null) element.setAttribute(name, value);
  }
  return fill(element, children);
}

/** `h("td.number", {title: "..."}, "text")`. The attributes may be left out. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes.filter(Boolean), children);
}

function svg(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, children);
}

const NOT_FINITE = "NaN / ∞";
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const count = (value) => value.toLocaleString("en");
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

function number(value, digits = 3) {
  if (value === null) return "";
  if (!Number.isFinite(value)) return "∞";
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  return size && (size < 1e-4 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

function percent(ratio, digits = 3) {
  if (ratio === null) return "";
  return Number.isFinite(ratio) ? `${number(100 * ratio, digits)}%` : NOT_FINITE;
}

/** A name that may wrap after its separators. */
const breakable = (name) => name.split(/(?<=.[/\\]|\D[._](?=\D))/).map((part) => [part, h("wbr")]);

const shortNames = new Map(data.labels);

/** A long fused name is shown as its first and last node. */
const shortName = (name) => shortNames.get(name) ?? name;

/** A list of terms, of which those without a value are left out. */
const facts = (selector, pairs) =>
  h(
    selector,
    pairs.map(([term, value]) => value && h("div", h("dt", term), h("dd", value))),
  );

const tooltip = h("div.tooltip", { role: "tooltip" });

function showTooltip(x, y, ...content) {
  fill(tooltip, content).classList.add("shown");
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const left = x + width + 24 > innerWidth ? x - width - 14 : x + 14;
  const top = y + height + 24 > innerHeight ? y - height - 14 : y + 14;
  tooltip.style.translate = `${Math.max(left, 4)}px ${Math.max(top, 4)}px`;
}

const hideTooltip = () => tooltip.classList.remove("shown");

/** A canvas with one pixel per cell, which CSS stretches. `paint` gives a cell's colour, if any. */
function cellCanvas(columns, rows, paint) {
  const canvas = h("canvas.cells", { width: columns, height: rows, onmouseleave: hideTooltip });
  const context = canvas.getContext("2d");
  for (let y = 0; y < rows; y++) {
    for (let x = 0; x < columns; x++) {
      context.fillStyle = paint(x, y) ?? "transparent";
      context.fillRect(x, y, 1, 1);
    }
  }
  return canvas;
}

/** The column and row of a `cellCanvas` that the pointer is over. */
function cellAt({ target, offsetX, offsetY }) {
  const along = (offset, size, cells) => clamp(Math.floor((offset / size) * cells), 0, cells - 1);
  return [
    along(offsetX, target.clientWidth, target.width),
    along(offsetY, target.clientHeight, target.height),
  ];
}
