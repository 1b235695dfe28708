"""What a job's earlier runs did, and what it took."""

import json
from dataclasses import dataclass, field

from matrix.db.connection import Database
from matrix.db.read import FORGOTTEN_CELLS

RUNS = 10
"""How far back it looks."""
RECENT = f"SELECT id FROM runs WHERE job = ? ORDER BY id DESC LIMIT {RUNS}"


@dataclass(frozen=True)
class Past:
    files: dict[str, dict[str, str]] = field(default_factory=dict)
    """The digests of each stage's files, in the latest run."""
    reached: dict[str, list[dict[str, str]]] = field(default_factory=dict)
    """For each stage, the axes of the cells that had those files and a result."""
    seconds: dict[str, list[float]] = field(default_factory=dict)
    releases: set[tuple[str, str]] = field(default_factory=set)


def past(db: Database, job: str) -> Past:
    latest = "SELECT files FROM runs WHERE job = ? ORDER BY id DESC LIMIT 1"
    (files,) = db.execute(latest, [job]).fetchone() or ["{}"]
    locked = "SELECT DISTINCT p.key, p.value FROM locks, json_each(locks.packages) p"
    found = Past(files=json.loads(files), releases=set(db.execute(locked)))
    reached = f"""
        SELECT DISTINCT s.stage, c.axes FROM cells c JOIN runs r ON r.id = c.run
        JOIN cell_stages s ON s.cell = c.id WHERE r.id IN ({RECENT}) AND r.files = ?
        AND c.origin != 'probe' AND c.status NOT IN ('error', 'unplaceable')
        AND c.id NOT IN {FORGOTTEN_CELLS}
    """
    for stage, axes in db.execute(reached, [job, files]):
        found.reached.setdefault(stage, []).append(json.loads(axes))
    timed = f"""
        SELECT stage, json_extract(metrics, '$.seconds') AS seconds FROM attempts
        WHERE seconds NOT NULL AND uid IN (
            SELECT s.attempt FROM cells c JOIN cell_stages s ON s.cell = c.id
            WHERE c.run IN ({RECENT}))
    """
    for stage, seconds in db.execute(timed, [job]):
        found.seconds.setdefault(stage, []).append(seconds)
    return found
