"""Reads one cell, or the two cells of a finding, back from the database with their tasks."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from matrix.db import answers, read, tasks
from matrix.db.database import Database
from matrix.db.read import Row
from matrix.db.tasks import StoredTask
from matrix.errors import InputError, suggestion
from matrix.executor.task import JUDGE, is_judge, judge_name
from matrix.formatting import describe, error_of, short
from matrix.steps.judging.names import METRICS

Notice = Callable[[str], None]
"""Tells the user one line."""
SIDE_NAMES = {"break": ("good", "bad"), "fix": ("bad", "good")}


@dataclass(frozen=True, kw_only=True)
class Side:
    """One cell of a case, with its stored tasks and the attempts that show its result."""

    name: str
    """`good` or `bad`; `before` or `after` where neither simply passes; `cell` for one alone."""
    label: str
    cell: Row
    tasks: dict[str, StoredTask]
    attempts: dict[str, str]
    """The uid of the attempt that decided each stage that was reached."""
    stage: str
    """The stage at which it shows what is claimed."""
    failures: list[Row]
    """Attempts of that stage that ended alike; none if the claim is that it passes."""
    hardware: tuple[str, ...] = ()
    """The models of the CPUs and devices on which its attempts ran, as far as they are stored."""

    def task(self, stage: str | None = None) -> StoredTask:
        """Return a stage's task, by default that of `self.stage`, or raise with why it has none."""
        stage, place = stage or self.stage, f"cell {self.cell['cell']}"
        if stage in self.tasks:
            return self.tasks[stage]
        if self.cell["stages"] and not self.tasks:
            raise InputError(
                f"{place} is from an older matrix, which did not store its commands. "
                "Run its job again: stored attempts are reused."
            )
        if stage == self.cell["stage"]:
            raise self.untested()
        raise InputError(f'{place} has no stage "{stage}". {suggestion(stage, self.tasks)}')

    @property
    def judge(self) -> StoredTask | None:
        """The task that judges the outputs of `self.stage`, if one does."""
        return self.tasks.get(judge_name(self.stage))

    @property
    def was_refused(self) -> bool:
        """Whether its stage ran to the end, and what failed was the judging of its outputs."""
        if not (self.judge and self.failures):
            return False
        # A step of an earlier matrix compared for itself, and is given a judge to run again.
        is_old = self.judge.key.endswith(JUDGE) and self.failures[0]["status"] == "mismatch"
        return is_old or is_judge(self.failures[0]["stage"])

    def untested(self) -> InputError:
        """Return the error that says that this cell was not tested, and why."""
        cell = self.cell
        return InputError(
            f"cell {cell['cell']} was not tested ({cell['status']} at {cell['stage']}): "
            f"{error_of(cell).rstrip('.')}. Choose another: `matrix results --json`."
        )


@dataclass(frozen=True, kw_only=True)
class Case:
    """A stored finding or cell: what `show`, `shell`, `export`, `repro` and `reduce` work on."""

    name: str
    """For a folder: `3` for a finding, `cell-31` for a cell."""
    job: Row
    finding: Row | None
    sides: tuple[Side, ...]
    """One cell, or a finding's two in the order of its axis."""
    workarounds: tuple[Row, ...] = ()
    """What `matrix workaround` found for it, the best first."""
    explanation: Row | None = None
    """What `matrix explain` answered."""
    blame: Row | None = None
    """What `matrix blame` answered."""
    answers_key: str = ""
    """The subject under which those answers are stored."""

    @property
    def good(self) -> Side:
        """The side that works, or else the earlier."""
        return next((side for side in self.sides if side.name == "good"), self.sides[0])

    @property
    def bad(self) -> Side:
        """The side that fails, or else the later."""
        return next((side for side in self.sides if side.name == "bad"), self.sides[-1])

    def last_task(self, side: Side) -> StoredTask:
        """The task at which a side shows what is claimed: its stage, or that stage's judge."""
        metric = (self.finding or {}).get("metric")
        is_about_outputs = any(each.was_refused for each in self.sides) or (
            metric and metric["name"].rpartition(".")[2] in METRICS
        )
        if side.judge and is_about_outputs and (side.was_refused or not side.failures):
            return side.judge
        return side.task()

    @property
    def subject(self) -> str:
        """An identifier that a finding shares with its repeats in later runs."""
        return " ".join(s.tasks[s.stage].key for s in self.sides if s.stage in s.tasks)

    @property
    def tasks(self) -> list[StoredTask]:
        """The distinct tasks of all sides, each after those that it reads."""
        lasts = (task for side in self.sides for task in side.tasks.values())
        return list({key: task for last in lasts for key, task in last.route.items()}.values())


def load(db: Database, finding: int | None, cell: int | None) -> Case:
    """Read the case of a finding or of a cell. Exactly one id must be given."""
    if finding is not None and cell is None:
        row = read.finding(db, finding)
        case, subject = _of_finding(db, row), answers.subject_of_finding(db, row)
    elif cell is not None and finding is None:
        case, subject = _of_cell(db, read.cell(db, cell)), answers.subject_of_cell(db, cell)
    else:
        raise InputError("give a finding's id, or --cell ID. `matrix results` lists them.")
    found = answers.latest(db, subject)
    return replace(
        case,
        answers_key=subject,
        workarounds=tuple(found["workarounds"] or ()),
        explanation=found["explanation"],
        blame=found["blame"],
    )


def _of_cell(db: Database, cell: Row) -> Case:
    attempts = tasks.attempts_of_cell(db, cell["cell"])
    failed = None if cell["signature"] is None else _decisive(attempts, cell["stage"])
    side = Side(
        name="cell",
        label=describe(cell["axes"]) or cell["target"],
        cell=cell,
        tasks=tasks.tasks_of_cell(db, cell["cell"]),
        attempts=attempts,
        stage=cell["stage"],
        failures=tasks.attempts_like(db, failed) if failed else [],
        hardware=tasks.hardware_of(db, attempts.values()),
    )
    job = tasks.job_of_run(db, cell["run"])
    return Case(name=f"cell-{cell['cell']}", job=job, finding=None, sides=(side,))


def _decisive(attempts: dict[str, str], stage: str) -> str | None:
    """A judge has an attempt only if its stage has passed, and then has the last word."""
    return attempts.get(judge_name(stage)) or attempts.get(stage)


def _of_finding(db: Database, finding: Row) -> Case:
    names = SIDE_NAMES.get(finding["kind"], ("before", "after"))
    sides = (_side(db, finding, *ends) for ends in zip(("before", "after"), names, strict=True))
    job = tasks.job_of_run(db, finding["run"])
    return Case(name=str(finding["id"]), job=job, finding=finding, sides=tuple(sides))


def _side(db: Database, finding: Row, end: str, name: str) -> Side:
    cell = read.cell(db, finding[f"{end}_cell"])
    stage, attempts = finding["stage"], tasks.attempts_of_cell(db, cell["cell"])
    if name in ("bad", "after") and (failed := tasks.attempt_of_finding(db, finding["id"])):
        failure = db.row("attempts", uid=failed)
        attempts[failure["stage"] if is_judge(failure["stage"]) else stage] = failed
    elif finding["kind"] == "change":
        stage = cell["stage"]
        failed = _decisive(attempts, stage)
    else:
        # A metric is measured on outputs that mismatch, too.
        mismatches = finding["metric"] and (cell["stage"], cell["status"]) == (stage, "mismatch")
        is_figure = mismatches and finding["metric"]["name"].rpartition(".")[2] in METRICS
        has_judge = judge_name(stage) in attempts
        failed = _decisive(attempts, stage) if mismatches and (is_figure or not has_judge) else None
    return Side(
        name=name,
        label=f"{finding['axis']} {short(finding[end])}",
        cell=cell,
        tasks=tasks.tasks_of_cell(db, cell["cell"]),
        attempts=attempts,
        stage=stage,
        failures=tasks.attempts_like(db, failed) if failed else [],
        hardware=tasks.hardware_of(db, attempts.values()),
    )
