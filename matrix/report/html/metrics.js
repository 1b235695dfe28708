// A metric along an axis. A dot is one attempt, however many cells share it.
// Only medians that have an interval are joined: a line between single samples would be no trend.

const CHART = { width: 1040, height: 280, left: 64, right: 24, top: 14, bottom: 34 };
const USAGE = ["seconds", "cpu_seconds", "peak_mb"];
const MEASURED = ["pass", "mismatch"];
const DASHES = ["", "7 4", "2 4", "10 3 2 3", "14 5", "4 2"];
const JUDGE = /\.judge$/;
const JUDGED = ["max_error", "max_relative_error", "share", "cosine", "top1"];
const MOST_DOTS = 2000;
const MOST_LABELS = 12;
const LABEL_CHARACTERS = 130;

class MetricChart {
  constructor(section) {
    this.section = section;
    this.readings = groupBy(readings(), (reading) => reading.metric);
    for (const [metric, found] of this.readings) {
      if (!variedAxes(found.map(({ cell }) => cell)).length) this.readings.delete(metric);
    }
    section.hidden = !this.readings.size;
    if (this.readings.size) this.choose({ metric: firstMetric([...this.readings.keys()]) });
  }

  choose(choice) {
    Object.assign(this, choice);
    const found = this.readings.get(this.metric);
    const cells = found.map(({ cell }) => cell);
    const axes = variedAxes(cells);
    if (!axes.includes(this.along)) this.along = axes[0];
    const few = (axis) => axis !== this.along && valuesOf(cells, axis).length <= DASHES.length;
    const splits = axes.filter(few);
    if (!splits.includes(this.split)) this.split = undefined;
    setControls(this.section, [
      menu("Metric", [...this.readings.keys()], this.metric, (metric) => this.choose({ metric })),
      menu("Along", axes, this.along, (along) => this.choose({ along })),
      splits.length > 0 &&
        menu("A line for each", splits, this.split, (split) => this.choose({ split }), "none"),
    ]);
    this.draw(found.filter(({ cell }) => cell.axes.has(this.along)));
  }

  draw(found) {
    const cells = found.map(({ cell }) => cell);
    const values = valuesOf(cells, this.along);
    const names = this.split ? valuesOf(cells, this.split) : [undefined];
    const series = names.map((name) =>
      measurements(found.filter(({ cell }) => cell.axes.get(this.split) === name), this.along),
    );
    const dots = series.flat().flatMap((point) => point.numbers);
    const scale = scaleOf(values, dots);
    const lines = series.map((points, at) => line(points, at, scale, dots.length <= MOST_DOTS));
    const label = `${this.metric} along ${this.along}`;
    const box = { viewBox: `0 0 ${CHART.width} ${CHART.height}`, role: "img", "aria-label": label };
    const sizes = new Map(series.flat().map(({ attempt, numbers }) => [attempt, numbers.length]));
    const measured = count([...sizes.values()].reduce((a, b) => a + b, 0), "attempt");
    const meaning = series.flat().some((point) => point.interval)
      ? "A bar is the 95% interval of a cell's median, if the machine's speed did not change."
      : "No cell was measured often enough for an interval, so no line joins them.";
    this.section.querySelector("figure").replaceChildren(
      svg("svg", box, frame(scale), lines),
      html(
        "figcaption",
        {},
        this.split && names.map((name, at) => key(`${this.split}=${short(name)}`, at)),
        `${measured}. ${meaning} Times that were taken beside other attempts are noisy.`,
      ),
    );
  }
}

/** Each number that a stage gave a cell by running to its end: a failure's time is no speed. */
function readings() {
  const ofStage = (cell, [stage, , attempt]) => {
    const { status, metrics, repeats, intervals } = data.attempts[attempt] ?? {};
    return Object.entries(MEASURED.includes(status) ? metrics : {})
      .filter(([name]) => !(JUDGE.test(stage) && !JUDGED.includes(name)))
      .map(([name, number]) => ({
        metric: `${stage.replace(JUDGE, "")}.${name}`,
        cell,
        attempt,
        numbers: repeats?.[name] ?? [number],
        interval: intervals?.[name],
      }));
  };
  return data.cells
    .filter((cell) => cell.origin !== "probe")
    .flatMap((cell) => cell.stages.flatMap((stage) => ofStage(cell, stage)));
}

/** A finding's metric, or else a latency, or else the last that a stage reported by itself. */
function firstMetric(names) {
  const own = names.filter((name) => !USAGE.includes(name.split(".").pop()));
  const found = data.findings.map((finding) => finding.metric).filter((m) => names.includes(m));
  const time = names.findLast((name) => name.endsWith(".seconds"));
  const error = own.findLast((name) => name.endsWith(".max_error"));
  return found[0] ?? own.find((name) => name.includes("latency")) ?? error ?? own.at(-1) ?? time;
}

function measurements(found, axis) {
  const dots = found.map((reading) => ({ ...reading, value: reading.cell.axes.get(axis) }));
  return [...groupBy(dots, (dot) => `${dot.attempt} ${dot.value}`).values()].map(([dot]) => dot);
}

function median(numbers) {
  const sorted = [...numbers].sort((a, b) => a - b);
  return (sorted[sorted.length >> 1] + sorted[(sorted.length - 1) >> 1]) / 2;
}

/** It includes zero, so that noise does not look like a step. */
function scaleOf(values, numbers) {
  const [least, most] = [Math.min, Math.max].map((f) => numbers.reduce((a, b) => f(a, b), 0));
  const rough = (most - least || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.floor(least / step);
  const steps = Math.max(Math.ceil(most / step) - first, 1);
  const { width, height, left, right, top, bottom } = CHART;
  const places = new Map(values.map((value, at) => [value, (at + 0.5) / values.length]));
  return {
    values,
    ticks: Array.from({ length: steps + 1 }, (_, at) => (first + at) * step),
    x: (value) => left + places.get(value) * (width - left - right),
    y: (number) => height - bottom - ((number / step - first) / steps) * (height - top - bottom),
  };
}

function frame({ values, ticks, x, y }) {
  const every = Math.ceil(values.length / MOST_LABELS);
  const labelled = values.filter((_, at) => at % every === 0);
  const room = Math.floor(LABEL_CHARACTERS / labelled.length);
  const fitted = (value) => short(value).replace(new RegExp(`^.+(?=.{${room}}$)`, "s"), "…");
  const rule = (tick) => [
    svg("line", { x1: CHART.left, x2: CHART.width - CHART.right, y1: y(tick), y2: y(tick) }),
    svg("text", { x: CHART.left - 8, y: y(tick) + 4, "text-anchor": "end" }, rounded(tick)),
  ];
  const label = (value) =>
    svg("text", { x: x(value), y: CHART.height - 10, "text-anchor": "middle" }, fitted(value));
  return svg("g", { class: "frame" }, ticks.flatMap(rule), labelled.map(label));
}

function line(points, at, { values, x, y }, withDots) {
  const byValue = groupBy(points, (point) => point.value);
  const middles = values
    .filter((value) => byValue.has(value))
    .map((value) => {
      const own = byValue.get(value);
      // The numbers of several cells are no repeats of one measurement.
      const interval = own.length === 1 ? own[0].interval : undefined;
      return { value, interval, number: median(own.flatMap((point) => point.numbers)) };
    });
  const place = ({ value, number }) => `${x(value)},${y(number)}`;
  const join = (one, before = middles[middles.indexOf(one) - 1]) =>
    before?.interval &&
    svg("polyline", { points: `${place(before)} ${place(one)}`, "stroke-dasharray": DASHES[at] });
  const bar = ({ value, interval: [low, high] }) => {
    const cap = (end) => `M${x(value) - 9},${y(end)}h18`;
    const d = `${cap(low)}${cap(high)}M${x(value)},${y(low)}V${y(high)}`;
    return svg("path", { class: "interval", d }, svg("title", {}, `${rounded(low)} to ${rounded(high)}`));
  };
  const circle = (value, number, attributes, title) =>
    svg("circle", { cx: x(value), cy: y(number), ...attributes }, svg("title", {}, title));
  const middle = ({ value, number }) =>
    circle(value, number, { class: "median", r: 5 }, `median ${rounded(number)}`);
  const dots = ({ value, numbers, cell }) =>
    numbers.map((n) => circle(value, n, { class: "dot", r: 3.5, "data-cell": cell.id }, rounded(n)));
  const sure = middles.filter(({ interval }) => interval);
  return svg(
    "g",
    { class: `series-${at}` },
    sure.flatMap((one) => [join(one), bar(one)]),
    middles.map(middle),
    withDots && points.flatMap(dots),
  );
}

function key(label, at) {
  const sample = svg("polyline", { points: "0,5 30,5", "stroke-dasharray": DASHES[at] });
  const picture = svg("svg", { class: `series-${at}`, width: 30, height: 10 }, sample);
  return html("span", { class: "key" }, picture, label);
}
