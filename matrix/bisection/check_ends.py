"""Checks that the ends of a bisection behave as the user says."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from matrix.bisection.algorithms.transitions import RUNS_TO_RECUR
from matrix.bisection.context import SearchContext
from matrix.bisection.failure_search import FailureSymptom, evidence
from matrix.bisection.line import Symptom
from matrix.bisection.metric_search import MetricSearch, MetricSymptom
from matrix.failures.status import Outcome
from matrix.formatting import error_line
from matrix.records import Cell, Result
from matrix.runner.planner import compares


class NoAnswer(Exception):
    """Why a bisection has nothing to search."""


@dataclass(frozen=True)
class Ends:
    """A bisection's good and bad cells, and the stages that a repeat runs again."""

    good: Cell | None
    bad: Cell
    fresh: frozenset[str]


async def check_ends(context: SearchContext, pairs: Sequence[Ends]) -> list[Ends]:
    """The pairs whose bad end fails and whose good end does not fail alike."""

    def outcomes(cell: Cell | None, pair: Ends) -> list[Outcome]:
        return [trial.outcome for trial in evidence(context, cell, pair.fresh)] if cell else [None]

    def holds(pair: Ends) -> bool:
        good, failures = outcomes(pair.good, pair), set(filter(None, outcomes(pair.bad, pair)))
        return None in good and bool(failures.difference(good))

    ends = [(cell, pair) for pair in pairs for cell in (pair.good, pair.bad) if cell]
    await asyncio.gather(*(context.runner.run(cell, pair.fresh, swept=True) for cell, pair in ends))
    await asyncio.gather(*(_see_together(context, pair) for pair in pairs if holds(pair)))
    await context.outside.check()
    # A bad end may have passed by luck, and a good end may have met a stray failure.
    max_runs = max(3, ceil(RUNS_TO_RECUR / len(pairs)))
    for _ in range(max_runs):
        if any(map(holds, pairs)):
            break
        again = []
        for pair in pairs:
            good, bad = outcomes(pair.good, pair), outcomes(pair.bad, pair)
            if pair.good and len(good) == 1 and good[0] and good[0] not in bad:
                again.append(context.runner.repeat(pair.good, pair.fresh))
            elif None in good and bad and not any(bad) and len(bad) < max_runs:
                again.append(context.runner.repeat(pair.bad, pair.fresh))
        await asyncio.gather(*again)
    if valid := list(filter(holds, pairs)):
        return valid
    pair = pairs[-1]
    raise NoAnswer(_why_not(context, pair, outcomes(pair.good, pair), outcomes(pair.bad, pair)))


async def _see_together(context: SearchContext, pair: Ends) -> None:
    """Run stored ends again if no run saw both: they may differ only by an outside change."""
    ends = filter(None, (pair.good, pair.bad))
    runs = {cell: {t.run for t in evidence(context, cell, pair.fresh)} for cell in ends}
    if pair.good and not runs[pair.good] & runs[pair.bad] - {None}:
        stored = [cell for cell in runs if context.log.run not in runs[cell]]
        await asyncio.gather(*(context.runner.repeat(c, pair.fresh, execute=True) for c in stored))


async def symptom_of(context: SearchContext, pair: Ends, metric: str | None) -> Symptom:
    """What marks the bad end, for a search through changes that have no order."""
    assert pair.good, "only a search between two ends needs it"
    if metric:
        search = MetricSearch.of(context, metric, pair.bad.target)
        outcome = await search.between(pair.good, pair.bad, pair.fresh)
        for step in outcome.seen.steps():
            return MetricSymptom(search, pair.fresh, pair.good, pair.bad, step, outcome.is_constant)
        figures = outcome.describe(metric, "the good end", "the bad end")
        raise NoAnswer(" ".join(filter(None, [no_step(context, pair, metric), figures])))
    bad, fresh = pair.bad, pair.fresh
    while len(evidence(context, bad, fresh)) < 3 and await context.runner.repeat(bad, fresh):
        if context.runner.trials(bad, fresh)[-1] not in evidence(context, bad, fresh):
            break
    trials = evidence(context, bad, fresh)
    outcomes = [trial.outcome for trial in trials]
    if not (failure := max(filter(None, outcomes), key=outcomes.count, default=None)):
        raise NoAnswer("the bad end no longer fails.")
    since = trials[outcomes.index(failure)].attempt.run
    rate = outcomes.count(failure) / len(outcomes)
    return FailureSymptom(context, fresh, failure, rate=rate if rate < 1 else None, since=since)


def no_step(context: SearchContext, pair: Ends, metric: str) -> str:
    """The reason why no step in a metric was found between the ends."""
    search = MetricSearch.of(context, metric, pair.bad.target)
    for name, cell in (("good", pair.good), ("bad", pair.bad)):
        if cell and not search.attempts(cell):
            reason = _why_no_metric(context.runner.results[cell], search)
            return f"the {name} end gives no metric {metric}: {reason}"
    return f"no step in {metric} was found between the ends."


def _why_no_metric(result: Result, search: MetricSearch) -> str:
    if result.fault:
        return f"{error_line(result.fault.signature, result.fault.message)}."
    if search.name == "max_error" and compares(search.context.job.stages[search.stage]):
        return (
            "it has no reference. Give --reference, or leave --metric out and "
            "bisect a mismatch with a tighter --rtol and --atol."
        )
    return f"it has {', '.join(result.metrics)}."


def _why_not(context: SearchContext, pair: Ends, good: list[Outcome], bad: list[Outcome]) -> str:
    for name, cell, outcomes in (("good", pair.good, good), ("bad", pair.bad, bad)):
        if cell and not outcomes:
            result = context.runner.results[cell]
            reason = result.fault.message if result.fault else ""
            return f"the {name} end cannot be tested ({result.status}): {reason}"
    failure = next(filter(None, good), None)
    fault = pair.good and context.runner.results[pair.good].fault
    message = error_line(fault.signature, fault.message) if fault else ""
    if not any(bad):
        swapped = f", and the good end fails: {message}. Swap --good and --bad?" if failure else "."
        return f"the bad end passes, in {len(bad)} of {len(bad)} runs{swapped}"
    if None in good or None in bad:
        rates = (f"{sum(map(bool, runs))} of {len(runs)}" for runs in (good, bad))
        return "the test is flaky: the good end failed {} runs, and the bad end {}: {}".format(
            *rates, message
        )
    how = "too, in the same way" if failure in bad else "too, in another way"
    return f"the good end fails {how}: {message}"
