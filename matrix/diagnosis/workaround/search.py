"""Finds the switches that there are, searches them for cures, and ranks those."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from matrix.bisection.algorithms.cures import CureSearch, Effect
from matrix.bisection.algorithms.transitions import passes_needed
from matrix.bisection.failure_search import FIRM_PASSES
from matrix.db.read import Row
from matrix.diagnosis.workaround.candidates import Candidate, in_tiers, known_variables, offered
from matrix.diagnosis.workaround.oracle import (
    METRIC_SAMPLES,
    CureOracle,
    FailureOracle,
    MetricOracle,
    all_pass,
    in_turns,
    level_of,
)
from matrix.diagnosis.workaround.probes import Probe, ProbeRunner, StoredChain
from matrix.diagnosis.workaround.problem import Problem
from matrix.errors import Unresolvable
from matrix.formatting import error_line
from matrix.runner.history import Trial
from matrix.steps.switches import variables
from matrix.steps.switches._switch import Switch

logger = logging.getLogger(__name__)
MAX_WORKAROUNDS = 5
TIMED_TRIALS = 3
SURE_FAILURES, RATE_TRIALS = 5, 10
Cure = frozenset[Candidate]


class NoWorkaround(Exception):
    """Why no switch can be tried."""


@dataclass(frozen=True)
class Timing:
    """A cure's time against the good side's."""

    metric: str
    ratio: float
    """Of the medians."""
    span: tuple[float, float]
    """The lowest and the highest ratio of any two runs."""


@dataclass(frozen=True)
class Workaround:
    """A minimal set of switches that cures, with its time against the good side's."""

    cure: Cure
    passes: int
    timing: Timing | None


@dataclass(kw_only=True)
class WorkaroundSearch:
    """The search for one problem's workarounds. Call `prepare`, and then `run`."""

    problem: Problem
    probes: ProbeRunner
    bad: StoredChain
    good: StoredChain | None
    own: Sequence[Switch]
    """The user's variables."""
    events: Callable[[str], list[Row]]
    """What the start-up hook recorded in the attempt with this uid."""
    notes: list[str] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    _probed: dict[Cure, Probe] = field(default_factory=dict)

    @property
    def always_hooked(self) -> frozenset[str]:
        """The hook costs a little time and memory, so all sides of a metric must have it."""
        stage = self.probes.stage
        return frozenset([stage] if self.problem.metric and self._may_switch(stage) else [])

    async def prepare(self) -> CureOracle:
        """Run the bad side with no switch, to see that it is still bad and which it has."""
        makers = self.problem.reference_makers | self.bad.stand_ins
        stages = self._switchable(makers)
        probe = await self.probes.probe(self.bad, hooked=stages, discover=True)
        trials = await self.probes.trials(probe, self._shows_the_failure)
        if not trials:
            raise NoWorkaround("the bad side cannot be run again.")
        last = next((trial for trial in trials if trial.outcome), trials[-1])
        events = {stage: self.events(attempt.uid) for stage, attempt in last.path.items()}
        makers |= await self.probes.writers_of("reference.npz", probe, stages)
        stages = self._switchable(makers)
        self.candidates = sorted(
            dict.fromkeys(self._candidates(stages, events)), key=lambda c: not self._is_named(c)
        )
        self.notes += dict.fromkeys(self._gaps(stages, events))
        logger.info("%d switches in %s", len(self.candidates), ", ".join(stages))
        if self.problem.metric:
            return await self._metric_oracle(self.problem.metric)
        return self._failure_oracle(trials, last)

    async def run(self, oracle: CureOracle) -> list[Workaround]:
        """The workarounds, best first."""

        async def test(cure: Cure) -> Effect:
            try:
                self._probed[cure] = await self.probes.probe(
                    self.bad, cure, hooked=self.always_hooked
                )
            except Unresolvable:
                return Effect.OTHER_FAILURE
            return await oracle.effect(self._probed[cure])

        async def confirm(cure: Cure) -> bool:
            # A variable may be read by what the hook does not watch.
            patched = {c for c in cure if c.switch.tool != variables.NAME}
            return patched <= self._applied(cure) and await oracle.confirm(self._probed[cure])

        search = CureSearch(test=test, confirm=confirm, setting=lambda c: c.setting)
        cures = await search.run(
            in_tiers(self.candidates), [c for c in self.candidates if c.is_users]
        )
        cures = sorted(cures, key=self._rank)[:MAX_WORKAROUNDS]
        found = []
        for cure, timing in zip(cures, await self._timings(cures), strict=True):
            probe = self._probed[cure]
            # The trials that timing took may have shown that it is no cure after all.
            if all_pass(trials := self.probes.runner.trials(probe.cell, probe.fresh), 1):
                found.append(Workaround(cure, len(trials), timing))
        return sorted(found, key=lambda w: (self._rank(w.cure), w.timing.ratio if w.timing else 0))

    def tried(self) -> list[Candidate]:
        """The switches that reached their tool in some attempt."""
        reached = {candidate for cure in self._probed for candidate in self._applied(cure)}
        return [candidate for candidate in self.candidates if candidate in reached]

    @property
    def _known_rate(self) -> float | None:
        return self.problem.finding.get("rate") or self.problem.bad.cell["rate"] or None

    def _shows_the_failure(self, trials: list[Trial]) -> bool:
        """Whether these trials with no switch tell how surely it fails.

        A finding's search has told that. A cell may have failed once, by chance, and then any
        switch could seem to cure it.
        """
        failed = [trial for trial in trials if trial.outcome]
        if self.problem.metric or (failed and (self.problem.finding or self._known_rate)):
            return True
        if len(failed) == len(trials):
            return len(trials) >= SURE_FAILURES or trials[0].attempt.status.is_limit
        return len(trials) >= max(RATE_TRIALS, 2 * passes_needed(self._known_rate))

    def _may_switch(self, stage: str) -> bool:
        return not self.problem.is_judge(stage)

    def _switchable(self, makers: set[str]) -> list[str]:
        """The stages but for judges and what leads to the reference, which no switch may bend.

        If one of those fails by itself, no reference was made, and the chains end at it.
        """
        fixed = {
            other.stage
            for task in self.bad.tasks
            if task.stage in makers
            for other in (task, *task.upstream.values())
        }
        stages = [task.stage for task in self.bad.tasks]
        if self.probes.stage in fixed and self.problem.bad.was_refused:
            self.notes.append(f"{self.probes.stage} writes its own reference, so it got no switch.")
        elif self.probes.stage in fixed:
            kept, fixed = stages[: stages.index(self.probes.stage) + 1], set()
            if kept != stages:
                self.notes.append(
                    f"{kept[-1]} leads to the reference, so nothing after it was run."
                )
            self.bad, stages = _only(self.bad, kept), kept
            self.good = self.good and _only(self.good, kept)
        return [stage for stage in stages if self._may_switch(stage) and stage not in fixed]

    def _candidates(
        self, stages: Sequence[str], events: Mapping[str, list[Row]]
    ) -> Iterator[Candidate]:
        for task in (task for task in self.bad.tasks if task.stage in stages):
            if task.stage in events:
                yield from offered(task.stage, events[task.stage])
                yield from known_variables(task)
            yield from (Candidate(task.stage, switch, is_users=True) for switch in self.own)

    def _gaps(self, stages: Sequence[str], events: Mapping[str, list[Row]]) -> Iterator[str]:
        for stage in (stage for stage in stages if stage in events):
            if not events[stage]:
                yield f"No tool was seen in {stage}, which ran no Python with packages."
            for event in (event for event in events[stage] if event["event"] == "unsupported"):
                yield f"This release of {event['tool']} could not be switched: {event['reason']}"

    def _failure_oracle(self, trials: list[Trial], last: Trial) -> FailureOracle:
        original = self.problem.bad.failures[0]
        if not (fault := last.attempt.fault):
            raise NoWorkaround(
                f"the bad side now passes with no switch, {len(trials)} times of {len(trials)}. "
                "Run its job again, with --rerun."
            )
        if (last.stage, last.attempt.status) != (self.probes.stage, original["status"]):
            raise NoWorkaround(
                f"with no switch the bad side now ends otherwise ({last.attempt.status} at "
                f"{last.stage}): {error_line(fault.signature, fault.message)}"
            )
        rate = sum(bool(trial.outcome) for trial in trials) / len(trials)
        tries = passes_needed(self._known_rate or (rate if rate < 1 else None))
        return FailureOracle(
            probes=self.probes,
            failure=None if self.problem.varies else last.outcome,
            tries=tries,
            # Of many probes of a flaky failure, one may pass by luck.
            firm_tries=max(FIRM_PASSES, 2 * tries),
        )

    async def _metric_oracle(self, name: str) -> MetricOracle:
        assert self.good, "a metric has two sides"
        sides = [
            await self.probes.probe(chain, hooked=self.always_hooked)
            for chain in (self.good, self.bad)
        ]
        trials = await in_turns(self.probes, dict.fromkeys(sides, 0), METRIC_SAMPLES)
        good, bad = (level_of(own, self.probes.stage, name) for own in trials)
        if good is None or bad is None:
            raise NoWorkaround(f"the two sides do not both pass and give {name}.")
        change = self.problem.finding["metric"]
        gap = (change["after"] - change["before"]) * (-1 if self.problem.known_fix else 1)
        if (bad - good) / gap < 0.5:
            raise NoWorkaround(
                f"with no switch {name} is now {bad:.4g} against the good side's {good:.4g}, "
                "which is too close to tell a cure."
            )
        return MetricOracle(probes=self.probes, name=name, good=good, bad=bad)

    def _applied(self, cure: Cure) -> set[Candidate]:
        """Nothing tells what becomes of the user's own variable, so to be set is enough."""
        probe, found = self._probed[cure], set()
        for trial in self.probes.runner.trials(probe.cell, probe.fresh)[:1]:
            for stage, attempt in trial.path.items():
                events = self.events(attempt.uid)
                reached = {Switch(*e["switch"]) for e in events if e["event"] == "applied"}
                found |= {
                    c for c in cure if c.stage == stage and (c.is_users or c.switch in reached)
                }
        return found

    def _is_named(self, candidate: Candidate) -> bool:
        """Whether it turns off a pass that the error itself names."""
        messages = (failure["message"] for failure in self.problem.bad.failures[:1])
        return candidate.is_additive and any(candidate.switch.value in text for text in messages)

    def _rank(self, cure: Cure) -> tuple[int, int, bool]:
        """The narrowest and smallest first, and then one that the error names."""
        return max(c.breadth for c in cure), len(cure), not any(map(self._is_named, cure))

    async def _timings(self, cures: Sequence[Cure]) -> list[Timing | None]:
        """Each cure's time against the good side's. They all take turns."""
        if not (self.good and cures):
            return [None] * len(cures)
        hooked = {candidate.stage for cure in cures for candidate in cure} | self.always_hooked
        good = await self.probes.probe(self.good, hooked=hooked)
        # A failure's probes run side by side, so the trials that confirmed a cure are left out.
        skipped = 0 if self.problem.metric else FIRM_PASSES
        sides = {good: 0} | {self._probed[cure]: skipped for cure in cures}
        theirs, *ours = await in_turns(self.probes, sides, TIMED_TRIALS)
        stages = [task.stage for task in self.bad.tasks if self._may_switch(task.stage)]
        return [_timing(own, theirs, stages) for own in ours]


def _timing(ours: list[Trial], theirs: list[Trial], stages: list[str]) -> Timing | None:
    """Of the last latency in the chain, or else of the stages' seconds, if on one node."""
    every = [*ours, *theirs]
    stages = [stage for stage in stages if all(stage in trial.path for trial in every)]
    if len({trial.path[stage].node for trial in every for stage in stages}) != 1:
        return None
    if not (all_pass(ours, 1) and all_pass(theirs, 1)):
        return None
    for metric, summed in [*(("latency_ms", [s]) for s in reversed(stages)), ("seconds", stages)]:
        new, old = (
            [sum(trial.path[stage].metrics.get(metric, 0) for stage in summed) for trial in own]
            for own in (ours, theirs)
        )
        if all(new) and all(old):
            span = round(min(new) / max(old), 3), round(max(new) / min(old), 3)
            return Timing(metric, round(median(new) / median(old), 3), span)
    return None


def _only(chain: StoredChain, stages: Sequence[str]) -> StoredChain:
    return replace(chain, tasks=tuple(task for task in chain.tasks if task.stage in stages))
