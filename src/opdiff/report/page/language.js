// English and Chinese. zh.json holds the page's own labels. A result's messages come in both.

const chineseLabels = embedded("chinese");
let language = "en";

/** A label of the page. */
function t(label, values = {}) {
  const text = language === "zh" ? (chineseLabels[label] ?? label) : label;
  return text.replace(/\{(\w+)\}/g, (_, name) => values[name]);
}

/** Text of the result: `{en, zh}`, or a string where a stored report has only its English. */
const said = (text) => text?.[language] ?? text;
