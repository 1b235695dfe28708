// Any two axes against each other. A square holds every cell that the other axes put there.

const ROOMY_COLUMNS = 14;
const MOST_SQUARES = 40000;
const MOST_IN_LEGEND = 30;
const MOST_IN_SQUARE = 3;

class HeatMap {
  constructor(section) {
    this.section = section;
    this.targets = distinct(data.cells.filter((c) => c.origin === "sweep").map((c) => c.target));
    this.searched = false;
    const preferred = data.findings.map((finding) => finding.target);
    section.hidden = !this.targets.length;
    this.start(preferred.find((target) => this.targets.includes(target)) ?? this.targets[0]);
  }

  get cells() {
    const origins = this.searched ? ["sweep", "search"] : ["sweep"];
    return data.cells.filter((c) => c.target === this.target && origins.includes(c.origin));
  }

  start(target) {
    this.target = target;
    this.held = new Map();
    [this.across, this.down] = variedAxes(this.cells);
    this.draw();
  }

  /** Choosing the axis that the other direction has swaps the two. */
  turn(direction, other, axis) {
    if (axis && this[other] === axis) this[other] = this[direction];
    this[direction] = axis;
    this.held.delete(axis);
    this.draw();
  }

  draw() {
    const all = this.cells;
    const held = [...this.held].filter(([axis, value]) => valuesOf(all, axis).includes(value));
    this.held = new Map(held);
    const cells = all.filter((cell) => held.every(([axis, v]) => cell.axes.get(axis) === v));
    setControls(this.section, this.controls(all));
    this.section.querySelector(".scroll").replaceChildren(this.table(cells));
    this.section.querySelector(".legend").replaceChildren(...legend(cells));
  }

  controls(cells) {
    const varied = variedAxes(cells);
    const hold = (axis) => (value) => {
      this.held.set(axis, value);
      this.draw();
    };
    const turn = (direction, other) => (axis) => this.turn(direction, other, axis);
    return [
      this.targets.length > 1 && menu("Target", this.targets, this.target, (t) => this.start(t)),
      varied.length > 0 && menu("Columns", varied, this.across, turn("across", "down"), "none"),
      varied.length > 0 && menu("Rows", varied, this.down, turn("down", "across"), "none"),
      ...varied
        .filter((axis) => axis !== this.across && axis !== this.down)
        .map((axis) => menu(axis, valuesOf(cells, axis), this.held.get(axis), hold(axis), "all")),
      data.cells.some((cell) => cell.origin === "search") && this.searchedBox(),
    ];
  }

  searchedBox() {
    const box = html("input", { type: "checkbox", checked: this.searched ? "" : undefined });
    box.addEventListener("change", () => {
      this.searched = box.checked;
      // A search outwards from one cell has nothing to lay out until its own cells are shown.
      if (!this.across && !this.down) [this.across, this.down] = variedAxes(this.cells);
      this.draw();
    });
    return html("label", { class: "box" }, box, "with the cells of searches");
  }

  table(cells) {
    const [columns, rows] = [this.across, this.down].map((a) => (a ? valuesOf(cells, a) : [a]));
    if (columns.length * rows.length > MOST_SQUARES) {
      return html("p", { class: "quiet" }, "That is too many squares. Hold an axis at one value.");
    }
    const roomy = columns.length <= ROOMY_COLUMNS;
    const byRow = groupBy(cells, (cell) => cell.axes.get(this.down));
    const title = (scope, value) => html("th", { scope }, html("span", {}, short(value ?? "")));
    const row = (value) => {
      const squares = groupBy(byRow.get(value) ?? [], (cell) => cell.axes.get(this.across));
      const shown = columns.map((column) => square(squares.get(column), roomy));
      return html("tr", {}, title("row", value), shown);
    };
    const axis = (name, colspan) => html("th", { class: "axis", colspan }, name);
    const head = [
      html("tr", {}, html("td", {}), axis(this.across, columns.length)),
      html("tr", {}, axis(this.down), columns.map((value) => title("col", value))),
    ];
    return html(
      "table",
      { class: `heat ${roomy ? "roomy" : "dense"}` },
      html("thead", {}, head),
      html("tbody", {}, rows.map(row)),
    );
  }
}

/** The cells that ended alike: failures first, then the most common. */
function outcomes(cells) {
  const rank = ([cell]) => (cell.tone === "pass" ? 2 : cell.tone === "untested" ? 1 : 0);
  const groups = [...groupBy(cells, (cell) => `${cell.status} ${cell.mark}`).values()];
  return groups.sort((a, b) => rank(a) - rank(b) || b.length - a.length);
}

function square(cells, roomy) {
  if (!cells) return html("td", {});
  const groups = outcomes(cells);
  const title = groups.map((group) => `${group.length} ${group[0].status}`).join(", ");
  const parts = roomy ? groups.slice(0, MOST_IN_SQUARE).map((g) => part(g, cells)) : [];
  const [worst] = groups[0];
  const button = roomy
    ? html("button", { title }, parts, groups.length > MOST_IN_SQUARE && html("span", {}, "…"))
    : html("button", { title, class: worst.tone }, worst.mark ?? data.glyphs[worst.status]);
  button.addEventListener("click", () => showCells(cells));
  return html("td", {}, button);
}

function part(group, cells) {
  const [cell] = group;
  const word = cells.length > 1 ? `${group.length} ${cell.status}` : cell.status;
  const expected = group.every((c) => c.expected && c.mark) && html("small", {}, "expected");
  return html("span", { class: cell.tone }, verdict(cell, word), expected);
}

function legend(cells) {
  const groups = [...groupBy(cells.filter((cell) => cell.mark), (cell) => cell.mark)];
  const entry = ([number, group]) => {
    const { stage, error } = data.marks[number - 1];
    const badge = html("button", { class: `badge ${group[0].tone}` }, verdict(group[0]));
    badge.addEventListener("click", () => showCells(group));
    const where = html("span", { class: "quiet" }, `${count(group.length, "cell")} at ${stage}`);
    return html("li", {}, badge, html("span", {}, html("samp", {}, error), " ", where));
  };
  const more = groups.length - MOST_IN_LEGEND;
  return [
    ...groups.sort(([a], [b]) => a - b).slice(0, MOST_IN_LEGEND).map(entry),
    ...(more > 0 ? [html("li", { class: "quiet" }, `And ${count(more, "more signature")}.`)] : []),
  ];
}
