"""A run as JSON. Its fields are public: add to them, and never change one."""

from matrix.db import read
from matrix.db.database import Database
from matrix.db.read import Row

CELL = (
    *("target", "axes", "origin", "status", "stage"),
    *("signature", "message", "metrics", "rate", "expected"),
)
FINDING = (
    *("id", "kind", "axis", "before", "after", "stage", "skipped", "requires", "cause"),
    *("signature", "message", "confidence", "rate", "metric", "works", "notes"),
)


def run_document(db: Database, number: int) -> Row:
    """Return a stored run's cells, findings and notes."""
    cells, findings = read.of_runs(db, "results", [number]), read.of_runs(db, "findings", [number])
    return {
        "run": number,
        "cells": [{"id": cell["cell"], **{name: cell[name] for name in CELL}} for cell in cells],
        "findings": [{name: finding[name] for name in FINDING} for finding in findings],
        "notes": read.run(db, number)["notes"],
    }


def summary_document(db: Database, run: int, executed: int, reused: int) -> Row:
    """Return what `--json` prints of a run that has just ended."""
    return {"run": run, "executed": executed, "reused": reused} | run_document(db, run)


def empty_document(why: str) -> Row:
    """Return what `--json` prints of a run that could not begin."""
    return {"run": None, "executed": 0, "reused": 0, "cells": [], "findings": [], "notes": [why]}
