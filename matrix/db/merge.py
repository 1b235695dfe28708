"""Takes the runs of another database into this one. Merging twice gives the same as once.

Attempts, tasks and locks are named alike in every database. Runs, cells and findings are numbered,
so they get new numbers, which every column that refers to them follows.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import sqlite_utils

from matrix.db.database import open_database, read_database, transaction
from matrix.db.read import Row
from matrix.errors import InputError

BY_CONTENT = ("locks", "lock_contents", "parts", "works", "logs", "switch_records")
"""The tables whose rows are the same wherever they are."""
OF_RUNS = ("cell_stages", "comparisons", "reductions", "answers")
"""Those whose rows belong to a run or a cell, and have no number of their own."""
LEFT_OUT = ("resolutions", "resolution_pages", "nights")
"""What one machine's indexes listed, and what its schedule has announced, hold only there."""


@dataclass(frozen=True, kw_only=True)
class Merged:
    """What a merge brought. Its fields are the public JSON."""

    runs: list[dict[str, int]]
    """The number that each new run `was`, and the `id` that it has now."""
    findings: list[dict[str, int]]
    attempts: int
    known: int
    """How many runs were here already."""


def merge(path: Path, other: Path) -> Merged:
    """Take in all that `other` has and `path` lacks, or nothing. `other` is only read."""
    if not other.is_file():
        raise InputError(f"there is no database at {other}.")
    if path.exists() and path.samefile(other):
        raise InputError(f"{other} is the database that it would be merged into. Give --db.")
    with read_database(other) as source:
        if (verdict := source.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise InputError(f"{other} is damaged, so nothing was merged: {verdict}")
        with open_database(path, create=True) as target, transaction(target):
            ours, theirs = (
                sqlite_utils.Database(db, execute_plugins=False) for db in (target, source)
            )
            return _Merge(ours, theirs, other.name).run()


class _Merge:
    """One merge, inside the caller's transaction."""

    def __init__(
        self, ours: sqlite_utils.Database, theirs: sqlite_utils.Database, name: str
    ) -> None:
        self._ours, self._theirs, self._name = ours, theirs, name
        self._ids: dict[str, dict[int, int]] = {}
        """For each numbered table, our number for each of theirs that is taken in."""
        self._runs: dict[int, int] = {}
        """The same for all their runs, with those that need not be taken in."""

    def run(self) -> Merged:
        """Take in every table, each after those that it refers to."""
        self._take_runs()
        for table in BY_CONTENT:
            self._ours.table(table).insert_all(self._theirs.table(table).rows, ignore=True)
        attempts = self._take_attempts()
        for table in ("cells", "boundaries"):
            self._number(table)
        for table in ("cells", "boundaries", *OF_RUNS):
            self._ours.table(table).insert_all(self._renumbered(table), replace=True)
        self._take_rounds()
        runs, findings = (
            [{"was": was, "id": now} for was, now in self._ids[table].items()]
            for table in ("runs", "boundaries")
        )
        return Merged(
            runs=runs, findings=findings, attempts=attempts, known=len(self._runs) - len(runs)
        )

    def _take_runs(self) -> None:
        """A run that was still going when it was last merged is brought up to date."""
        known = {_identity(run): run for run in _runs_of(self._ours)}
        free, taken = self._free_ids("runs"), self._ids.setdefault("runs", {})
        for run in _runs_of(self._theirs):
            here, was = known.get(_identity(run)), run["id"]
            self._runs[was] = here["id"] if here else next(free)
            if here and not _is_further(run, here):
                continue
            taken[was], row = self._runs[was], self._theirs.table("runs").get(was)
            notes = json.loads(row["notes"])
            if notes and taken[was] != was:
                notes.append(f"It was run {was} of {self._name}, whose numbers its notes use.")
            row |= {"id": taken[was], "notes": json.dumps(notes)}
            self._ours.table("runs").insert(row, replace=True)

    def _take_attempts(self) -> int:
        """What either side has withdrawn is withdrawn. Returns how many attempts were new."""
        table, keys, new = self._ours.table("attempts"), set(), []
        known = {uid for (uid,) in self._ours.execute("SELECT uid FROM attempts")}
        withdraw = """
            UPDATE attempts SET forgotten_at = coalesce(forgotten_at, :forgotten_at),
            outdated_by = coalesce(outdated_by, :outdated_by) WHERE uid = :uid
        """
        for row in self._theirs.table("attempts").rows:
            row |= {
                "run": self._runs[row["run"]],
                "outdated_by": self._runs.get(row["outdated_by"]),
            }
            if row["uid"] not in known:
                new.append(row | {"number": -row["number"]})
                keys.add(row["key"])
            elif row["forgotten_at"] or row["outdated_by"]:
                self._ours.execute(withdraw, row)
        table.insert_all(new)
        # An outside change is told from the order of a key's attempts, so that must be by time.
        ordered = "SELECT uid FROM attempts WHERE key = ? ORDER BY started_at, abs(number)"
        for key in keys:
            uids = [uid for (uid,) in self._ours.execute(ordered, [key])]
            for first in (len(uids) + 1 + self._highest(key), 1):  # Twice: numbers are unique.
                renumber = "UPDATE attempts SET number = ? WHERE uid = ?"
                self._ours.conn.executemany(renumber, enumerate(uids, first))
        return len(new)

    def _highest(self, key: str) -> int:
        query = "SELECT max(abs(number)) FROM attempts WHERE key = ?"
        return int(self._ours.execute(query, [key]).fetchone()[0])

    def _number(self, table: str) -> None:
        """Rows of a run that is brought up to date keep their numbers, in their order."""
        free, ids = self._free_ids(table), self._ids.setdefault(table, {})
        ours, theirs = _ids_by_run(self._ours, table), _ids_by_run(self._theirs, table)
        for was, now in self._ids["runs"].items():
            kept = iter(ours[now])
            ids |= {number: next(kept, None) or next(free) for number in theirs[was]}
            for withdrawn in kept:
                self._ours.table(table).delete(withdrawn)

    def _renumbered(self, table: str) -> Iterator[Row]:
        """Their rows that belong to the runs which are taken in, with our numbers."""
        source = self._theirs.table(table)
        columns = {str(key.column): key.other_table for key in source.foreign_keys} | {"id": table}
        numbered = {name: self._ids[other] for name, other in columns.items() if other in self._ids}
        for row in source.rows:
            ids = {
                name: numbered[name].get(row[name]) for name in numbered if row[name] is not None
            }
            if None in ids.values():
                continue
            if table == "answers" and isinstance(answer := json.loads(row["answer"]), dict):
                row["answer"] = json.dumps(answer | {"run": ids["run"]})
            yield row | ids

    def _take_rounds(self) -> None:
        """Each of their series stays one of its own, since only one node's rounds are compared."""
        table = self._ours.table("comparison_rounds")
        known = {(row["baseline"], row["other"]): row["series"] for row in table.rows}
        (highest,) = self._ours.execute("SELECT max(series) FROM comparison_rounds").fetchone()
        free, series = count((highest or 0) + 1), dict[tuple[str, int], int]()
        for row in self._theirs.table("comparison_rounds").rows_where(order_by="id"):
            name = (row["subject"], row["series"])
            if (here := known.get((row["baseline"], row["other"]))) is not None:
                series[name] = here
            else:
                series[name] = series[name] if name in series else next(free)
                table.insert(row | {"id": None, "series": series[name]})

    def _free_ids(self, table: str) -> Iterator[int]:
        (highest,) = self._ours.execute(f"SELECT max(id) FROM {table}").fetchone()
        return count((highest or 0) + 1)


def _runs_of(db: sqlite_utils.Database) -> Iterable[Row]:
    query = """
        SELECT id, uid, job, verb, started_at, finished_at,
               (SELECT count(*) FROM cells WHERE run = runs.id) AS cells
        FROM runs ORDER BY id
    """
    return list(db.query(query))


def _identity(run: Row) -> tuple[str, ...]:
    return run["uid"], run["started_at"], run["job"], run["verb"]


def _is_further(run: Row, here: Row) -> bool:
    return not here["finished_at"] and bool(run["finished_at"] or run["cells"] > here["cells"])


def _ids_by_run(db: sqlite_utils.Database, table: str) -> dict[int, list[int]]:
    found = defaultdict(list)
    for run, number in db.execute(f"SELECT run, id FROM {table} ORDER BY id"):
        found[run].append(number)
    return found
