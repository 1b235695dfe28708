"""What is to be explained, read from a case; and the answer, or the reason for none."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from matrix.bisection.rounds import is_time
from matrix.db import figures
from matrix.db.database import Database
from matrix.db.read import Row
from matrix.diagnosis.workaround.probes import StoredChain
from matrix.errors import InputError
from matrix.failures.status import Status
from matrix.repro.case import Case, Side, load
from matrix.repro.replay import TaskLoader


class NoExplanation(Exception):
    """Why one way of looking has no answer."""


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """An answer. Its fields are those of `--json`."""

    suspects: list[Row] = field(default_factory=list)
    unit: str | None = None
    sides: list[str] = field(default_factory=list)
    total: Row | None = None
    offsets: list[Row] = field(default_factory=list)
    kernels: list[Row] = field(default_factory=list)
    rounds: int | None = None


@dataclass(frozen=True, kw_only=True)
class Question:
    """A failure, other outputs, or a step in a metric."""

    case: Case
    other: Side | None
    """The side that `case.bad` is held against. For a metric it is the earlier."""
    stage: str
    metric: str | None = None
    """Its name without the stage's."""
    gap: float = 0
    """By how much the metric went up."""
    has_other_outputs: bool = False
    """Whether a judge found that the outputs differ, so that no difference is too small."""

    @classmethod
    def of(cls, db: Database, case: Case) -> Self:
        """Raises `InputError` if the case has nothing to explain."""
        finding, bad = case.finding or {}, case.bad
        if change := finding.get("metric"):
            return cls._of_metric(
                case, case.good, change["name"], change["after"] - change["before"]
            )
        compared = None if finding else _comparison_of(db, bad.cell)
        baseline = compared and load(db, None, compared["baseline"]["cell"]).bad
        if bad.failures and Status(bad.failures[0]["status"]).is_failure:
            is_mismatch = bad.failures[0]["status"] == Status.MISMATCH
            other = case.good if finding else baseline or None
            return cls(case=case, other=other, stage=bad.stage, has_other_outputs=is_mismatch)
        if bad.cell["status"] != Status.PASS:
            raise bad.untested()
        if compared and baseline:
            if any(output["verdict"] == "different" for output in compared["outputs"]):
                return cls(case=case, other=baseline, stage=bad.stage, has_other_outputs=True)
            if ratio := compared["metrics"].get(compared["metric"]):
                gap = ratio["value"] - ratio["baseline"]
                return cls._of_metric(case, baseline, compared["metric"], gap)
        raise InputError(
            f"cell {bad.cell['cell']} passes and was compared with no other, so there is nothing "
            "to explain. Give a finding, a failing cell, or a cell of `matrix compare`."
        )

    @classmethod
    def _of_metric(cls, case: Case, earlier: Side, name: str, gap: float) -> Self:
        stage, _, metric = name.partition(".")
        return cls(case=case, other=earlier, stage=stage, metric=metric, gap=gap)

    @property
    def is_memory(self) -> bool:
        """Whether its metric's name says that it is an amount of memory."""
        return bool(re.search(r"(?i)(^|_)([kmg]i?b|rss|mem(ory)?)(_|$)", self.metric or ""))

    @property
    def is_cost(self) -> bool:
        """Whether its metric is a time or an amount of memory."""
        return self.is_memory or is_time(self.metric or "")

    @property
    def steps(self) -> Mapping[str, str | None]:
        """What each of the job's stages `uses`."""
        return {name: stage["step"] for name, stage in self.case.job["stages"].items()}

    def chain(self, side: Side, loader: TaskLoader) -> StoredChain:
        """A side's stage after those that it reads, with no judge, ready to run here."""
        route = side.task(self.stage).route.values()
        tasks = tuple(loader.of(task) for task in route)
        return StoredChain(side.label, tuple(side.cell["axes"].items()), tasks)


def _comparison_of(db: Database, cell: Row) -> Row | None:
    found = figures.comparisons(db, cell["run"])
    return next((one for one in found if one["cell"]["cell"] == cell["cell"]), None)
