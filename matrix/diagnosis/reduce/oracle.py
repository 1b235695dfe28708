"""Whether a candidate counts: it fails alike on the bad side, and passes on the good one."""

import asyncio
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from matrix.bisection.algorithms.ratios import MetricRatio
from matrix.bisection.failure_search import FIRM_PASSES
from matrix.db.read import Row
from matrix.diagnosis.reduce.models import ModelSource, judge_on
from matrix.diagnosis.reduce.stages import Irreducible, ReductionStages
from matrix.diagnosis.session import require_result
from matrix.executor.task import Chain, Task
from matrix.failures.judge import fault_for
from matrix.failures.status import Status
from matrix.records import Attempt, Cell, Result
from matrix.runner.history import Trial
from matrix.sandbox.launch import Ending
from matrix.steps._step import BASELINE

CONFIRMING_FAILURES = 2
Aliases = Mapping[str, str]
NO_ALIASES: Aliases = {}


@dataclass(frozen=True)
class ProbeSide:
    """The good or the bad side of a reduction: the task that is given each candidate."""

    name: str
    task: Task
    axes: tuple[tuple[str, str], ...] = ()
    judge: Task | None = None
    """The judge of that task's outputs, if they are what fails."""

    @property
    def baseline(self) -> Task | None:
        """The task whose outputs stood in for a missing reference."""
        return (self.judge or self.task).inputs.get(BASELINE)

    def probe(
        self, source: ModelSource, model: Task, size: str, baseline: Task | None, *, is_judged: bool
    ) -> tuple[Cell, Chain]:
        """The cell and the tasks in which this side reads a candidate."""
        cell = Cell(self.task.stage, self.axes, candidate=f"{model.key} {self.name}")
        label = f"{self.name} side, {size}"
        tasks = source.chain(self.task, model, label, None if self.judge else baseline)
        if self.judge and tasks and is_judged:
            tasks.append(judge_on(self.judge, tasks[-1], baseline))
        return cell, Chain((model, *tasks))


@dataclass(frozen=True)
class Verdict:
    """A candidate's results on both sides. It is true if the candidate counts."""

    bad: Result | None = None
    good: Result | None = None
    reason: str = ""
    """Why the candidate does not count."""
    weight: float = 1
    """How much of the fault it shows."""
    metric: MetricRatio | None = None

    def __bool__(self) -> bool:
        return not self.reason


class Oracle(Protocol):
    """Tells whether the candidates of one model still show what is being reduced."""

    async def check(self, whole: Task, empty: Task, size: str) -> None:
        """Raise `Irreducible` unless the whole model shows it, and the empty one does not."""

    async def judge(
        self, model: Task, size: str, *, originals: Aliases = NO_ALIASES, confirm: bool = False
    ) -> Verdict:
        """Try a candidate. `originals` undoes anonymized names; `confirm` asks for repeats."""


@dataclass(frozen=True, kw_only=True)
class SignatureOracle:
    """Runs candidates on both sides, and compares their failures with the original's."""

    stages: ReductionStages
    bad: ProbeSide
    good: ProbeSide | None
    failure: Row
    """The original's attempt, with its log."""
    tries: int
    """How many passes in a row show that the failure is not there."""
    source: ModelSource
    outputs: list[str]
    """The names of the original model's outputs."""

    async def check(self, whole: Task, empty: Task, size: str) -> None:
        """Raise `Irreducible` unless the whole model fails alike, and the empty one does not."""
        shown, needless = await asyncio.gather(
            self.judge(whole, size), self.judge(empty, "0 nodes")
        )
        source = self.source
        if needless:
            raise Irreducible(f"{source} is not the cause: a model that does nothing fails alike.")
        if not shown:
            raise Irreducible(f"{source}, even when whole, does not show the fault: {shown.reason}")

    async def judge(
        self, model: Task, size: str, *, originals: Aliases = NO_ALIASES, confirm: bool = False
    ) -> Verdict:
        """A candidate counts if it fails alike on the bad side, and passes on the good one."""
        good, baseline = None, None
        if self.good and self._has_no_reference:
            good, reason = await self._passes(self.good, model, size, confirm)
            if reason:
                return Verdict(None, good, reason)
            baseline = good.chain.tasks[-1]
        bad, reason = await self._fails(model, size, baseline, originals, confirm)
        if self.good and not (reason or good):
            good, reason = await self._passes(self.good, model, size, confirm)
        return Verdict(bad, good, reason)

    @property
    def _has_no_reference(self) -> bool:
        """Whether wrong numbers are those that differ from the good side's."""
        return self.failure["status"] == Status.MISMATCH and self.bad.baseline is not None

    async def _passes(
        self, side: ProbeSide, model: Task, size: str, confirm: bool
    ) -> tuple[Result, str]:
        needed = max(self.tries, FIRM_PASSES * confirm)
        cell = self._probe(side, model, size)
        trials = await self._run(cell, lambda seen: len(seen) >= needed or any(map(_failed, seen)))
        result = self.stages.runner.results[cell]
        if len(trials) >= needed and not any(map(_failed, trials)):
            return result, ""
        return result, f"on the {side.name} side, {self.stages.describe(result)}"

    async def _fails(
        self, model: Task, size: str, baseline: Task | None, originals: Aliases, confirm: bool
    ) -> tuple[Result, str]:
        needed = CONFIRMING_FAILURES if confirm else 1
        cell = self._probe(self.bad, model, size, baseline)

        def alike(seen: list[Trial]) -> int:
            return sum(self._is_alike(trial, cell, model, originals) for trial in seen)

        def is_settled(seen: list[Trial]) -> bool:
            is_other = any(map(_failed, seen)) and not alike(seen)
            return is_other or alike(seen) >= needed or len(seen) >= needed * self.tries

        trials, result = await self._run(cell, is_settled), self.stages.runner.results[cell]
        if alike(trials) >= needed:
            return result, ""
        return result, f"on the {self.bad.name} side, {self.stages.describe(result)}"

    def _probe(self, side: ProbeSide, model: Task, size: str, baseline: Task | None = None) -> Cell:
        is_judged = bool(baseline or not self._has_no_reference)
        cell, chain = side.probe(self.source, model, size, baseline, is_judged=is_judged)
        self.stages.chains[cell] = chain
        return cell

    async def _run(self, cell: Cell, is_settled: Callable[[list[Trial]], bool]) -> list[Trial]:
        runner = self.stages.runner
        fresh = frozenset(task.stage for task in self.stages.chains[cell].tasks[1:])
        await runner.run(cell, fresh)
        while require_result(runner.results[cell]) and not is_settled(runner.trials(cell, fresh)):
            if not await runner.repeat(cell, fresh):
                break
        require_result(runner.results[cell])
        return runner.trials(cell, fresh)

    def _is_alike(self, trial: Trial, cell: Cell, model: Task, originals: Aliases) -> bool:
        """Whether a trial has the original's signature, once names are mapped back."""
        attempt, failure = trial.attempt, self.failure
        if not attempt.fault or (trial.stage, attempt.status) != (cell.target, failure["status"]):
            return False
        return attempt.fault.signature == failure["signature"] or any(
            self._signature(attempt, aliases) == failure["signature"]
            for aliases in self._alias_maps(cell, model, originals)
        )

    def _alias_maps(self, cell: Cell, model: Task, originals: Aliases) -> Iterator[Aliases]:
        """Yield the maps to try: where the original's output was named, a candidate's is."""
        yield originals
        outputs = self.stages.answer(self.stages.runner.results[cell], model.stage)["outputs"]
        for name in self.outputs:
            if _word(name).search(self.failure["message"]):
                yield {**originals, **dict.fromkeys(outputs, name)}

    def _signature(self, attempt: Attempt, aliases: Aliases) -> str | None:
        if not aliases:
            return None
        row = self.stages.db.row("attempts", uid=attempt.uid)
        log = _word(*aliases).sub(lambda match: aliases[match[0]], self.stages.log(attempt.uid))
        ending = Ending(log=log, exit_code=row["exit_code"], signal=row["signal"])
        fault = fault_for(attempt.status, ending, row["fail_if_log"])
        return fault.signature if fault else None


def _failed(trial: Trial) -> bool:
    return trial.attempt.fault is not None


def _word(*names: str) -> re.Pattern[str]:
    """Any of the names, but not within a longer one or a number."""
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(rf"(?<![\w.])(?:{choices})(?!\w|\.\w)")
