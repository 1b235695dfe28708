"""A run as JSON. Its fields are public: add to them, and never change one."""

from matrix.db import answers, figures, read
from matrix.db.database import Database
from matrix.db.read import Row
from matrix.report.baseline import comparisons_document

CELL = (
    *("target", "axes", "origin", "status", "stage"),
    *("signature", "message", "metrics", "rate", "expected"),
)
FINDING = (
    *("id", "kind", "axis", "before", "after", "stage", "skipped", "requires", "cause"),
    *("signature", "message", "confidence", "rate", "metric", "works", "notes", "workarounds"),
    *("explanation", "blame"),
)
NO_ANSWER: Row = {"upgrade": {"lock": None, "held": []}, "bounds": {"lock": None, "bounds": []}}


def run_document(db: Database, number: int) -> Row:
    """Return a stored run's cells, findings and notes, and its comparisons if it made any."""
    cells, findings = read.of_runs(db, "results", [number]), answers.findings_of_run(db, number)
    run = read.run(db, number)
    is_comparison = run["verb"] == "compare"
    return {
        "run": number,
        **(comparisons_document(figures.comparisons(db, number)) if is_comparison else {}),
        **(answers.of_run(db, number) or NO_ANSWER.get(run["verb"], {})),
        "cells": [{"id": cell["cell"], **{name: cell[name] for name in CELL}} for cell in cells],
        "findings": [{name: finding[name] for name in FINDING} for finding in findings],
        "notes": run["notes"],
    }


def summary_document(db: Database, run: int, executed: int, reused: int) -> Row:
    """Return what `--json` prints of a run that has just ended."""
    return {"run": run, "executed": executed, "reused": reused} | run_document(db, run)


def empty_document(why: str) -> Row:
    """Return what `--json` prints of a run that could not begin."""
    return {"run": None, "executed": 0, "reused": 0, "cells": [], "findings": [], "notes": [why]}
