"""The stored side of measured figures: comparisons, their rounds, and repeated measurements."""

import json
from collections.abc import Mapping, Sequence

from matrix.db.database import Database, transaction
from matrix.db.read import Row

Uids = Mapping[str, str]
"""The attempt of each stage that was timed."""


def latest_series(db: Database, subject: str) -> tuple[int, list[tuple[Uids, Uids]]]:
    """The number of the latest series of rounds between two sides, and those rounds in order."""
    query = """
        SELECT series, baseline, other FROM comparison_rounds WHERE subject = ?1
        AND series = (SELECT max(series) FROM comparison_rounds WHERE subject = ?1) ORDER BY id
    """
    rows = db.execute(query, [subject]).fetchall()
    return rows[0][0] if rows else 0, [(json.loads(a), json.loads(b)) for _, a, b in rows]


def save_round(db: Database, subject: str, series: int, baseline: Uids, other: Uids) -> None:
    """Store which attempts of two sides were made in one round."""
    insert = "INSERT INTO comparison_rounds (subject, series, baseline, other) VALUES (?, ?, ?, ?)"
    with transaction(db):
        db.execute(insert, [subject, series, json.dumps(baseline), json.dumps(other)])


def save_comparison(
    db: Database,
    *,
    cell: int,
    baseline_cell: int,
    position: int,
    metric: str | None,
    rounds: int,
    metrics: Mapping[str, Row],
    outputs: Sequence[Row],
) -> None:
    """Store how a cell stands to its baseline, in place of what was known before."""
    values = [cell, baseline_cell, position, metric, rounds, *map(json.dumps, (metrics, outputs))]
    with transaction(db):
        db.execute("INSERT OR REPLACE INTO comparisons VALUES (?, ?, ?, ?, ?, ?, ?)", values)


def comparisons(db: Database, run: int) -> list[Row]:
    """A run's comparisons, each with its `cell` and its `baseline` as rows of `results`."""
    query = """
        SELECT comparisons.* FROM comparisons JOIN cells ON cells.id = cell
        WHERE run = ? ORDER BY position
    """
    return [
        {
            "cell": _result(db, row["cell"]),
            "baseline": _result(db, row["baseline_cell"]),
            "metric": row["metric"],
            "rounds": row["rounds"],
            "metrics": json.loads(row["metrics"]),
            "outputs": json.loads(row["outputs"]),
        }
        for row in list(db.query(query, [run]))
    ]


def repeats(db: Database, run: int) -> dict[str, list[dict[str, float]]]:
    """For each repeated attempt that a run's cells show, its repeats' metrics and its own.

    Repeats are those of the same run, and only those that ran alone if it did.
    """
    query = """
        SELECT used.uid, a.metrics FROM attempts used JOIN attempts a USING (key, run, alone)
        WHERE used.uid IN (
            SELECT s.attempt FROM cell_stages s JOIN cells c ON c.id = s.cell WHERE c.run = ?)
        AND used.number > 1 AND used.status IN ('pass', 'mismatch')
        AND a.status IN ('pass', 'mismatch') AND a.number <= used.number
        AND (a.forgotten_at IS NULL OR used.forgotten_at NOT NULL)
        ORDER BY a.number
    """
    found: dict[str, list[dict[str, float]]] = {}
    for uid, metrics in db.execute(query, [run]):
        found.setdefault(uid, []).append(json.loads(metrics))
    return {uid: every for uid, every in found.items() if len(every) > 1}


def samples(db: Database, run: int) -> dict[int, dict[str, list[float]]]:
    """For each cell that a run measured more than once, the values of each `stage.metric`."""
    repeated = repeats(db, run)
    query = """
        SELECT s.cell, s.stage, s.attempt FROM cell_stages s JOIN cells c ON c.id = s.cell
        WHERE c.run = ?
    """
    found: dict[int, dict[str, list[float]]] = {}
    for cell, stage, uid in db.execute(query, [run]) if repeated else ():
        for metrics in repeated.get(uid, ()):
            for name, value in metrics.items():
                found.setdefault(cell, {}).setdefault(f"{stage}.{name}", []).append(value)
    return found


def _result(db: Database, cell: int) -> Row:
    row = db.row("results", cell=cell)
    return row | {name: json.loads(row[name]) for name in ("axes", "metrics")}
