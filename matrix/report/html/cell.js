// The panel that a click opens: a cell's logs and locks, or a list of cells to choose from.

const MOST_LISTED = 200;
const panel = document.getElementById("panel");
const cellsById = new Map(data.cells.map((cell) => [cell.id, cell]));
let texts;
const text = (number) => (texts ??= embedded("texts"))[number];

function openPanel(title, ...body) {
  const close = html("button", { class: "close", "aria-label": "Close" }, "✕");
  close.addEventListener("click", () => panel.close());
  const heading = html("h2", { id: "panel-title" }, title);
  panel.replaceChildren(html("div", {}, close, heading, ...body));
  if (!panel.open) panel.showModal();
  panel.scrollTop = 0;
  for (const log of panel.querySelectorAll(".log")) log.scrollTop = log.scrollHeight;
}

function showCells(cells) {
  if (cells.length === 1) return showCell(cells[0]);
  const varied = variedAxes(cells);
  const shared = [...cells[0].axes].filter(([axis]) => !varied.includes(axis));
  const failuresFirst = [...cells].sort((a, b) => !a.mark - !b.mark);
  const row = (cell) => {
    const own = [...cell.axes].filter(([axis]) => varied.includes(axis));
    const badge = html("span", { class: `badge ${cell.tone}` }, verdict(cell));
    return html("li", {}, html("button", { "data-cell": cell.id }, badge, describe(own)));
  };
  const more = cells.length - MOST_LISTED;
  openPanel(
    count(cells.length, "cell"),
    html("p", { class: "quiet" }, describe(shared)),
    html("ul", { class: "choices" }, failuresFirst.slice(0, MOST_LISTED).map(row)),
    more > 0 && html("p", { class: "quiet" }, `And ${more} more. Hold an axis to narrow them.`),
  );
}

function showCell(cell) {
  const origins = { sweep: "swept", search: "added by a search", probe: "its lock overridden" };
  openPanel(
    [html("span", { class: `badge ${cell.tone}` }, verdict(cell)), ` at ${cell.stage}`],
    html("p", {}, [...cell.axes].map((pair) => html("code", {}, describe([pair])))),
    html("p", { class: "quiet" }, `Cell ${cell.id} of ${cell.target}, ${origins[cell.origin]}.`),
    cell.expected && html("p", {}, `Expected to fail: ${cell.expected}`),
    cell.mark && html("pre", { class: "message" }, text(cell.message)),
    cell.stages.map((stage) => stageDetails(cell, ...stage)),
    html("p", { class: "quiet" }, "More: ", html("code", {}, `matrix show --cell ${cell.id}`)),
  );
}

function stageDetails(cell, name, lock, number) {
  const attempt = data.attempts[number];
  const { python, packages } = data.locks[lock];
  const pins = Object.entries(packages).map(
    ([name, version]) => `${name}${version.includes(":") ? " @ " : "=="}${version}`,
  );
  return html(
    "details",
    { open: name === cell.stage ? "" : undefined },
    html("summary", {}, html("b", {}, name), ` ${attempt?.status ?? "not reached"}`),
    attempt && attemptDetails(attempt),
    html("h3", {}, "Lock ", html("small", {}, `Python ${python}, ${count(pins.length, "package")}`)),
    pins.length > 0 && html("pre", { class: "lock" }, pins.join("\n")),
  );
}

function attemptDetails(attempt) {
  const facts = [
    `Ran ${attempt.started_at.slice(0, 16).replace("T", " ")} UTC`,
    attempt.node && `on ${attempt.node}`,
    attempt.device && `(${attempt.device})`,
    attempt.run !== data.run && `in run ${attempt.run}, and was reused`,
  ];
  const metrics = Object.entries(attempt.metrics).map(([name, number]) =>
    html("li", {}, html("b", {}, rounded(number)), html("small", {}, name)),
  );
  return [
    html("p", { class: "quiet" }, `${facts.filter(Boolean).join(" ")}.`),
    html("ul", { class: "numbers" }, metrics),
    html("h3", {}, "Log"),
    html("pre", { class: "log", tabindex: 0 }, text(attempt.log) || "It printed nothing."),
  ];
}
