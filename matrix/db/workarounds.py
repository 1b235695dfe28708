"""What `matrix workaround` reads: its probes' records, and the results along an axis."""

import json
from contextlib import suppress

from matrix.db.database import Database
from matrix.db.read import Row


def results_along(db: Database, cell: Row, axis: str) -> dict[str, str | None]:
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


def events(db: Database, attempt: str) -> list[Row]:
    """What the start-up hook recorded in an attempt, in order."""
    found = []
    for (text,) in db.execute("SELECT text FROM switch_records WHERE attempt = ?", [attempt]):
        for line in text.splitlines():
            with suppress(ValueError):  # A process that was killed may have left half a line.
                found.append(json.loads(line))
    return found
