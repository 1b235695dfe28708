"""Questions to the database, answered in plain rows with their JSON decoded."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from typing import Any

from matrix.db.database import Database
from matrix.errors import InputError, suggestion

Row = dict[str, Any]
DIAGNOSES = ("reduce", "workaround", "explain", "blame")
"""The verbs of the runs that follow a finding, which are never the latest."""
JSON_COLUMNS = {"axes", "metrics", "packages", "held", "notes"}
JSON_COLUMNS |= {"skipped", "requires", "cause", "metric", "works"}
FORGOTTEN_CELLS = """(
    SELECT id FROM cells WHERE attempt IN (SELECT uid FROM attempts WHERE forgotten_at NOT NULL)
)"""
RECENT_RUNS = 10
"""How many of a job's runs an estimate draws on."""
RECENT = f"SELECT id FROM runs WHERE job = ? ORDER BY id DESC LIMIT {RECENT_RUNS}"


def rows(db: Database, query: str, values: Sequence[object] = ()) -> Iterator[Row]:
    """The rows of a query, with their JSON columns decoded."""
    for row in db.query(query, values):
        yield {k: json.loads(v) if k in JSON_COLUMNS and v else v for k, v in row.items()}


def choose_runs(
    db: Database, run: int | str, job: str | None, since: str | date | None = None
) -> list[int]:
    """The ids that `latest`, `all` or a number mean, among the runs of a job since a time."""
    jobs = [name for (name,) in db.execute("SELECT DISTINCT job FROM runs")]
    if job and job not in jobs:
        raise InputError(f'there is no run of the job "{job}". {suggestion(job, jobs)}')
    query = "SELECT id, verb FROM runs WHERE job = coalesce(?, job) AND started_at >= ? ORDER BY id"
    verbs = dict(db.execute(query, [job, _utc(since) if since else ""]).fetchall())
    ids = list(verbs)
    if run == "latest":
        # A diagnosis has only probes, and would hide the run whose finding it is about.
        return [number for number in ids if verbs[number] not in DIAGNOSES][-1:]
    if run == "all":
        return ids
    if str(run) not in map(str, ids):
        raise InputError(f'there is no run "{run}". Give latest, or one of {ids[-10:]}.')
    return [int(run)]


def require_runs(db: Database, run: str, job: str | None, since: str | None = None) -> list[int]:
    """`choose_runs` for a command, to which no run at all is a mistake."""
    if runs := choose_runs(db, run, job, since):
        return runs
    if since and choose_runs(db, "all", job):
        raise InputError(f"--since: there is no run since {since}. Give an earlier day.")
    raise InputError("the database holds no run. Run a job first, or give another --db.")


def predecessors(db: Database, number: int, most: int) -> list[Row]:
    """The latest finished runs of the same job and command before this one, oldest first."""
    query = """
        SELECT r.id, r.started_at FROM runs r JOIN runs this USING (job, verb)
        WHERE this.id = ? AND r.id < this.id AND r.finished_at IS NOT NULL
        ORDER BY r.id DESC LIMIT ?
    """
    return list(rows(db, query, [number, most]))[::-1]


def run(db: Database, number: int) -> Row:
    """A run's row, without its job's spec and files."""
    query = "SELECT id, job, verb, started_at, finished_at, axes, notes FROM runs WHERE id = ?"
    return next(rows(db, query, [number]))


def of_runs(db: Database, view: str, runs: Sequence[int]) -> list[Row]:
    """The rows of `results` or `findings`, in the order in which they were made."""
    order = "cell" if view == "results" else "id"
    query = f"SELECT * FROM {view} WHERE run IN (SELECT value FROM json_each(?)) ORDER BY {order}"
    return list(rows(db, query, [json.dumps(runs)]))


def finding(db: Database, number: int) -> Row:
    """A finding's row, by the id that a user gave."""
    # As text, since a user's number may be too large for SQLite.
    for row in rows(db, "SELECT * FROM findings WHERE id = ?", [str(number)]):
        return row
    raise InputError(
        f"there is no finding {number}. `matrix results` lists them; a cell is --cell."
    )


def cell(db: Database, number: int) -> Row:
    """The cell, with the lock and the log of each of its stages."""
    stages = """
        SELECT s.stage, l.python, l.packages, a.status, logs.text AS log
        FROM cell_stages s JOIN locks l ON l.digest = s.lock
        LEFT JOIN attempts a ON a.uid = s.attempt LEFT JOIN logs ON logs.attempt = s.attempt
        WHERE s.cell = ? ORDER BY s.position
    """
    for row in rows(db, "SELECT * FROM results WHERE cell = ?", [str(number)]):
        return row | {"stages": list(rows(db, stages, [number]))}
    raise InputError(f"there is no cell {number}. `matrix results --json` lists their ids.")


def withdrawn(db: Database, cell: int) -> str | None:
    """Why a cell's result is no longer evidence, if it is not."""
    query = (
        "SELECT forgotten_at, outdated_by FROM cells JOIN attempts ON uid = attempt WHERE id = ?"
    )
    forgotten_at, outdated_by = db.execute(query, [cell]).fetchone() or (None, None)
    if forgotten_at:
        return f"Cell {cell} is no longer evidence: it was forgotten on {forgotten_at[:10]}."
    reason = f"run {outdated_by} found that something outside the job has changed"
    return outdated_by and f"Cell {cell} is no longer evidence: {reason}."


def kept_python(db: Database, job: str) -> str | None:
    """The default Python of the job's latest run that had one."""
    query = "SELECT python FROM runs WHERE job = ? AND python IS NOT NULL ORDER BY id DESC LIMIT 1"
    return next((row["python"] for row in rows(db, query, [job])), None)


def earlier_results(db: Database, job: str, run: int) -> Iterator[Row]:
    """The latest row of each cell and status in the job's runs before this one, oldest first."""
    query = f"""
        SELECT max(cell) AS cell, target, axes, status, stage, signature FROM results
        WHERE job = ? AND run < ? AND origin != 'probe' AND cell NOT IN {FORGOTTEN_CELLS}
        GROUP BY target, axes, status ORDER BY 1
    """
    return rows(db, query, [job, run])


def _utc(since: str | date) -> str:
    try:
        moment = datetime.fromisoformat(str(since))
    except ValueError:
        raise InputError(f'since: "{since}" is no date. Write one such as 2024-06-16.') from None
    aware = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    return aware.isoformat(timespec="milliseconds")


def attempt_log(db: Database, uid: str, most: int) -> str:
    """An attempt's log, cut to about `most` characters: some of the start, and more of the end."""
    query = "SELECT text FROM logs WHERE attempt = ?"
    text = "".join(text for (text,) in db.execute(query, [uid]))
    if len(text) <= most:
        return text
    head = most // 8
    gap = f"[{len(text) - most:,} characters are left out here; `matrix show --cell` has them]"
    return f"{text[:head]}\n{gap}\n{text[head - most :]}"


def cell_log(db: Database, cell: int, most: int) -> str:
    """The log of the attempt that decided the cell's status."""
    (uid,) = db.execute("SELECT attempt FROM cells WHERE id = ?", [cell]).fetchone()
    return attempt_log(db, uid, most)


@dataclass(frozen=True)
class PastCosts:
    """What a job's recent runs have done, and how long their stages took."""

    files: dict[str, dict[str, str]] = field(default_factory=dict)
    """The digests of each stage's files, in the latest run."""
    reached: dict[str, list[dict[str, str]]] = field(default_factory=dict)
    """For each stage, the axes of the cells that had those files and a result."""
    seconds: dict[str, list[float]] = field(default_factory=dict)
    releases: set[tuple[str, str]] = field(default_factory=set)


def past_costs(db: Database, job: str) -> PastCosts:
    """Read what an estimate needs from a job's recent runs."""
    latest = "SELECT files FROM runs WHERE job = ? ORDER BY id DESC LIMIT 1"
    (files,) = db.execute(latest, [job]).fetchone() or ["{}"]
    locked = "SELECT DISTINCT p.key, p.value FROM locks, json_each(locks.packages) p"
    found = PastCosts(files=json.loads(files), releases=set(db.execute(locked)))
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
