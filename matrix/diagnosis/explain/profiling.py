"""Profiles both sides in rounds, and names the operators or functions that explain a metric."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from matrix.bisection.rounds import measurements
from matrix.db.read import Row
from matrix.diagnosis.explain.costs import CostComparison, Profile, Round
from matrix.diagnosis.explain.probes import ExplainProbes
from matrix.diagnosis.explain.question import Explanation, NoExplanation, Question
from matrix.diagnosis.session import require_result
from matrix.diagnosis.workaround.probes import StoredChain
from matrix.executor.task import Task
from matrix.formatting import count
from matrix.records import USAGE, Attempt
from matrix.steps.instruments.names import CPU, HELD, OPERATORS, PEAK, WALL

MOST_ROUNDS = 30
OF_THE_GAP = 0.05
"""The least part of the finding's own difference that a suspect must account for."""
OPERATORS_OF_THE_GAP = 0.25
"""If all the operators that stand out account for less, the difference lies outside the model."""
WHAT = {
    OPERATORS: "time by operator",
    WALL: "time by function",
    CPU: "CPU time by function",
    HELD: "memory that each function keeps",
    PEAK: "peak memory by function",
}


@dataclass(frozen=True, kw_only=True)
class Profiling:
    """The ways to explain a difference in time or memory."""

    question: Question
    probes: ExplainProbes
    sides: Sequence[StoredChain]
    """The earlier, and the later."""

    async def operators(self) -> Explanation:
        """By the profilers of the runtimes, in milliseconds for one run of a model."""
        metric, gap = self.question.metric, abs(self.question.gap)
        compared = await self._compare(OPERATORS, "operators", Profile.of_operators, 0)
        moved = abs(compared.difference(compared.clear(compared.sign)))
        if metric in USAGE:
            moved *= max(profile.runs for profile in compared.rounds[0]) / 1000
        # Nothing tells how many runs a script's own metric covers.
        if (metric in USAGE or metric == "latency_ms") and moved < OPERATORS_OF_THE_GAP * gap:
            raise NoExplanation(
                f"the operators that differ account for only {moved / gap:.0%} of the difference."
            )
        return self._answer(compared, compared.operators, "ms")

    async def time(self) -> Explanation:
        """By cProfile, in seconds of the whole stage."""
        metric = self.question.metric
        is_whole = metric in USAGE or not metric
        read = partial(Profile.of_functions, with_imports=is_whole)
        least = OF_THE_GAP * abs(self.question.gap) * (metric in USAGE)
        clock = CPU if metric == "cpu_seconds" else WALL
        compared = await self._compare(clock, "functions", read, least)
        if not is_whole:
            self.probes.note(f"The profile is of the whole stage but its imports, not of {metric}.")
        return self._answer(compared, compared.functions, "s")

    async def memory(self, clock: str) -> Explanation:
        """By the changes of resident memory during each function, in MB."""
        gap = abs(self.question.gap) * (self.question.metric == "peak_mb")
        read = partial(Profile.of_functions, with_imports=True)
        compared = await self._compare(clock, "functions", read, OF_THE_GAP * gap)
        moved = abs(compared.difference(compared.clear(compared.sign)))
        # What one function takes and another frees, time after time, adds up to far more.
        if clock == HELD and gap and not gap / 2 <= moved <= gap * 3 / 2:
            raise NoExplanation("the memory that functions keep does not account for the peak.")
        return self._answer(compared, compared.functions, "MB")

    def _answer(
        self, compared: CostComparison, rows: Callable[[int], list[Row]], unit: str
    ) -> Explanation:
        total = compared.total
        return Explanation(
            suspects=rows(compared.sign),
            offsets=rows(-compared.sign),
            unit=unit,
            sides=[side.name for side in self.sides],
            total={"before": float(f"{total.baseline:.4g}"), "after": float(f"{total.value:.4g}")},
            kernels=compared.kernels(),
            rounds=len(compared.rounds),
        )

    async def _compare(
        self, instrument: str, event: str, read: Callable[[list[Row]], Profile], least: float
    ) -> CostComparison:
        """As few rounds as settle it. Raises `NoExplanation` if nothing stands out."""
        probes, what = self.probes, WHAT[instrument]
        probes.tried.append(what)
        tasks = [probes.instrumented(side.tasks[-1], instrument, side.name) for side in self.sides]
        rounds: list[Round] = []
        while True:
            with probes.session.progress.searching(what, f"round {len(rounds) + 1}"):
                attempts = await self._round(tasks, len(rounds))
            before, after = (probes.events(attempt, event) for attempt in attempts)
            if not (before and after):
                raise NoExplanation(self._unseen(instrument, attempts[bool(before)]))
            if attempts[0].node != attempts[1].node:
                probes.note("The sides ran on different nodes, so the figures compare those too.")
            rounds.append((read(before), read(after)))
            compared = CostComparison(rounds, self._sign(rounds), least)
            if compared.is_settled or len(rounds) == MOST_ROUNDS:
                break
        if not compared.clear(compared.sign):
            raise NoExplanation(
                f"in {count(len(rounds), 'round')} of {what}, none accounts for a tenth of the "
                f"difference, clear of the noise. All together went from "
                f"{compared.total.baseline:.3g} to {compared.total.value:.3g}."
            )
        return compared

    def _sign(self, rounds: Sequence[Round]) -> int:
        """A cost that the finding is about gives the direction. Otherwise the profiles do."""
        gap = self.question.gap
        if not self.question.is_cost:
            total = CostComparison(rounds, 1).total
            gap = total.value - total.baseline
        return 1 if gap >= 0 else -1

    async def _round(self, tasks: Sequence[Task], number: int) -> list[Attempt]:
        """Each side's attempt of this number, made in an order that is drawn anew each time."""
        runner, found = self.probes.runner, {}
        for at in random.sample(range(len(tasks)), len(tasks)):
            task, stage = tasks[at], tasks[at].stage
            await self.probes.run(task, self.sides[at])
            cell = self.probes.cell(task, self.sides[at])
            if len(measurements(runner, cell, [stage])) <= number:
                await runner.repeat(cell, frozenset([stage]))
            if len(made := measurements(runner, cell, [stage])) <= number:
                raise self.probes.failure(task, require_result(runner.results[cell]))
            found[at] = made[number][stage]
        return [found[at] for at in sorted(found)]

    def _unseen(self, instrument: str, attempt: Attempt) -> str:
        stage = self.question.stage
        if not self.probes.events(attempt, "started"):
            return f"{stage} runs no Python of its own environment, so nothing can be profiled."
        if instrument == OPERATORS:
            return f"{stage} runs no model in a runtime whose profiler can be read."
        return f"the Python of {stage} ends without writing its profile."
