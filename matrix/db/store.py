"""Writes a run to the database. What is new is written at once, so a killed run loses little.

Only results that earlier runs' attempts give may wait, since running again gives them back.
"""

import json
import secrets
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any

from matrix.config.job import Job
from matrix.db import forget, serialize
from matrix.db.database import Database, transaction
from matrix.db.tasks import StoredTask, TaskRows, recent_tasks
from matrix.envs.lock import Lock
from matrix.errors import Unresolvable
from matrix.executor.task import Task
from matrix.failures.judge import RULES, Fault, rejudge
from matrix.failures.status import Status
from matrix.host import redact
from matrix.records import Attempt, Cell, Finding, Result
from matrix.sandbox.launch import Ending

BATCH = 500
COLUMN_TYPES = (str, int, float, type(None))
_json = json.JSONEncoder().encode


def timestamp(moment: datetime | None = None) -> str:
    """A moment, by default this one, as the database stores it."""
    return (moment or datetime.now(UTC)).isoformat(timespec="milliseconds")


class Store:
    """Writes one run to the database, and reads the attempts and locks that it may reuse."""

    def __init__(self, db: Database) -> None:
        self.db = db
        self._cells: dict[Cell, int] = {}
        self._waiting: dict[Cell, Result] = {}
        self._tasks = TaskRows({})
        self._findings: list[int] = []
        self._recent: dict[str, list[StoredTask]] = {}
        self.run = 0

    def begin(
        self,
        job: Job,
        *,
        verb: str,
        started: datetime,
        sandbox: str,
        python: str | None,
        axes: Mapping[str, Sequence[str]],
        files: object,
    ) -> None:
        """Insert the run's row, after judging again the attempts that older rules judged."""
        with transaction(self.db):
            self._rejudge_attempts()
        self._tasks = TaskRows({s.name: {*s.pass_env} - {*s.env} for s in job.stages.values()})
        row = {"job": job.name, "verb": verb, "started_at": timestamp(started), "sandbox": sandbox}
        spec = redact(_json(serialize.job_json(job)))
        details = {"python": python, "spec": spec, "axes": axes, "files": files}
        with transaction(self.db):
            self.run = self._insert("runs", row | details | {"uid": secrets.token_hex(8)})

    def begin_diagnosis(self, of_run: int, *, verb: str, started: datetime, sandbox: str) -> None:
        """`begin` for a run of probes alone, under the job of an earlier run."""
        with transaction(self.db):
            self._rejudge_attempts()
        earlier = self.db.row("runs", id=of_run)
        stages = json.loads(earlier["spec"])["stages"].values()
        self._tasks = TaskRows({s["name"]: {*s["pass_env"]} - {*s["env"]} for s in stages})
        row = {"verb": verb, "started_at": timestamp(started), "sandbox": sandbox, "axes": {}}
        row |= {name: earlier[name] for name in ("job", "python", "spec", "files")}
        with transaction(self.db):
            self.run = self._insert("runs", row | {"uid": secrets.token_hex(8)})

    def id_of(self, cell: Cell) -> int:
        """The id of a cell that has a result in this run."""
        self.flush()
        return self._cells[cell]

    def save_findings(self, findings: Sequence[Finding]) -> None:
        """Replace the run's findings so far. They take over the ids of those that they replace."""
        self.flush()
        with transaction(self.db):
            free, saved = iter(self._findings), []
            self.db.executemany("DELETE FROM boundaries WHERE id = ?", zip(self._findings))
            for finding in findings:
                before, after = (self._cells[cell] for cell in finding.cells)
                row = serialize.finding_row(finding)
                row |= {"run": self.run, "before_cell": before, "after_cell": after}
                saved.append(self._insert("boundaries", row | {"id": next(free, None)}))
        self._findings = saved

    def save_notes(self, notes: Sequence[str]) -> None:
        """Replace the run's notes."""
        with transaction(self.db):
            self.db.execute("UPDATE runs SET notes = ? WHERE id = ?", [_json(notes), self.run])

    def finish(self, findings: Sequence[Finding], notes: Sequence[str]) -> None:
        """Store the final findings and notes, and mark the run as finished."""
        self.save_findings(findings)
        self.save_notes(notes)
        with transaction(self.db):
            update = "UPDATE runs SET finished_at = ? WHERE id = ?"
            self.db.execute(update, [timestamp(), self.run])

    def last_reported(self, axis: str, before: str, after: str) -> int:
        """The latest other run that has a finding between these two values, or 0.

        One between two conda builds of either value counts: it was narrowed from such a finding.
        """
        query = """
            SELECT coalesce(max(run), 0) FROM boundaries
            WHERE axis = :axis AND run != :run AND (
                "before" = :before AND "after" = :after
                OR instr("before", :before || '=') = 1 OR instr("after", :after || '=') = 1
            )
        """
        given = {"axis": axis, "before": before, "after": after, "run": self.run}
        return int(self.db.execute(query, given).fetchone()[0])

    def outdate(self, uids: Collection[str]) -> list[str]:
        """Mark attempts from before an outside change. Returns them, with all that read them."""
        return forget.mark(self.db, uids, "outdated_by", self.run)

    def outdated_passes(self) -> set[str]:
        """The keys with a pass that an outside change has made outdated."""
        query = """
            SELECT key FROM attempts
            WHERE outdated_by NOT NULL AND forgotten_at IS NULL AND status = 'pass'
        """
        return {key for (key,) in self.db.execute(query)}

    def resolution(self, recipe: str) -> Lock | Unresolvable | None:
        """The stored answer, if resolving again could give no other."""
        query = "SELECT lock, conflict FROM resolutions WHERE recipe = ? AND lasting"
        for lock, conflict in self.db.execute(query, [recipe]).fetchall():
            return Lock.loads(lock) if lock else Unresolvable(conflict)
        return None

    def last_lock(self, recipe: str) -> Lock | None:
        """The lock that the recipe last had, though resolving again might give another."""
        query = "SELECT lock FROM resolutions WHERE recipe = ? AND lock IS NOT NULL"
        return next((Lock.loads(lock) for (lock,) in self.db.execute(query, [recipe])), None)

    def was_resolved(self, recipe: str) -> bool:
        """Whether any answer to this recipe is stored, lasting or not."""
        query = "SELECT 1 FROM resolutions WHERE recipe = ?"
        return bool(self.db.execute(query, [recipe]).fetchall())

    def save_resolution(self, recipe: str, answer: Lock | Unresolvable, *, lasting: bool) -> None:
        """Store a recipe's lock or conflict. Only a `lasting` one is reused."""
        row = {"lock": answer.dumps()} if isinstance(answer, Lock) else {"conflict": str(answer)}
        public = {name: redact(text) for name, text in row.items()}
        # A lock is no use without the credentials in its URLs, so such a one is resolved each time.
        lasting &= public == row
        if isinstance(answer, Lock):
            self.save_lock(answer)
        with transaction(self.db):
            answered = {"recipe": recipe, "lasting": lasting, **public}
            self._insert("resolutions", answered, "OR REPLACE")

    def save_lock(self, lock: Lock) -> None:
        """Store a lock, so that attempts may refer to it."""
        python, packages = lock.interpreter.split("-")[1], redact(_json(lock.packages))
        with transaction(self.db):
            row = {"digest": lock.digest, "python": python, "packages": packages}
            self._insert("locks", row, "OR IGNORE")

    def attempts(self, key: str) -> list[Attempt]:
        """The stored attempts of a key that are neither forgotten nor outdated, oldest first."""
        query = """
            SELECT * FROM attempts WHERE key = ? AND forgotten_at IS NULL AND outdated_by IS NULL
            ORDER BY number
        """
        return [
            Attempt(
                uid=row["uid"],
                key=key,
                run=row["run"],
                lineage=json.loads(row["lineage"]),
                status=Status(row["status"]),
                fault=None if row["signature"] is None else Fault(row["signature"], row["message"]),
                metrics=json.loads(row["metrics"]),
                alone=bool(row["alone"]),
                node=row["node"],
                started_at=row["started_at"],
            )
            for row in self.db.query(query, [key])
        ]

    def log_of(self, uid: str) -> str:
        """The log of an attempt."""
        row = self.db.execute("SELECT text FROM logs WHERE attempt = ?", [uid]).fetchone()
        return row[0] if row else ""

    def has_attempts(self, key: str) -> bool:
        """Whether any attempt of the key is stored, be it evidence or not."""
        return bool(self.db.execute("SELECT 1 FROM attempts WHERE key = ?", [key]).fetchone())

    def recent_tasks(self, stage: str) -> list[StoredTask]:
        """The latest tasks that earlier runs executed for a stage of this name."""
        if stage not in self._recent:
            self._recent[stage] = recent_tasks(self.db, stage, self.run)
        return self._recent[stage]

    def save_attempt(self, attempt: Attempt, task: Task, ending: Ending) -> None:
        """Store an attempt and its log."""
        row = serialize.attempt_row(attempt)
        row |= {"stage": task.stage, "lock": task.spec.lock.digest, "rules": RULES}
        row |= {"exit_code": ending.exit_code, "signal": ending.signal}
        row |= {"fail_if_log": task.fail_if_log, "cpu_model": ending.cpu_model or None}
        with transaction(self.db):
            count = "SELECT count(*) FROM attempts WHERE key = ?"
            (earlier,) = self.db.execute(count, [attempt.key]).fetchone()
            self._insert("attempts", row | {"number": earlier + 1})
            self._insert("logs", {"attempt": attempt.uid, "text": ending.log})
            if record := ending.switch_record:
                self._insert("switch_records", {"attempt": attempt.uid, "text": record})

    def save_result(self, result: Result) -> None:
        """Store or replace a cell's result. One that is wholly reused may wait for `flush`."""
        self._waiting[result.cell] = result
        attempts = [*result.attempts.values(), *result.verdicts.values()]
        is_reused = attempts and all(attempt.run != self.run for attempt in attempts)
        if not is_reused or len(self._waiting) >= BATCH:
            self.flush()

    def flush(self) -> None:
        """Write the results that are waiting."""
        waiting, self._waiting = self._waiting, {}
        if waiting:
            with transaction(self.db):
                for result in waiting.values():
                    self._insert_result(result)

    def _insert_result(self, result: Result) -> None:
        decisive = result.attempts.get(result.stage)
        # An attempt whose outputs were refused has passed, so the cell keeps the judge's words.
        has_words = decisive and result.stage not in result.verdicts
        row = {
            "id": self._cells.get(result.cell),
            "run": self.run,
            "target": result.cell.target,
            "axes": result.cell.values,
            "origin": result.origin,
            "status": result.status,
            "stage": result.stage,
            "attempt": decisive and decisive.uid,
            **serialize.fault_columns(None if has_words else result.fault),
            "rate": result.rate,
            "expected": result.expected,
            "seconds": sum(a.metrics.get("seconds", 0) for a in result.attempts.values()),
            "metrics": result.metrics,
        }
        cell = self._cells[result.cell] = self._insert("cells", row, "OR REPLACE")
        for position, task in enumerate(result.chain.tasks):
            for table, new in self._tasks.of(task):
                self._insert(table, new, "OR REPLACE")
            attempts = result.verdicts if task.judged else result.attempts
            attempt = attempts.get((task.judged or task).stage)
            stage = {"cell": cell, "position": position, "stage": task.stage, "key": task.key}
            used = {"lock": task.spec.lock.digest, "attempt": attempt and attempt.uid}
            self._insert("cell_stages", stage | used, "OR REPLACE")

    def _rejudge_attempts(self) -> None:
        """Give today's status and signature to the attempts that older rules judged."""
        stale = "SELECT * FROM attempts WHERE rules < ?1 OR rules > ?1"
        update = """
            UPDATE attempts SET status = :status, signature = :signature, message = :message,
            rules = :rules WHERE uid = :uid
        """
        for row in list(self.db.query(stale, [RULES])):
            text = "SELECT text FROM logs WHERE attempt = ?"
            (log,) = self.db.execute(text, [row["uid"]]).fetchone()
            facts = {name: row[name] for name in ("exit_code", "signal", "fail_if_log")}
            status, fault = rejudge(Status(row["status"]), log, **facts)
            judged = serialize.fault_columns(fault) | {"status": status, "rules": RULES}
            self.db.execute(update, row | judged)

    def _insert(self, table: str, row: Mapping[str, Any], conflict: str = "") -> int:
        values = [v if isinstance(v, COLUMN_TYPES) else _json(v) for v in row.values()]
        return self.db.execute(_insertion(table, conflict, *row), values).lastrowid or 0


@cache
def _insertion(table: str, conflict: str, *names: str) -> str:
    columns = ", ".join(f'"{name}"' for name in names)
    return f"INSERT {conflict} INTO {table} ({columns}) VALUES ({', '.join('?' * len(names))})"
