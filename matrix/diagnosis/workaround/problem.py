"""What is to be cured: the sides of a finding or a cell as chains, and where switches may go."""

from dataclasses import dataclass

from matrix.bisection.rounds import is_noisy
from matrix.db.read import Row
from matrix.diagnosis.workaround.probes import StoredChain
from matrix.errors import InputError
from matrix.failures.status import VARYING, Status
from matrix.repro.case import Case, Side
from matrix.repro.replay import TaskLoader

REFERENCE_STEPS = ("keras", "onnx", "tflite-model")
"""The built-in steps that write the reference. Other stages are watched for it."""

PACKAGE_KINDS = ("package", "conda")
"""The kinds of axis whose values are releases."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A failure, or a step in a metric, read from a case."""

    case: Case
    bad: Side
    good: Side | None
    """The side that works, if there is one."""
    metric: str | None
    """Its name without the stage's."""

    @classmethod
    def of(cls, case: Case) -> "Problem":
        """Raises `InputError` if the case has nothing to cure."""
        finding, bad, good, metric = case.finding or {}, case.bad, case.good, None
        if change := finding.get("metric"):
            metric = change["name"].removeprefix(f"{finding['stage']}.")
            is_cost = is_noisy(metric) or metric == "size_bytes"
            if is_cost and change["direction"] == "down":
                bad, good = good, bad
        elif bad.cell["status"] == Status.PASS and not bad.failures:
            raise InputError(f"cell {bad.cell['cell']} passes, so it needs no workaround.")
        elif not (bad.failures and Status(bad.failures[0]["status"]).is_failure):
            raise bad.untested()
        for side in case.sides:
            side.task()
        has_good = finding.get("kind") in ("break", "fix", "metric")
        return cls(case=case, bad=bad, good=good if has_good else None, metric=metric)

    @property
    def finding(self) -> Row:
        """Empty for a cell."""
        return self.case.finding or {}

    @property
    def varies(self) -> bool:
        """Whether it fails in other words each time."""
        return VARYING.signature in self.finding.get("notes", ())

    @property
    def axis(self) -> str | None:
        """The one along which a later release may have a fix. A cell must have just one."""
        axes = self.case.job["axes"]
        packages = [
            n for n in self.bad.cell["axes"] if axes.get(n, {}).get("kind") in PACKAGE_KINDS
        ]
        return self.finding.get("axis") or (packages[0] if len(packages) == 1 else None)

    @property
    def known_fix(self) -> str | None:
        """The later side, if that is the one that works."""
        return self.finding["after"] if self.good is self.case.sides[-1] else None

    @property
    def stages(self) -> list[str]:
        """The bad side's stages, up to one that fails on the good side too."""
        stages = list(self.bad.tasks)
        other = self.good.cell if self.good else {"signature": None}
        if other["signature"] is not None and other["stage"] in stages:
            end = stages.index(other["stage"])
            return stages[:end] if end > stages.index(self.bad.stage) else stages
        return stages

    @property
    def reference_makers(self) -> set[str]:
        """The stages that are known, without running them, to write the reference."""
        stages = self.case.job["stages"]
        return {name for name, stage in stages.items() if stage["step"] in REFERENCE_STEPS}

    def is_judge(self, stage: str) -> bool:
        """Whether it is a task that matrix added to the job's own stages."""
        return stage not in self.case.job["stages"]

    def chain(self, side: Side, loader: TaskLoader) -> StoredChain:
        """Those of `stages` that a side has, ready to run here."""
        stages = self.stages
        tasks = tuple(loader.of(task) for stage, task in side.tasks.items() if stage in stages)
        return StoredChain(side.label, tuple(side.cell["axes"].items()), tasks)
