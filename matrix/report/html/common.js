// The data, and the small parts that every view is made of. Text only ever becomes text nodes.

const embedded = (id) => JSON.parse(document.getElementById(id).textContent);
const data = embedded("data");
const axisValues = new Map(data.axes);
for (const cell of data.cells) cell.axes = new Map(cell.axes);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child || child === 0) node.append(child);
  return node;
}

const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);

const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const short = (value) => value.replace(/\b([0-9a-f]{10})[0-9a-f]{30}\b/g, "$1");
const describe = (axes) => [...axes].map(([name, value]) => `${name}=${short(value)}`).join(" ");
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const rounded = (number) => Number(number.toPrecision(4)).toString();
const distinct = (items) => [...new Set(items)];

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

/** The values of an axis that these cells have, in the axis's order. */
function valuesOf(cells, axis) {
  const present = new Set(cells.map((cell) => cell.axes.get(axis)));
  return (axisValues.get(axis) ?? []).filter((value) => present.has(value));
}

/** The axes along which these cells differ: those of findings first, then the longest. */
function variedAxes(cells) {
  const sizes = new Map([...axisValues.keys()].map((axis) => [axis, valuesOf(cells, axis).length]));
  const bySize = [...sizes.keys()].sort((a, b) => sizes.get(b) - sizes.get(a));
  const preferred = data.findings.flatMap((finding) => finding.axes);
  return distinct([...preferred, ...bySize]).filter((axis) => sizes.get(axis) > 1);
}

/** A status as a glyph, a word and the number of its signature. */
function verdict(cell, word = cell.status) {
  const rate = cell.rate && word === cell.status ? ` ${Math.round(cell.rate * 100)}%` : "";
  const mark = cell.mark && html("span", { class: "mark" }, cell.mark);
  return [`${data.glyphs[cell.status]} ${word}${rate}`, mark];
}

/** A labelled menu. The empty choice, if `blank` names it, comes first. */
function menu(label, choices, chosen, choose, blank) {
  const options = choices.map((choice) => new Option(short(choice), choice));
  const select = html("select", { "aria-label": label }, blank && new Option(blank, ""), options);
  select.value = chosen ?? "";
  select.addEventListener("change", () => choose(select.value || undefined));
  return html("label", {}, html("span", {}, label), select);
}

/** Replace a row of controls, and leave the keyboard where it was. */
function setControls(section, controls) {
  const row = section.querySelector(".controls");
  const fields = () => [...row.querySelectorAll("select, input")];
  const focused = fields().indexOf(document.activeElement);
  row.replaceChildren(...controls.filter(Boolean));
  fields()[focused]?.focus();
}
