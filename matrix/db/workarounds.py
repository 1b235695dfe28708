"""The workarounds that were found for findings and cells, and what their probes recorded."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from matrix.db import read
from matrix.db.database import Database, transaction
from matrix.digest import digest
from matrix.executor.task import JUDGE
from matrix.steps.switches import TOOLS

Json = dict[str, Any]


def subject_of_cell(db: Database, cell: int) -> str:
    """A name that is equal for a cell and its repeats in later runs."""
    query = "SELECT key FROM cell_stages WHERE cell = ? ORDER BY position"
    return digest(db.execute(query, [cell]).fetchall())


def subject_of_finding(db: Database, finding: Json) -> str:
    """A name that is equal for a finding and its repeats in later runs."""
    cells = [subject_of_cell(db, finding[f"{end}_cell"]) for end in ("before", "after")]
    return digest(cells, finding["stage"], finding["metric"] and finding["metric"]["name"])


def save(db: Database, run: int, subject: str, found: Sequence[Json]) -> None:
    """Store a run's workarounds, as `--json` prints them."""
    with transaction(db):
        db.execute("INSERT INTO workarounds VALUES (?, ?, ?)", [run, subject, json.dumps(found)])


def latest(db: Database, subject: str) -> list[Json] | None:
    """The last workarounds that were found, or None if none was ever looked for.

    A search that found none, as it may without `--try`, does not hide an earlier answer.
    """
    query = "SELECT found FROM workarounds WHERE subject = ? ORDER BY found = '[]', run DESC"
    stored = db.execute(query, [subject]).fetchone()
    return json.loads(stored[0]) if stored else None


def with_workarounds(db: Database, finding: Json) -> Json:
    """The finding with its `workarounds`, and with `has_switches`: whether any could apply."""
    query = """
        SELECT p.key FROM cell_stages s JOIN locks l ON l.digest = s.lock, json_each(l.packages) p
        WHERE s.cell = ? AND s.key NOT NULL AND s.stage NOT LIKE '%' || ?
    """
    cell = finding["before_cell" if finding["kind"] == "fix" else "after_cell"]
    packages = {name for (name,) in db.execute(query, [cell, JUDGE])}
    return finding | {
        "workarounds": latest(db, subject_of_finding(db, finding)),
        "has_switches": any(packages.intersection(tool.packages) for tool in TOOLS.values()),
    }


def findings_of_run(db: Database, run: int) -> list[Json]:
    """A run's findings, each `with_workarounds`."""
    return [with_workarounds(db, finding) for finding in read.of_runs(db, "findings", [run])]


def results_along(db: Database, cell: Json, axis: str) -> dict[str, str | None]:
    """The latest signature, or None for a pass, of each cell that differs in this axis alone."""
    query = """
        SELECT axes, signature FROM results
        WHERE job = ? AND target = ? AND origin != 'probe' ORDER BY cell
    """
    stored = ((json.loads(a), s) for a, s in db.execute(query, [cell["job"], cell["target"]]))
    return {
        axes[axis]: signature
        for axes, signature in stored
        if axis in axes and axes | {axis: None} == cell["axes"] | {axis: None}
    }


def events(db: Database, attempt: str) -> list[Json]:
    """What the start-up hook recorded in an attempt, in order."""
    found = []
    for (text,) in db.execute("SELECT text FROM switch_records WHERE attempt = ?", [attempt]):
        for line in text.splitlines():
            with suppress(ValueError):  # A process that was killed may have left half a line.
                found.append(json.loads(line))
    return found
