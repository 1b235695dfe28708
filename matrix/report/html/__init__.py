"""A run as one self-contained HTML page: its template's values, and its scripts' data."""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import log
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from matrix import formatting
from matrix.db import figures, order, read
from matrix.db.read import Row
from matrix.failures.status import Status
from matrix.formatting import clip, error_of, printable
from matrix.report.baseline import LEGEND, BaselineTable
from matrix.report.blame import commit_text
from matrix.report.contents import ReportContents
from matrix.report.explanations import chart_of, is_explicable, kernels_text, suspect_text
from matrix.report.figures import median_interval
from matrix.report.finding import by_change, metric_text
from matrix.report.grid import Marks
from matrix.report.workarounds import evidence_text

HUES = 6
"""page.css has the classes `failure-0` and up."""
GLYPHS = {
    **{status: "✕" if status.is_failure else "○" for status in Status},
    Status.PASS: "✓",
    Status.MISMATCH: "≠",
    Status.FLAKY: "≈",
    Status.ERROR: "!",
}
ALL_LOGS = 8_000_000
"""The characters that the logs may take together: half for passes, and half for the rest."""
LEAST_LOG, MOST_LOG, MOST_MESSAGE = 400, 200_000, 2000
OF_THE_RUN = "cell_stages s JOIN cells c ON c.id = s.cell WHERE c.run = ?"
LOCK = "SELECT python, packages FROM locks WHERE digest = ?"
MOST_OUTCOMES = 20
REACH = 12
"""How many values are shown on each side of the boundary."""
BAR_WIDTH, LEAST_REACH, MOST_REACH = 220, 1.15, 100
"""The pixels of a ratio's scale, and the factors from 1 that its ends may stand for."""
FOLDER = Path(__file__).parent
SCRIPTS = ("common.js", "cell.js", "heatmap.js", "metrics.js", "main.js")


def page(contents: ReportContents) -> str:
    """Return a run as an HTML page."""
    script = "\n".join((FOLDER / name).read_text(encoding="utf-8") for name in SCRIPTS)
    data, texts = page_data(contents)
    template = _environment().get_template("page.html")
    return template.render(
        contents=contents,
        run=contents.run,
        shares=Counter((c["status"], colour_class(c, contents.marks)) for c in contents.swept),
        strips={finding["id"]: strip(contents, finding) for finding in contents.findings},
        history=history(contents),
        interval_bars=interval_bars,
        legend=LEGEND,
        colour_class=lambda cell: colour_class(cell, contents.marks),
        glyphs=GLYPHS,
        data=data,
        texts=texts,
        style=(FOLDER / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(FOLDER),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    helpers = (formatting.short, formatting.describe, formatting.clip, metric_text)
    environment.filters |= {helper.__name__: helper for helper in helpers}
    environment.filters |= {"counted": formatting.count, "by_change": partial(by_change, arrow="→")}
    environment.filters["commit_text"] = commit_text
    environment.filters["evidence_text"] = evidence_text
    explaining = (chart_of, is_explicable, kernels_text, suspect_text)
    environment.filters |= {helper.__name__: helper for helper in explaining}
    return environment


def _printable(value: object) -> object:
    """Markup is a subclass of str, and stays as it is."""
    return formatting.printable(value) if type(value) is str else value


def colour_class(cell: Row, marks: Marks) -> str:
    """Return a cell's CSS class, with a hue for each signature as far as they last.

    Colour only repeats what the glyph, the word and the number say.
    """
    status = Status(cell["status"])
    if not status.is_failure:
        return "pass" if status is Status.PASS else "untested"
    mark = marks.get((cell["stage"], cell["signature"]))
    return f"failure-{(mark[0] - 1) % HUES}" if mark else "failure-past"


class Numbering(dict[str, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: str) -> int:
        return self.setdefault(key, len(self))


def page_data(contents: ReportContents) -> tuple[Row, list[str]]:
    """The data, and the long texts that it names by number, which are parsed only on a click."""
    db, run, texts = contents.db, contents.run["id"], Numbering()
    attempts, locks = Numbering(), Numbering()
    stages: dict[int, list[object]] = {}
    query = f"SELECT s.cell, s.stage, s.lock, s.attempt FROM {OF_THE_RUN} ORDER BY 1, s.position"
    for cell, stage, lock, attempt in db.execute(query, [run]):
        stages.setdefault(cell, []).append([stage, locks[lock], attempt and attempts[attempt]])
    return {
        "run": run,
        "glyphs": GLYPHS,
        "axes": list(contents.axes.items()),
        "findings": [_focus(contents, finding) for finding in contents.findings],
        "marks": [
            {"stage": stage, "error": error_of(cell)}
            for (stage, _), (_, cell) in contents.marks.items()
        ],
        "cells": [_cell(contents, c, stages.get(c["cell"], []), texts) for c in contents.cells],
        "attempts": list(_attempts(contents, attempts, texts)),
        "locks": [next(read.rows(db, LOCK, [digest])) for digest in locks],
    }, list(texts)


def _focus(contents: ReportContents, finding: Row) -> Row:
    """What the heat map and the chart start with, so that they show the finding."""
    target = next(c["target"] for c in contents.cells if c["cell"] == finding["after_cell"])
    metric = finding["metric"] and finding["metric"]["name"]
    return {"target": target, "axes": [finding["axis"], *finding["requires"]], "metric": metric}


def _cell(contents: ReportContents, cell: Row, stages: list[object], texts: Numbering) -> Row:
    shown = {name: cell[name] for name in ("target", "origin", "status", "stage")}
    shown |= {name: cell[name] for name in ("rate", "expected") if cell[name]}
    if cell["signature"] is not None:
        shown["mark"] = contents.marks[cell["stage"], cell["signature"]][0]
        shown["message"] = texts[clip(printable(cell["message"] or ""), MOST_MESSAGE)]
    place = {"id": cell["cell"], "axes": list(cell["axes"].items())}
    return place | shown | {"tone": colour_class(cell, contents.marks), "stages": stages}


def _attempts(contents: ReportContents, uids: Numbering, texts: Numbering) -> Iterator[Row]:
    query = f"""
        SELECT uid, run, status, started_at, node, device, metrics FROM attempts
        WHERE uid IN (SELECT s.attempt FROM {OF_THE_RUN})
    """
    found = {row.pop("uid"): row for row in read.rows(contents.db, query, [contents.run["id"]])}
    passes = sum(row["status"] == "pass" for row in found.values())
    repeats = figures.repeats(contents.db, contents.run["id"])
    for uid in uids:
        row = found[uid]
        if every := repeats.get(uid):
            values = {name: [one[name] for one in every if name in one] for name in row["metrics"]}
            row["repeats"] = values
            row["intervals"] = {name: median_interval(values[name]) for name in values}
        share = ALL_LOGS // 2 // (passes if row["status"] == "pass" else len(found) - passes)
        text = read.attempt_log(contents.db, uid, min(max(share, LEAST_LOG), MOST_LOG))
        yield row | {"log": texts[printable(text).rstrip()]}


def interval_bars(table: BaselineTable) -> list[Row | None]:
    """For each row of the table, where its ratio and interval lie on one logarithmic scale."""
    found = [one["metrics"].get(table.metric) for one in table.comparisons]
    spans = [
        [one["ratio"], *(one["interval"] or ())] if one and one["ratio"] else [] for one in found
    ]
    reach = max([log(LEAST_REACH), *(abs(log(end)) for span in spans for end in span if end > 0)])
    reach = min(reach, log(MOST_REACH))

    def x(ratio: float) -> float:
        share = log(max(ratio, 1 / MOST_REACH)) / reach
        return round(BAR_WIDTH / 2 + min(share, 1) * (BAR_WIDTH / 2 - 6), 1)

    scale = {"width": BAR_WIDTH, "one": x(1), "same": [x(0.95), x(1.05)]}
    bars = [
        scale | {"ratio": x(span[0]), "interval": list(map(x, span[1:])), "verdict": one["verdict"]}
        if span
        else None
        for one, span in zip(found, spans, strict=True)
    ]
    return [scale | {"ratio": x(1), "interval": [], "verdict": "same"}, *bars]


@dataclass(frozen=True)
class OutcomeHistory:
    """How many swept cells had each outcome, in this run and in those before it."""

    runs: list[Row]
    outcomes: list[Row]
    """Each with `status`, `stage`, `signature`, `error` and `counts` by run. Passes come first."""
    left_out: int


def history(contents: ReportContents) -> OutcomeHistory | None:
    """Count the outcomes of each run; None if this run is the first."""
    if not contents.earlier:
        return None
    runs = [*contents.earlier, contents.run]
    query = """
        SELECT run, status, iif(signature IS NULL, NULL, stage) AS stage, signature, message,
               count(*) AS n
        FROM results WHERE origin = 'sweep' AND run IN (SELECT value FROM json_each(?))
        GROUP BY 1, 2, 3, 4 ORDER BY status != 'pass', run DESC, n DESC
    """
    outcomes: dict[object, Row] = {}
    for row in read.rows(contents.db, query, [json.dumps([run["id"] for run in runs])]):
        key = (row["status"], row["stage"], row["signature"])
        error = row["signature"] and error_of(row)
        outcome = outcomes.setdefault(key, row | {"counts": {}, "error": error})
        outcome["counts"][row["run"]] = row["n"]
    shown = list(outcomes.values())[:MOST_OUTCOMES]
    return OutcomeHistory(runs, shown, len(outcomes) - len(shown))


@dataclass(frozen=True, kw_only=True)
class SearchStrip:
    """The row of tiles that shows the cells along a finding's axis."""

    tiles: dict[str, Row]
    """The cell at each value."""
    turns: dict[int, int]
    """For each cell that the search added, its place in the order of probing."""
    held: dict[str, str] | None
    """The other axes. None where cells do not record this one, as with the dates of a nightly."""
    left_out: int
    is_ordered: bool
    """False where the axis's order is not stored, and the tiles are in the order of probing."""


def strip(contents: ReportContents, finding: Row) -> SearchStrip:
    """Choose and order the cells around a finding's boundary."""
    line, held = _line(contents, finding)
    if ordered := _in_order(contents, finding["axis"], list(line)):
        low, high = sorted(ordered.index(finding[side]) for side in ("before", "after"))
        values = ordered[max(low - REACH, 0) : high + REACH + 1]
    else:
        values = sorted(line, key=lambda value: line[value]["cell"])
    probed = sorted(cell["cell"] for cell in line.values() if cell["origin"] != "sweep")
    return SearchStrip(
        tiles={value: line[value] for value in values},
        turns={cell: turn for turn, cell in enumerate(probed, 1)},
        held=held,
        left_out=len(line) - len(values),
        is_ordered=bool(ordered),
    )


def _in_order(contents: ReportContents, axis: str, values: list[str]) -> list[str] | None:
    """The values of a line, whose first two are the finding's sides."""
    if len(values) == 2:
        return values
    is_parameter = axis in order.parameters(contents.db, [contents.run["id"]])
    if order.has_own_order(values, parameter=is_parameter):
        return sorted(values, key=order.version_key)
    swept = contents.run["axes"].get(axis, [])
    return sorted(values, key=swept.index) if set(values) <= set(swept) else None


def _line(contents: ReportContents, finding: Row) -> tuple[dict[str, Row], dict[str, str] | None]:
    """The cells that differ from the finding's sides in its axis alone, and what they share."""
    axis, by_id = finding["axis"], {cell["cell"]: cell for cell in contents.cells}
    line = {finding[side]: by_id[finding[f"{side}_cell"]] for side in ("before", "after")}
    # Between freeze files the whole line is probes, and its ends are the files themselves.
    has_probes = any(cell["origin"] == "probe" for cell in line.values())
    model = max(line.values(), key=lambda cell: axis in cell["axes"])
    held = {name: value for name, value in model["axes"].items() if name != axis}
    for cell in contents.cells:
        value = cell["axes"].get(axis)
        is_beside = cell["target"] == model["target"] and cell["axes"] == held | {axis: value}
        if is_beside and (has_probes or cell["origin"] != "probe"):
            line.setdefault(value, cell)
    return line, held if axis in model["axes"] else None
