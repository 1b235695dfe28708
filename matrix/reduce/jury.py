"""Whether a candidate counts: it fails alike on the bad side, and passes on the good one."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from matrix.db.read import Row
from matrix.inquiry.symptom import FIRM_PASSES
from matrix.lab.history import Trial
from matrix.plan.cells import Cell
from matrix.plan.keys import Chain, Work
from matrix.records import Attempt, Result
from matrix.reduce.source import Source
from matrix.reduce.toolbox import Toolbox, sound
from matrix.sandbox.launch import Ending
from matrix.steps._step import BASELINE
from matrix.verdicts.judge import explain
from matrix.verdicts.status import Status

FIRM_FAILURES = 2
Aliases = Mapping[str, str]
UNDISGUISED: Aliases = {}


@dataclass(frozen=True)
class Party:
    name: str
    work: Work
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
class Jury:
    tools: Toolbox
    bad: Party
    good: Party | None
    failure: Row
    """The original's attempt, with its log."""
    tries: int
    """How many passes in a row show that the failure is not there."""
    source: Source
    outputs: list[str]
    """The original's."""

    async def judge(
        self, model: Work, size: str, *, originals: Aliases = UNDISGUISED, firmly: bool = False
    ) -> Verdict:
        """`originals` are the names that were disguised. `firmly` is for the finished files."""
        good, baseline = None, None
        if self.good and self._has_no_reference:
            good, doubt = await self._passes(self.good, model, size, firmly)
            if doubt:
                return Verdict(None, good, doubt)
            baseline = good.chain.works[-1]
        bad, doubt = await self._fails(model, size, baseline, originals, firmly)
        if self.good and not (doubt or good):
            good, doubt = await self._passes(self.good, model, size, firmly)
        return Verdict(bad, good, doubt)

    @property
    def _has_no_reference(self) -> bool:
        """Wrong numbers are then those that differ from the good side's."""
        return self.failure["status"] == Status.MISMATCH and BASELINE in self.bad.work.inputs

    async def _passes(
        self, party: Party, model: Work, size: str, firmly: bool
    ) -> tuple[Result, str]:
        needed = max(self.tries, FIRM_PASSES * firmly)
        cell = self._probe(party, model, size)
        trials = await self._run(cell, lambda seen: len(seen) >= needed or any(map(_failed, seen)))
        result = self.tools.runner.results[cell]
        if len(trials) >= needed and not any(map(_failed, trials)):
            return result, ""
        return result, f"on the {party.name} side, {self.tools.described(result)}"

    async def _fails(
        self, model: Work, size: str, baseline: Work | None, originals: Aliases, firmly: bool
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

    def _probe(self, party: Party, model: Work, size: str, baseline: Work | None = None) -> Cell:
        cell = Cell(party.work.stage, party.axes, candidate=f"{model.key} {party.name}")
        works = self.source.chain(party.work, model, f"{party.name} side, {size}", baseline)
        self.tools.chains[cell] = Chain((model, *works))
        return cell

    async def _run(self, cell: Cell, is_settled: Callable[[list[Trial]], bool]) -> list[Trial]:
        runner = self.tools.runner
        fresh = frozenset(work.stage for work in self.tools.chains[cell].works[1:])
        await runner.run(cell, fresh)
        while sound(runner.results[cell]) and not is_settled(runner.trials(cell, fresh)):
            if not await runner.repeat(cell, fresh):
                break
        sound(runner.results[cell])
        return runner.trials(cell, fresh)

    def _is_alike(self, trial: Trial, cell: Cell, model: Work, originals: Aliases) -> bool:
        """The very same signature, once the candidate's names are read as the original's."""
        attempt, failure = trial.attempt, self.failure
        if not attempt.fault or (trial.stage, attempt.status) != (cell.target, failure["status"]):
            return False
        return attempt.fault.signature == failure["signature"] or any(
            self._signature(attempt, aliases) == failure["signature"]
            for aliases in self._readings(cell, model, originals)
        )

    def _readings(self, cell: Cell, model: Work, originals: Aliases) -> Iterator[Aliases]:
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
        fault = explain(attempt.status, ending, row["fail_if_log"])
        return fault.signature if fault else None


def _failed(trial: Trial) -> bool:
    return trial.attempt.fault is not None


def _word(*names: str) -> re.Pattern[str]:
    """Any of the names, but not within a longer one or a number."""
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(rf"(?<![\w.])(?:{choices})(?!\w|\.\w)")
