"""Every attempt of each key, stored or new, and what they add up to for a cell."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from matrix.db.store import Store
from matrix.executor.task import Chain, Task, is_judge
from matrix.failures.status import Failure, Outcome, Status
from matrix.records import Attempt, Cell, Origin, Result

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """One way through a cell's stages, by the attempt at which it ended."""

    stage: str
    attempt: Attempt
    own: frozenset[str]
    """The uids of its attempts that no other trial of the cell may count."""
    run: int | None
    """The run that executed all of those, if one did."""
    path: Mapping[str, Attempt]
    """Its attempt of each of the stages that are counted."""

    @property
    def outcome(self) -> Outcome:
        """The failure, or None for a pass."""
        return Failure(self.stage, self.attempt.fault.signature) if self.attempt.fault else None


@dataclass(frozen=True)
class Reversal:
    """A key whose attempts of later runs all end otherwise than its earlier ones."""

    earlier: list[Attempt]
    later: list[Attempt]

    @property
    def signature(self) -> str | None:
        """How it ends now. None is a pass."""
        return _signature(self.later[-1])


class AttemptHistory:
    """The attempts of each key, read from the store on first use, and the results they give."""

    def __init__(self, store: Store, *, rerun: bool) -> None:
        self.rerun = rerun
        self._renewed: set[str] = set()
        """The keys to whose stored attempts this run has added."""
        self._store = store
        self._attempts: dict[str, list[Attempt]] = {}
        self._judged: dict[str, str] = {}
        """For the key of each judge that has been met, the key of what it judges."""
        self.reused: set[str] = set()
        self.added = 0
        self.passed_on: defaultdict[str, set[str | None]] = defaultdict(set)
        """The nodes on which each stage has been seen to pass."""

    def of(self, key: str) -> list[Attempt]:
        """The attempts that count, oldest first."""
        if key not in self._attempts:
            self._attempts[key] = [a for a in self._store.attempts(key) if a.status.is_reusable]
        attempts = self._attempts[key]
        if len(attempts) < 2:
            return attempts
        # A limit that was hit in a crowd is void once the stage has done otherwise alone.
        alone = {a.status for a in attempts if a.alone and a.status.is_evidence}
        void = {a.status for a in attempts if a.status.is_limit and alone and a.status not in alone}
        return [a for a in attempts if a.alone or a.status not in void]

    def add(self, attempt: Attempt) -> None:
        """Count a new attempt, whose key has been looked up with `of`."""
        self._attempts[attempt.key].append(attempt)
        self.added += 1
        if self._attempts[attempt.key][0].run != attempt.run:
            self._renewed.add(attempt.key)

    def reversals(self) -> Iterator[Reversal]:
        """The keys that this run has tried again, and that no longer end as they used to."""
        for key in sorted(self._renewed):
            attempts = [attempt for attempt in self.of(key) if attempt.status.is_evidence]
            for at in range(1, len(attempts)):
                was, now = ({*map(_signature, part)} for part in (attempts[:at], attempts[at:]))
                is_clear = was.isdisjoint(now) and (len(now) == 1 or was == {None})
                if is_clear and attempts[at - 1].run != attempts[at].run:
                    yield Reversal(attempts[:at], attempts[at:])
                    break

    def intermittent_signatures(self) -> set[str | None]:
        """The failures that have come and gone on one key within one run."""
        seen = defaultdict(set)
        for key in self._attempts:
            for attempt in self.of(key):
                if attempt.status.is_evidence:
                    seen[key, attempt.run].add(_signature(attempt))
        return {s for found in seen.values() if None in found for s in found if s is not None}

    def outdate(self, attempts: Iterable[Attempt]) -> None:
        """Stop counting these attempts, and all that read their outputs, in later runs too."""
        # A verdict follows from the outputs, so it is they that are outdated.
        uids = [
            a.lineage[self._judged[a.key]] if a.key in self._judged else a.uid for a in attempts
        ]
        gone = set(self._store.outdate(uids))
        self.reused -= gone
        self.added += 1
        for key, known in self._attempts.items():
            self._attempts[key] = [attempt for attempt in known if attempt.uid not in gone]

    def has_passed(self, key: str) -> bool:
        """Whether any attempt of the key that counts has passed."""
        return any(attempt.status is Status.PASS for attempt in self.of(key))

    def trials(self, chain: Chain, fresh: Collection[str]) -> list[Trial]:
        """Runs of the cell that share no attempt of the `fresh` stages."""
        stages = {task.key: task.stage for task in chain.tasks if task.stage in fresh}
        verdicts = {task.key: self._verdicts(task) for task in chain.tasks if task.judged}
        trials: list[Trial] = []
        counted: set[str] = set()
        by_uid = {attempt.uid: attempt for task in chain.tasks for attempt in self.of(task.key)}
        for found in verdicts.values():
            by_uid |= {uid: by_uid[uid].judged_by(found[uid]) for uid in found if uid in by_uid}
        endings = self._endings(chain, verdicts)
        for task, attempt in sorted(endings, key=lambda ending: ending[1].started_at):
            path = {**attempt.lineage, task.key: attempt.uid}
            own = frozenset(uid for key, uid in path.items() if key in stages)
            # The stray failure of a stage that every side shares says nothing about any of them.
            is_stray = not own and attempt.fault and self.has_passed(task.key)
            if not is_stray and counted.isdisjoint(own):
                counted |= own
                by_stage = {stages[by_uid[uid].key]: by_uid[uid] for uid in own if uid in by_uid}
                if task.judged and (seen := by_uid.get(path[task.judged.key])):
                    # What a run has seen is when the outputs were made, not when they were judged.
                    attempt = replace(attempt, run=seen.run, node=seen.node, alone=seen.alone)
                made = (one for stage, one in by_stage.items() if not is_judge(stage))
                run = attempt.run if all(one.run == attempt.run for one in made) else None
                trials.append(Trial((task.judged or task).stage, attempt, own, run, by_stage))
        return trials

    def _verdicts(self, judge: Task) -> dict[str, Attempt]:
        """A judge's latest attempt on each attempt that it has judged, by the latter's uid."""
        assert judge.judged
        return {attempt.lineage[judge.judged.key]: attempt for attempt in self.of(judge.key)}

    def _endings(
        self, chain: Chain, verdicts: Mapping[str, Mapping[str, Attempt]]
    ) -> Iterator[tuple[Task, Attempt]]:
        """The attempts at which a way through the chain ended, having passed its earlier judges."""
        passed: dict[str, set[str]] = {}
        for task in chain.tasks:
            is_last = task is chain.tasks[-1] and not chain.blocker
            for attempt in self.of(task.key):
                is_reached = all(
                    attempt.lineage[k] in passed[k] for k in passed if k in attempt.lineage
                )
                if is_reached and (is_last or attempt.status is not Status.PASS):
                    yield task, attempt
            if task.judged:
                passed[task.judged.key] = {u for u, a in verdicts[task.key].items() if not a.fault}

    def result(self, cell: Cell, chain: Chain, origin: Origin) -> Result | None:
        """The cell's result, or None while a stage that it reaches has no attempt."""
        deciding: dict[str, Attempt] = {}
        verdicts: dict[str, Attempt] = {}
        result = partial(
            Result, cell=cell, origin=origin, attempts=deciding, verdicts=verdicts, chain=chain
        )
        for task in chain.tasks:
            if not (attempts := self.of(task.key)):
                return None
            for old in attempts:
                if old.run != self._store.run and old.uid not in self.reused:
                    logger.info("reusing %s: %s in run %d", task.label, old.status, old.run)
                    self.reused.add(old.uid)
            attempt, rate = _deciding_attempt(self._unless_rerun_in_vain(attempts))
            stage = (task.judged or task).stage
            if task.judged and stage in deciding:
                self._judged[task.key], verdicts[stage] = task.judged.key, attempt
                uid = attempt.lineage[task.judged.key]
                refused = (a for a in self.of(task.judged.key) if attempt.fault and a.uid == uid)
                deciding[stage] = next(refused, deciding[stage]).judged_by(attempt)
            else:
                deciding[stage] = attempt
            if attempt.fault:
                status = attempt.status if rate is None else Status.FLAKY
                return result(status=status, stage=stage, fault=attempt.fault, rate=rate)
            self.passed_on[task.stage].add(attempt.node)
        if blocker := chain.blocker:
            return result(status=blocker.status, stage=blocker.stage, fault=blocker.fault)
        return result(status=Status.PASS, stage=cell.target, fault=None)

    def _unless_rerun_in_vain(self, attempts: list[Attempt]) -> list[Attempt]:
        """The attempts to judge by. A rerun that met a fault must not get the old result."""
        own = [attempt for attempt in attempts if self.rerun and attempt.run == self._store.run]
        return own if own and not any(attempt.status.is_reusable for attempt in own) else attempts


def _signature(attempt: Attempt) -> str | None:
    return attempt.fault.signature if attempt.fault else None


def _deciding_attempt(attempts: Sequence[Attempt]) -> tuple[Attempt, float | None]:
    """The latest attempt with the usual failure, or else the latest; and the rate, if flaky."""
    if len(attempts) == 1:
        return attempts[0], None
    evidence = [attempt for attempt in attempts if attempt.status.is_evidence] or attempts
    failed = [(a.fault.signature, a) for a in evidence if a.fault and a.status.is_failure]
    if not failed:
        return evidence[-1], None
    usual = Counter(signature for signature, _ in failed).most_common(1)[0][0]
    return dict(failed)[usual], len(failed) / len(evidence) if len(failed) < len(evidence) else None
