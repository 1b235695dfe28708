"""A run, a finding or a cell, for the terminal. All of it is read back from the database."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, RenderableType
from rich.text import Text
from sqlite_utils import Database

from matrix.db import read
from matrix.db.read import Row
from matrix.report.finding import finding_text
from matrix.report.grid import grids, newest_passing
from matrix.report.words import count, describe, printable, short

LOG_END = 20


def show(parts: Iterable[RenderableType]) -> None:
    console = Console(
        width=None if sys.stdout.isatty() else 160, markup=False, highlight=False, emoji=False
    )
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Text | str))


def run_report(db: Database, number: int) -> Iterator[RenderableType]:
    run = read.run(db, number)
    cells = [cell for cell in read.of_runs(db, "results", [number]) if cell["origin"] == "sweep"]
    yield from grids(cells, run["axes"])
    for finding in read.of_runs(db, "findings", [number]):
        yield finding_text(finding)
        yield ""
    yield from map(printable, run["notes"])
    if run["verb"] == "run":
        for cell in newest_passing(cells, run["axes"]):
            if cell["axes"]:
                yield f"Newest that passes {cell['target']}: {describe(cell['axes'])}"
    if len({cell["signature"] for cell in cells}) == 1 and cells[0]["signature"] is not None:
        yield "Every cell ends alike. " * (len(cells) > 1) + "The end of the log:"
        yield _log_end(read.cell(db, cells[0]["cell"]))
    statuses = Counter(cell["status"] for cell in cells).most_common()
    tally = ", ".join(f"{amount:,} {status}" for status, amount in statuses)
    unfinished = "" if run["finished_at"] else ", unfinished"
    yield f"Run {number} of {run['job']}{unfinished}: {count(len(cells), 'cell')} ({tally})."


def finding_report(db: Database, number: int) -> Iterator[RenderableType]:
    finding = read.finding(db, number)
    sides = [read.cell(db, finding[f"{side}_cell"]) for side in ("before", "after")]
    yield finding_text(finding)
    yield ""
    for name, cell in zip(("before", "after"), sides, strict=True):
        yield f"{name}: cell {cell['cell']}, {cell['status']}, {describe(cell['axes'])}"
    for before, after in zip(sides[0]["stages"], sides[1]["stages"], strict=False):
        if differences := _differences(before, after):
            yield Text(f"\nThe locks of {before['stage']} differ in", "bold")
            yield from differences
    for cell in sides:
        if cell["signature"] is not None:
            yield Text(f"\nThe end of the log of cell {cell['cell']}", "bold")
            yield _log_end(cell)
            yield Text(f"The whole log: matrix show --cell {cell['cell']}", "dim")


def cell_report(db: Database, number: int) -> Iterator[RenderableType]:
    cell = read.cell(db, number)
    yield Text(f"Cell {number} of run {cell['run']}: {cell['status']} at {cell['stage']}", "bold")
    yield f"{describe(cell['axes'])} ({cell['origin']})"
    if cell["message"]:
        yield printable(cell["message"])
    for name, value in cell["metrics"].items():
        yield printable(f"{name} = {value:.6g}")
    for stage in cell["stages"]:
        yield Text(f"\n{stage['stage']}: {stage['status'] or 'not reached'}", "bold")
        pins = (f"{name}=={version}" for name, version in stage["packages"].items())
        yield f"Python {stage['python']}: {' '.join(pins)}"
        yield printable(stage["log"] or "").rstrip()


def plan_report(
    cells: Sequence[Row], attempts: dict[str, int], unshared: int
) -> Iterator[RenderableType]:
    for cell in cells[:200]:
        yield f"{cell['target']}  {describe(cell['axes'])}"
    if len(cells) > 200:
        yield f"and {len(cells) - 200:,} more, which --json lists"
    stages = ", ".join(f"{number:,} {stage}" for stage, number in attempts.items())
    yield (
        f"{count(len(cells), 'cell')} in {count(sum(attempts.values()), 'attempt')} ({stages}); "
        f"without sharing there would be {unshared:,}."
    )


def _differences(before: Row, after: Row) -> list[str]:
    one, other = ({"python": side["python"], **side["packages"]} for side in (before, after))
    return [
        short(f"  {name} {one.get(name, 'absent')} -> {other.get(name, 'absent')}")
        for name in sorted({*one, *other})
        if one.get(name) != other.get(name)
    ]


def _log_end(cell: Row) -> str:
    logs = (stage["log"] for stage in cell["stages"] if stage["stage"] == cell["stage"])
    lines = printable(next(logs, None) or cell["message"]).rstrip().splitlines()
    return "\n".join(f"  {line[:500]}" for line in lines[-LOG_END:])
