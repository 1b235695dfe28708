"""Whether a candidate counts: it fails alike on the bad side, and passes on the good one."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from matrix.bisection.failure_search import FIRM_PASSES
from matrix.db.read import Row
from matrix.diagnosis.reduce.models import ModelSource
from matrix.diagnosis.reduce.stages import ReductionStages, require_result
from matrix.executor.task import Chain, Task
from matrix.failures.judge import fault_for
from matrix.failures.status import Status
from matrix.records import Attempt, Cell, Result
from matrix.runner.history import Trial
from matrix.sandbox.launch import Ending
from matrix.steps._step import BASELINE

FIRM_FAILURES = 2
Aliases = Mapping[str, str]
NO_ALIASES: Aliases = {}


@dataclass(frozen=True)
class ProbeSide:
    name: str
    task: Task
    axes: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Verdict:
    bad: Result | None = None
    good: Result | None = None
    doubt: str = ""
    """Why the candidate does not count."""

    def __bool__(self) -> bool:
        return not self.doubt


@dataclass(frozen=True, kw_only=True)
class Oracle:
    tools: ReductionStages
    bad: ProbeSide
    good: ProbeSide | None
    failure: Row
    """The original's attempt, with its log."""
    tries: int
    """How many passes in a row show that the failure is not there."""
    source: ModelSource
    outputs: list[str]
    """The original's."""

    async def judge(
        self, model: Task, size: str, *, originals: Aliases = NO_ALIASES, firmly: bool = False
    ) -> Verdict:
        """`originals` are the names that were disguised. `firmly` is for the finished files."""
        good, baseline = None, None
        if self.good and self._has_no_reference:
            good, doubt = await self._passes(self.good, model, size, firmly)
            if doubt:
                return Verdict(None, good, doubt)
            baseline = good.chain.tasks[-1]
        bad, doubt = await self._fails(model, size, baseline, originals, firmly)
        if self.good and not (doubt or good):
            good, doubt = await self._passes(self.good, model, size, firmly)
        return Verdict(bad, good, doubt)

    @property
    def _has_no_reference(self) -> bool:
        """Wrong numbers are then those that differ from the good side's."""
        return self.failure["status"] == Status.MISMATCH and BASELINE in self.bad.task.inputs

    async def _passes(
        self, party: ProbeSide, model: Task, size: str, firmly: bool
    ) -> tuple[Result, str]:
        needed = max(self.tries, FIRM_PASSES * firmly)
        cell = self._probe(party, model, size)
        trials = await self._run(cell, lambda seen: len(seen) >= needed or any(map(_failed, seen)))
        result = self.tools.runner.results[cell]
        if len(trials) >= needed and not any(map(_failed, trials)):
            return result, ""
        return result, f"on the {party.name} side, {self.tools.described(result)}"

    async def _fails(
        self, model: Task, size: str, baseline: Task | None, originals: Aliases, firmly: bool
    ) -> tuple[Result, str]:
        needed = FIRM_FAILURES if firmly else 1
        cell = self._probe(self.bad, model, size, baseline)

        def alike(seen: list[Trial]) -> int:
            return sum(self._is_alike(trial, cell, model, originals) for trial in seen)

        def is_settled(seen: list[Trial]) -> bool:
            is_other = any(map(_failed, seen)) and not alike(seen)
            return is_other or alike(seen) >= needed or len(seen) >= needed * self.tries

        trials, result = await self._run(cell, is_settled), self.tools.runner.results[cell]
        if alike(trials) >= needed:
            return result, ""
        return result, f"on the {self.bad.name} side, {self.tools.described(result)}"

    def _probe(
        self, party: ProbeSide, model: Task, size: str, baseline: Task | None = None
    ) -> Cell:
        cell = Cell(party.task.stage, party.axes, candidate=f"{model.key} {party.name}")
        tasks = self.source.chain(party.task, model, f"{party.name} side, {size}", baseline)
        self.tools.chains[cell] = Chain((model, *tasks))
        return cell

    async def _run(self, cell: Cell, is_settled: Callable[[list[Trial]], bool]) -> list[Trial]:
        runner = self.tools.runner
        fresh = frozenset(task.stage for task in self.tools.chains[cell].tasks[1:])
        await runner.run(cell, fresh)
        while require_result(runner.results[cell]) and not is_settled(runner.trials(cell, fresh)):
            if not await runner.repeat(cell, fresh):
                break
        require_result(runner.results[cell])
        return runner.trials(cell, fresh)

    def _is_alike(self, trial: Trial, cell: Cell, model: Task, originals: Aliases) -> bool:
        """The very same signature, once the candidate's names are read as the original's."""
        attempt, failure = trial.attempt, self.failure
        if not attempt.fault or (trial.stage, attempt.status) != (cell.target, failure["status"]):
            return False
        return attempt.fault.signature == failure["signature"] or any(
            self._signature(attempt, aliases) == failure["signature"]
            for aliases in self._readings(cell, model, originals)
        )

    def _readings(self, cell: Cell, model: Task, originals: Aliases) -> Iterator[Aliases]:
        """A message that names an output of the original will name one of the candidate."""
        yield originals
        outputs = self.tools.answer(self.tools.runner.results[cell], model.stage)["outputs"]
        for name in self.outputs:
            if _word(name).search(self.failure["message"]):
                yield {**originals, **dict.fromkeys(outputs, name)}

    def _signature(self, attempt: Attempt, aliases: Aliases) -> str | None:
        if not aliases:
            return None
        row = self.tools.db.row("attempts", uid=attempt.uid)
        log = _word(*aliases).sub(lambda match: aliases[match[0]], self.tools.log(attempt.uid))
        ending = Ending(log=log, exit_code=row["exit_code"], signal=row["signal"])
        fault = fault_for(attempt.status, ending, row["fail_if_log"])
        return fault.signature if fault else None


def _failed(trial: Trial) -> bool:
    return trial.attempt.fault is not None


def _word(*names: str) -> re.Pattern[str]:
    """Any of the names, but not within a longer one or a number."""
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(rf"(?<![\w.])(?:{choices})(?!\w|\.\w)")
