"""A run, a finding or a cell, for the terminal. All of it is read back from the database."""

import sys
from collections.abc import Iterable, Iterator
from itertools import groupby
from textwrap import indent

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from matrix.db import answers, figures, read
from matrix.db.database import Database
from matrix.db.read import Row
from matrix.executor.task import judge_name
from matrix.formatting import cell_tally, describe, error_of, printable
from matrix.report.baseline import LEGEND, BaselineTable, baseline_tables
from matrix.report.blame import blame_listing
from matrix.report.explanations import differs, explanation_lines
from matrix.report.figures import CellFigures, tolerance_text
from matrix.report.finding import ReleaseNotes, differences, finding_text, is_cause
from matrix.report.grid import failure_key, grids, marks_of, newest_passing
from matrix.report.upgrade import answer_report
from matrix.report.workarounds import workarounds_listing

LOG_END = 20


def show(parts: Iterable[RenderableType]) -> None:
    """Print the parts of a report, with nothing in them taken for markup."""
    width = None if sys.stdout.isatty() else 160
    console = Console(width=width, markup=False, highlight=False, emoji=False)
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Text | str))


def run_report(db: Database, number: int) -> Iterator[RenderableType]:
    """Yield a run's grids, findings and notes."""
    run = read.run(db, number)
    every = read.of_runs(db, "results", [number])
    cells = [cell for cell in every if cell["origin"] == "sweep"]
    findings = answers.findings_of_run(db, number)
    answer = answers.of_run(db, number)
    if tables := baseline_tables(figures.comparisons(db, number)):
        for table in tables:
            yield from _comparisons(table)
        yield from failure_key(marks_of(cells, run["axes"]))
    elif not answer:
        yield from grids(cells, run["axes"], CellFigures.of(db, number, findings))
    for finding in findings:
        yield finding_text(finding)
        yield ""
    yield from answer_report(answer) if answer else ()
    # The grid has already said what each of these faults was.
    faults = {cell["message"] for cell in cells if cell["status"] == "error"}
    shown = faults & {error_of(cell) for cell in cells if cell["signature"]}
    for note in run["notes"]:
        said = next((message for message in shown if note.endswith(f": {message}")), None)
        yield printable(note.removesuffix(f": {said}") + "." if said else note)
    yield from map(printable, filter(None, [tolerance_text(cells)]))
    if run["verb"] == "run":
        for cell in newest_passing(db, run, every):
            yield f"Newest that passes {cell['target']}: {describe(cell['axes'])}"
    signatures = {cell["signature"] for cell in cells}
    if len(signatures) == 1 and None not in signatures and not shown:
        yield "Every cell has the same error. " * (len(cells) > 1) + "The end of the log:"
        yield _log_end(read.cell(db, cells[0]["cell"]))
    statuses = [cell["status"] for cell in cells]
    unfinished = "" if run["finished_at"] else ", unfinished"
    yield f"Run {number} of {run['job']}{unfinished}: {cell_tally(statuses)}."


def finding_report(
    db: Database, number: int, release_notes: ReleaseNotes
) -> Iterator[RenderableType]:
    """Yield what `matrix show ID` prints: the finding, its locks' differences and its logs."""
    finding = answers.with_answers(db, read.finding(db, number))
    sides = [read.cell(db, finding[f"{side}_cell"]) for side in ("before", "after")]
    yield finding_text(finding, more=False)
    yield ""
    yield from filter(None, (read.withdrawn(db, cell["cell"]) for cell in sides))
    for name, cell in zip(("before", "after"), sides, strict=True):
        values = f"cell {cell['cell']}, {cell['status']}, {describe(cell['axes'])}"
        yield printable(f"{name}: {values}{_measured(cell)}")
    for stage, changes in groupby(differences(*sides), lambda change: change.stage):
        yield Text(f"\nThe locks of {stage} differ in", "bold")
        for change in changes:
            old = release_notes.dated(change.package, change.before)
            new = release_notes.dated(change.package, change.after)
            mark = "   the cause" * is_cause(change, finding)
            yield printable(f"  {change.package} {old} -> {new}{mark}")
    yield from _explanation(finding["explanation"])
    if len(finding["workarounds"] or ()) > 1:
        yield Text("\nWorkarounds, the best first", "bold")
        yield from workarounds_listing(finding["workarounds"])
    if finding["blame"]:
        yield Text("\nCommits", "bold")
        yield from blame_listing(finding["blame"])
    for package, link in release_notes.notes.items():
        yield f"Release notes of {package}: {link}"
    for cell in sides:
        if cell["signature"] is not None:
            yield Text(f"\nThe end of the log of cell {cell['cell']}", "bold")
            yield _log_end(cell)
            yield Text(f"The whole log: matrix show --cell {cell['cell']}", "dim")
    others = [f"matrix show {number} --markdown", f"matrix shell {number}"]
    others += [f"matrix blame {number}"] * (not finding["blame"])
    has_model = any(name.endswith(".size_bytes") for cell in sides for name in cell["metrics"])
    if has_model and finding["kind"] in ("break", "fix"):
        others.append(f"matrix reduce {number}")
    yield Text(f"\nNext: {', '.join(others)}, matrix repro {number}", "dim")


def cell_report(db: Database, number: int) -> Iterator[RenderableType]:
    """Yield what `matrix show --cell ID` prints: each stage's status, lock and log."""
    cell = read.cell(db, number)
    yield Text(f"Cell {number} of run {cell['run']}: {cell['status']} at {cell['stage']}", "bold")
    yield printable(f"{describe(cell['axes'])} ({cell['origin']}){_measured(cell)}")
    yield from filter(None, [read.withdrawn(db, number)])
    if cell["message"]:
        yield printable(cell["message"])
    for table in baseline_tables(figures.comparisons(db, cell["run"])):
        for one, verdict in zip(table.comparisons, table.verdicts(), strict=True):
            if number in (one["cell"]["cell"], one["baseline"]["cell"]):
                yield printable(verdict)
    for name, value in cell["metrics"].items():
        yield printable(f"{name} = {value:.6g}")
    stored = answers.latest(db, answers.subject_of_cell(db, number))
    yield from _explanation(stored["explanation"])
    if found := stored["workarounds"]:
        yield Text("\nWorkarounds, the best first", "bold")
        yield from workarounds_listing(found)
    for stage in cell["stages"]:
        yield Text(f"\n{stage['stage']}: {stage['status'] or 'not reached'}", "bold")
        pins = (f"{name}=={version}" for name, version in stage["packages"].items())
        yield f"Python {stage['python']}: {' '.join(pins)}"
        yield printable(stage["log"] or "").rstrip()


def log_end(log: str) -> str:
    """Return the last lines of a log, safe to print."""
    return "\n".join(line[:500] for line in printable(log).rstrip().splitlines()[-LOG_END:])


def _comparisons(compared: BaselineTable) -> Iterator[RenderableType]:
    table = Table(box=None, padding=(0, 0, 0, 2))
    for title in compared.header:
        table.add_column(Text(printable(title)), overflow="fold")
    for row in compared.rows:
        table.add_row(*(Text(printable(text)) for text in row))
    yield from (Text(printable(compared.title), "bold"), table)
    yield from [Text(f"  {LEGEND}", "dim")] * bool(compared.metric)
    yield from ("", *map(printable, compared.verdicts()))
    for comparison in filter(differs, compared.comparisons):
        cell = comparison["cell"]
        command = f"matrix explain --cell {cell['cell']}"
        yield Text(printable(f"To find why {describe(cell['axes'])} differs: {command}"), "dim")
    yield ""


def _explanation(explanation: Row | None) -> Iterator[RenderableType]:
    if explanation and explanation["suspects"]:
        yield Text("\nWhere the two sides differ", "bold")
        yield from explanation_lines(explanation)


def _log_end(cell: Row) -> str:
    logs = {stage["stage"]: stage["log"] for stage in cell["stages"]}
    log = logs.get(judge_name(cell["stage"])) or logs.get(cell["stage"])
    return indent(log_end(log or cell["message"]), "  ")


def _measured(cell: Row) -> str:
    if not cell["measured_at"]:
        return ""
    device = f" ({cell['device']})" if cell["device"] else ""
    return f"; ran {cell['measured_at'][:10]} on {cell['node']}{device}"
