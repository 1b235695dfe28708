"""Takes attempts out of the evidence. They stay in history, and are neither reused nor counted."""

import json
from collections.abc import Collection
from datetime import UTC, datetime

from matrix.db import read
from matrix.db.database import Database, transaction

OF_CELL = """
    SELECT a.uid FROM cell_stages s JOIN cells c ON c.id = s.cell
    JOIN attempts used ON used.uid = s.attempt JOIN attempts a ON a.key = used.key
    WHERE s.cell = ? AND (s.stage = c.stage OR NOT EXISTS (
        SELECT 1 FROM cells other JOIN cell_stages shared ON shared.cell = other.id
        WHERE other.run = c.run AND other.id != c.id AND other.origin != 'probe'
          AND shared.attempt = s.attempt))
"""
OF_JOB = """
    SELECT uid FROM attempts WHERE run IN (SELECT id FROM runs WHERE job = ?1) OR key IN (
        SELECT used.key FROM runs JOIN cells c ON c.run = runs.id
        JOIN cell_stages s ON s.cell = c.id JOIN attempts used ON used.uid = s.attempt
        WHERE runs.job = ?1)
"""


def forget_cell(db: Database, cell: int) -> int:
    """Forget the stage that decided a cell, and the earlier ones that no other cell shares."""
    read.cell(db, cell)
    return _forget(db, OF_CELL, cell)


def forget_run(db: Database, run: int) -> int:
    """Forget the attempts that a run executed, and not those that it reused."""
    read.choose_runs(db, run, None)
    return _forget(db, "SELECT uid FROM attempts WHERE run = ?", run)


def forget_job(db: Database, job: str) -> int:
    """Forget every attempt that a job executed or reused."""
    read.choose_runs(db, "all", job)
    return _forget(db, OF_JOB, job)


def mark(db: Database, uids: Collection[str], column: str, value: object) -> list[str]:
    """Set `forgotten_at` or `outdated_by` of attempts, and of all that read their outputs.

    Returns the uids of those that were not yet marked.
    """
    update = f"""
        WITH chosen AS (SELECT value FROM json_each(?))
        UPDATE attempts SET {column} = ? WHERE {column} IS NULL
        AND (uid IN chosen OR EXISTS (SELECT 1 FROM json_each(lineage) WHERE value IN chosen))
        RETURNING uid
    """
    with transaction(db):
        return [uid for (uid,) in db.execute(update, [json.dumps(list(uids)), value])]


def _forget(db: Database, query: str, value: object) -> int:
    """Returns how many attempts were newly forgotten."""
    with transaction(db):
        # An `unresolvable` cell has no attempt, and conflicts are quick to find again.
        db.execute("UPDATE resolutions SET lasting = 0 WHERE lock IS NULL")
    uids = [uid for (uid,) in db.execute(query, [value])]
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    return len(mark(db, uids, "forgotten_at", now))
