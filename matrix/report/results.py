"""What `matrix results` prints: a run, some of its cells, or its differences from another."""

import json
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from matrix.db import read
from matrix.db.database import Database
from matrix.db.filters import select
from matrix.db.order import axis_values
from matrix.errors import InputError
from matrix.formatting import count, describe, tally
from matrix.report import terminal
from matrix.report.comparison import Comparison
from matrix.report.documents import CELL, run_document
from matrix.report.figures import CellFigures
from matrix.report.grid import grids
from matrix.report.tables import OutputFormat, TextTable


def print_csv(db: Database, runs: Sequence[int], where: Sequence[str]) -> None:
    """Print the cells of these runs that meet the conditions."""
    cells = select(read.of_runs(db, "results", runs), where)
    print(TextTable.flattened(cells, db.columns("results")).csv())


def print_run(db: Database, run: int, where: Sequence[str], form: OutputFormat) -> None:
    """Print a run, or those of its cells that meet the conditions."""
    if form is OutputFormat.JSON:
        print(json.dumps(_document(db, run, where)))
    else:
        terminal.show(_selection(db, run, where) if where else terminal.run_report(db, run))


def print_matches(cells: Sequence[read.Row], form: OutputFormat) -> None:
    """Print the cells that `--search` has found."""
    columns = ("run", "job", "cell", "axes", "status", "stage", "excerpt")
    if form is OutputFormat.JSON:
        names = ("run", "job", *CELL, "excerpt")
        print(json.dumps({"cells": [{"id": c["cell"], **{n: c[n] for n in names}} for c in cells]}))
    elif form is OutputFormat.CSV:
        print(TextTable.flattened(cells, columns).csv())
    elif cells:
        rows = [[(c | {"axes": describe(c["axes"])})[name] for name in columns] for c in cells]
        print(TextTable(columns, rows).written(form))
        print(f"{count(len(cells), 'cell')}. More: matrix show --cell {cells[-1]['cell']}")
    else:
        print("No cell has all of these words in one log or message.")


def print_comparison(
    db: Database, run: int, other: str, where: Sequence[str], form: OutputFormat
) -> None:
    """Print how a run differs from `other`, which is a run's number or `previous`."""
    runs = (_earlier(db, run, other), run)
    cells = read.of_runs(db, "results", runs)
    comparison = Comparison.of(runs, cells, select(cells, where))
    if form is OutputFormat.JSON:
        print(json.dumps(comparison.document()))
    elif form is OutputFormat.CSV:
        print(comparison.table().csv())
    else:
        terminal.show(comparison.text())


def _earlier(db: Database, run: int, name: str) -> int:
    if name != "previous":
        ids = read.choose_runs(db, "all", None)
        if name not in map(str, ids):
            raise InputError(
                f'--compare: there is no run "{name}". Give previous, or one of {ids[-10:]}.'
            )
        return int(name)
    for earlier in read.predecessors(db, run, 1):
        return int(earlier["id"])
    raise InputError(
        f"--compare previous: run {run} is the first of its kind. Give a run's number."
    )


def _document(db: Database, run: int, where: Sequence[str]) -> read.Row:
    """With conditions, only the cells that meet them and the findings that those are a side of."""
    document = run_document(db, run)
    if where:
        document["cells"] = select(document["cells"], where)
        kept = {cell["id"] for cell in document["cells"]}
        touched = {
            finding["id"]
            for finding in read.of_runs(db, "findings", [run])
            if kept & {finding["before_cell"], finding["after_cell"]}
        }
        document["findings"] = [f for f in document["findings"] if f["id"] in touched]
        if "comparisons" in document:
            document["comparisons"] = [c for c in document["comparisons"] if c["cell"] in kept]
    return document


def _selection(db: Database, number: int, where: Sequence[str]) -> Iterator[RenderableType]:
    run, every = read.run(db, number), read.of_runs(db, "results", [number])
    kept = select(every, where)
    placed = [cell for cell in kept if cell["origin"] != "probe"]
    yield from grids(placed, axis_values(db, run, placed), CellFigures.of(db, number))
    if probes := len(kept) - len(placed):
        yield f"And {count(probes, 'probe')} with an overridden lock, which --csv lists."
    statuses = f" ({tally(cell['status'] for cell in kept)})" if kept else ""
    yield f"Run {number} of {run['job']}: {len(kept):,} of {count(len(every), 'cell')}{statuses}."
