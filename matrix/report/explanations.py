"""A stored answer of `matrix explain` in words and as paired bars, for terminals and reports."""

from dataclasses import dataclass

from matrix.db.read import Row
from matrix.formatting import clip, count, printable

BAR_WIDTH, NAME_WIDTH = 30, 48
MOST_NODES, MOST_KERNELS = 5, 12
REST = "all others"


@dataclass(frozen=True)
class BarPair:
    """One operator, function or node, with its two figures."""

    name: str
    figures: tuple[str, str]
    lengths: tuple[float, float]
    """As parts of the chart's longest bar."""
    share: str


@dataclass(frozen=True)
class BarChart:
    """An explanation as pairs of bars."""

    title: str
    legend: tuple[str, str]
    pairs: list[BarPair]


def chart_of(explanation: Row) -> BarChart | None:
    """None for an answer that has no figures."""
    unit, rows = explanation["unit"], [*explanation["suspects"], *explanation["offsets"]]
    if not unit:
        return None
    kind, (earlier, later) = rows[0]["kind"], explanation["sides"]
    if kind == "node":
        title, legend = f"Relative error of {later} against {earlier}", ("inputs", "outputs")
    else:
        what = "Memory" if unit == "MB" else "Time for one run" if unit == "ms" else "Time"
        title = f"{what} by {kind}, medians of {count(explanation['rounds'], 'round')}"
        legend = (earlier, later)
        rest = {
            s: explanation["total"][s] - sum(row[s] for row in rows) for s in ("before", "after")
        }
        # A caller's figures hold those of its helpers, which may have a row of their own.
        if min(rest.values()) >= 0 and not any(row.get("through") for row in rows):
            rows.append({"name": REST, "share": None, **rest})
    longest = max(abs(row[side]) for row in rows for side in ("before", "after")) or 1
    pairs = [
        BarPair(
            _titled(row),
            (_figure(row["before"], unit), _figure(row["after"], unit)),
            (max(0, row["before"]) / longest, max(0, row["after"]) / longest),
            "" if row["share"] is None or kind == "node" else f"{row['share']:.0%}",
        )
        for row in rows
    ]
    return BarChart(title, legend, pairs)


def suspect_text(suspect: Row, unit: str | None) -> str:
    """A suspect and its evidence, on one line."""
    name, nodes = _titled(suspect), suspect["nodes"]
    if not unit:
        return printable(f"{suspect['kind']} {name}, which the error names")
    change = f"from {_figure(suspect['before'], unit)} to {_figure(suspect['after'], unit)}"
    if suspect["kind"] == "node":
        size = suspect["problem"] or f"off by up to {suspect['max_error']:.3g}"
        parts = [f"node {name}: the relative error goes {change}", size]
        parts += [f"only if optimised together with {', '.join(nodes[:-1])}"] * (len(nodes) > 1)
        if suspect["on_equal_inputs"] is False:
            parts.append("on equal inputs it agrees, so it only enlarges a difference")
    else:
        parts = [
            f"{suspect['kind']} {name} goes {change}, {suspect['share']:.0%} of the difference"
        ]
        more = f" and {len(nodes) - MOST_NODES} more" * (len(nodes) > MOST_NODES)
        parts += [f"in {', '.join(nodes[:MOST_NODES])}{more}"] * bool(nodes)
        parts += [
            f"by calling {', '.join(through)}" for through in [suspect.get("through")] if through
        ]
    return printable("; ".join(parts))


def kernels_text(explanation: Row) -> str:
    """What was fused or placed differently. Empty if nothing was."""
    changes = explanation["kernels"]
    has_places = len({change["provider"] for change in changes}) > 1
    parts = [
        change["operator"]
        + f" on {change['provider']}".removesuffix("ExecutionProvider") * has_places
        + f" {change['before']} -> {change['after']}"
        for change in changes[:MOST_KERNELS]
    ]
    parts += [f"and {len(changes) - MOST_KERNELS} more"] * (len(changes) > MOST_KERNELS)
    return printable(f"Fused or placed differently, in kernels: {', '.join(parts)}.") * bool(parts)


def explanation_lines(explanation: Row) -> list[str]:
    """The suspects under their numbers, the bars, and the notes."""
    suspects, unit = explanation["suspects"], explanation["unit"]
    lines = [f"{n}. {suspect_text(suspect, unit)}" for n, suspect in enumerate(suspects, 1)]
    if chart := chart_of(explanation):
        lines += ["", *_bar_lines(chart), ""]
    remarks = filter(None, [kernels_text(explanation), *explanation["notes"]])
    return list(map(printable, [*lines, *remarks]))


def where_lines(finding: Row) -> list[str]:
    """A finding's likeliest suspect; or else, for a metric or other outputs, how to find one."""
    command, explanation = f"matrix explain {finding['id']}", finding.get("explanation")
    if explanation and explanation["suspects"]:
        return [f"where: {suspect_text(explanation['suspects'][0], explanation['unit'])}"]
    if explanation:
        return [f"where: nothing stands out; {command} says what was tried"]
    return [f"find where: {command}"] * is_explicable(finding)


def is_explicable(finding: Row) -> bool:
    """Whether `matrix explain` is likely to tell more than the finding does."""
    if finding["metric"]:
        return not finding["metric"]["name"].endswith(".size_bytes")
    is_check = (finding["signature"] or "").startswith(("mismatch", "AssertionError"))
    return is_check and bool(finding.get("has_switches"))


def differs(comparison: Row) -> bool:
    """Whether a cell of `matrix compare` has other outputs than its baseline, or another metric."""
    verdict = comparison["metrics"].get(comparison["metric"], {}).get("verdict")
    verdicts = {verdict, *(output["verdict"] for output in comparison["outputs"])}
    return not verdicts.isdisjoint(("lower", "higher", "different"))


def _bar_lines(chart: BarChart) -> list[str]:
    names = [clip(pair.name, NAME_WIDTH) for pair in chart.pairs]
    width = max(map(len, names))
    lines = [f"{chart.title}:  ░ {chart.legend[0]}  █ {chart.legend[1]}"]
    for name, pair in zip(names, chart.pairs, strict=True):
        for label, mark, length, figure in zip(
            (name, ""), "░█", pair.lengths, pair.figures, strict=True
        ):
            lines.append(f"  {label:<{width}}  {mark * round(length * BAR_WIDTH) or '|'} {figure}")
    return lines


def _titled(row: Row) -> str:
    is_plain = (row.get("operator") or "").lower() in row["name"].lower()
    return str(row["name"]) if is_plain else f"{row['name']} ({row['operator']})"


def _figure(number: float, unit: str) -> str:
    digits = f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.3g}"
    return digits if unit == "relative error" else f"{digits} {unit}"
