"""Whether a candidate of a metric finding counts: the two sides keep their ratio on it."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import log
from statistics import median

from matrix.bisection.algorithms.ratios import MetricVerdict, Pair, compare_pairs, fewest_rounds
from matrix.bisection.rounds import MAX_FAILED_ROUNDS, is_noisy, measurements, run_round
from matrix.db.read import Row
from matrix.diagnosis.reduce.models import ModelSource
from matrix.diagnosis.reduce.oracle import NO_ALIASES, Aliases, ProbeSide, Verdict
from matrix.diagnosis.reduce.stages import Irreducible, ReductionStages
from matrix.diagnosis.session import require_result
from matrix.executor.task import Task
from matrix.records import Cell

KEPT = 0.8
"""The share of the ratio's logarithm that a candidate must keep."""
CONFIRMED = 0.6
"""The same for the finished files, which are measured anew, and so with no luck on their side."""
LEAST_SHARE = 0.02
"""Of the whole difference. Below that, the overheads of a tiny model can have any ratio."""
YES, NO = 3, 2
"""How many rounds accept a candidate, unless so many have refused it before."""
MOST_ROUNDS = 20


@dataclass(kw_only=True)
class RatioOracle:
    """Measures candidates on both sides in turn, and compares them with the finding's step."""

    stages: ReductionStages
    bad: ProbeSide
    good: ProbeSide
    metric: Row
    """The finding's. Its `before` is the good side."""
    source: ModelSource
    _overhead: float = 0
    """The difference that a model which does nothing shows."""
    _difference: float = 0
    """What the whole model adds to that."""
    _log_ratio: float | None = None
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def check(self, whole: Task, empty: Task, size: str) -> None:
        """Raise `Irreducible` unless the whole model has the step, and the empty one has not."""
        pairs, verdict = await self._measure(whole, size, lambda seen: len(seen) >= YES + NO)
        before, after = self.metric["before"], self.metric["after"]
        stated, shown = _log_ratio([(before, after)]), _log_ratio(pairs)
        difference = _difference(pairs)
        share = shown / stated if stated and shown is not None else difference / (after - before)
        if not verdict or share < 1 / 2:
            reason = verdict.reason or self._levels(pairs)
            raise Irreducible(f"{self.source}, even when whole, does not show the step: {reason}")
        self._log_ratio = min(stated, shown, key=abs) if stated and shown else None
        pairs, _ = await self._measure(empty, "0 nodes", lambda seen: len(seen) >= YES + NO)
        self._overhead = _difference(pairs)
        self._difference = difference - self._overhead
        if self._difference / difference < 1 / 2:
            raise Irreducible(
                f"{self.source} is not the cause: with a model that does nothing, "
                f"{self._levels(pairs)}."
            )

    async def judge(
        self, model: Task, size: str, *, originals: Aliases = NO_ALIASES, confirm: bool = False
    ) -> Verdict:
        """A candidate counts if it keeps the ratio, and some of the difference."""

        def is_screened(seen: Sequence[Pair]) -> bool:
            kept = sum(self._keeps([pair], KEPT) for pair in seen)
            return kept >= YES or len(seen) - kept >= NO

        def is_confirmed(seen: Sequence[Pair]) -> bool:
            is_clear = compare_pairs(seen).verdict in (MetricVerdict.HIGHER, MetricVerdict.LOWER)
            return is_clear and self._keeps(seen, CONFIRMED)

        pairs, verdict = await self._measure(model, size, is_confirmed if confirm else is_screened)
        if not verdict:
            return verdict
        counts = is_confirmed(pairs) if confirm else self._keeps(pairs, KEPT)
        if not (counts and (confirm or sum(self._keeps([p], KEPT) for p in pairs) >= YES)):
            return replace(verdict, reason=self._levels(pairs))
        return replace(verdict, weight=self._share(pairs), metric=compare_pairs(pairs))

    def _keeps(self, pairs: Sequence[Pair], kept: float) -> bool:
        share, shown = self._share(pairs), _log_ratio(pairs)
        if not self._log_ratio:  # A metric that reaches zero has no ratio.
            return share >= 1 / 2
        has_ratio = shown is None or shown / self._log_ratio >= kept
        return has_ratio and share >= LEAST_SHARE * kept / KEPT

    def _share(self, pairs: Sequence[Pair]) -> float:
        return (_difference(pairs) - self._overhead) / self._difference

    def _levels(self, pairs: Sequence[Pair]) -> str:
        found = compare_pairs(pairs)
        return f"{self.metric['name']} goes from {found.baseline:.4g} to {found.value:.4g}"

    async def _measure(
        self, model: Task, size: str, is_settled: Callable[[Sequence[Pair]], bool]
    ) -> tuple[list[Pair], Verdict]:
        """The first rounds that settle it. Stored ones come first, so a repeat executes nothing."""
        runner, cells = (
            self.stages.runner,
            [self._probe(side, model, size) for side in (self.good, self.bad)],
        )
        stage = self.bad.task.stage
        fresh, name = frozenset([stage]), self.metric["name"].removeprefix(f"{stage}.")

        def numbers(cell: Cell) -> list[float]:
            attempts = (m[stage] for m in measurements(runner, cell, fresh))
            return [attempt.metrics[name] for attempt in attempts if name in attempt.metrics]

        pairs: list[Pair] = []
        failed = 0
        async with self._turn:
            for cell in cells:
                require_result(await runner.run(cell))
            while not (pairs and is_settled(pairs)) and len(pairs) < MOST_ROUNDS:
                stored = list(zip(*map(numbers, cells), strict=False))
                if len(stored) > len(pairs):
                    pairs.append(stored[len(pairs)])
                elif len(pairs) > 1 and len(set(pairs)) == 1 and not is_noisy(name):
                    pairs = pairs[:1] * max(len(pairs) + 1, fewest_rounds())
                elif not pairs or failed >= MAX_FAILED_ROUNDS:
                    break
                else:
                    done = await run_round(runner, cells, fresh=fresh, stages=fresh)
                    failed += len(done) < 2 or min(len(numbers(c)) for c in cells) <= len(pairs)
        good, bad = (require_result(runner.results[cell]) for cell in cells)
        if pairs and failed < MAX_FAILED_ROUNDS:
            return pairs, Verdict(bad, good)
        side, result = (self.good, good) if good.fault or not numbers(cells[0]) else (self.bad, bad)
        how = self.stages.describe(result) + f", with no {name}" * (not result.fault)
        return [], Verdict(bad, good, f"on the {side.name} side, {how}")

    def _probe(self, side: ProbeSide, model: Task, size: str) -> Cell:
        """A judge's figure is measured against the recorded values, on both sides alike."""
        side = replace(side, judge=self.bad.judge or self.good.judge)
        cell, chain = side.probe(self.source, model, size, None, is_judged=True)
        self.stages.chains[cell] = chain
        return cell


def _difference(pairs: Sequence[Pair]) -> float:
    return median(bad - good for good, bad in pairs) if pairs else 0


def _log_ratio(pairs: Sequence[Pair]) -> float | None:
    is_positive = pairs and all(min(pair) > 0 for pair in pairs)
    return median(log(bad / good) for good, bad in pairs) if is_positive else None
