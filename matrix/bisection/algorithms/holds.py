"""What the searches for the newest and the oldest set answer, and how they confirm it."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import islice

from matrix.bisection.algorithms.set_trials import (
    SetTrials,
    StagePackage,
    Untestable,
    VersionSet,
    changed,
)
from matrix.bisection.algorithms.transitions import RUNS_TO_RECUR
from matrix.failures.status import Failure

PASSES_FOR_ANSWER = 3
FAILURES_FOR_PROOF = 7
"""Of a release or those beyond it, in whichever sets. At least two are of the proof itself."""
REPEATS_OF_ODD = 3
MAX_UNTESTABLE_SKIPPED = 4
MAX_ODD_FAILURES_REPEATED = 3
MAX_SEARCHES = 20


class Unsettled(Exception):
    """The runs contradict each other so often that no answer can be confirmed."""


class HoldReason(StrEnum):
    """Why a package cannot go further."""

    FAILS = "fails"
    CONFLICT = "conflict"
    UNTESTABLE = "untestable"


@dataclass(frozen=True, kw_only=True)
class ProvedBreak:
    """A release that fails, with the set in which it was run."""

    release: str
    versions: VersionSet
    failure: Failure
    along: Sequence[StagePackage] = ()
    """The packages that had to move with it, and may share the blame."""
    skipped: Sequence[str] = ()
    """The releases before it that could not be tested."""
    partner: StagePackage | None = None
    """Another package, without whose upgrade it passed."""


@dataclass(frozen=True, kw_only=True)
class Hold:
    """Why a package cannot be moved to its next release, which for a bound is the one before."""

    package: StagePackage
    releases: Sequence[str]
    """Those that it did not reach, the nearest first."""
    reason: HoldReason
    by: Sequence[StagePackage] = ()
    """Held packages that it would take along. Without any, a conflict is the resolver's."""
    untestable: Untestable | None = None
    proof: ProvedBreak | None = None

    @property
    def next(self) -> str:
        """The nearest release that it did not reach."""
        return self.releases[0]


@dataclass(frozen=True)
class PassingSet:
    """A set of versions that passed, and why each package that has further releases is held."""

    versions: VersionSet
    holds: Sequence[Hold]


async def settled(
    trials: SetTrials, start: VersionSet, search: Callable[[], Awaitable[PassingSet]]
) -> PassingSet:
    """Search until repeats bear the answer out, and show no failure that comes and goes anew."""
    await trials.learn(start)
    for _ in range(MAX_SEARCHES):
        answer = await search()
        is_confirmed = await _confirm(trials, answer)
        if not await trials.learn(start) and is_confirmed:
            return answer
    raise Unsettled


async def _confirm(trials: SetTrials, answer: PassingSet) -> bool:
    # A failure without any release that is held back may have been a flaky one.
    odd = (s for s, _ in trials.failures() if not any(_has(s, hold) for hold in answer.holds))
    repeats = [
        *((h.proof.versions, _failures_needed(trials, h)) for h in answer.holds if h.proof),
        *((versions, REPEATS_OF_ODD) for versions in islice(odd, MAX_ODD_FAILURES_REPEATED)),
    ]
    passed, *failed = await asyncio.gather(
        trials.outcome(answer.versions, passes=PASSES_FOR_ANSWER),
        *(trials.outcome(versions, failures=count) for versions, count in repeats),
    )
    # A set that fails in two ways hints at a flaky test, which the answer would show as well.
    if (
        passed is None
        and not trials.noise
        and any(len({*trials.seen(versions)}) > 1 for versions, _ in repeats)
    ):
        passed = await trials.outcome(answer.versions, passes=RUNS_TO_RECUR)
    return passed is None and None not in failed


def _has(versions: VersionSet, hold: Hold) -> bool:
    return versions.get(hold.package) in hold.releases


def _failures_needed(trials: SetTrials, hold: Hold) -> int:
    """How often a proof must fail. Other sets bear it out, but less so if one of them passed."""
    assert hold.proof
    others = [(s, f) for s, f in trials.failures() if _has(s, hold) and s != hold.proof.versions]
    alike = sum(failure == hold.proof.failure for _, failure in others)
    has_passed = any(_has(versions, hold) for versions in trials.passes())
    return max(FAILURES_FOR_PROOF - alike, 3 if has_passed else 2)


async def first_hold(
    trials: SetTrials,
    good: VersionSet,
    package: StagePackage,
    releases: Sequence[str],
    moved: Callable[[VersionSet], Awaitable[VersionSet | None]],
) -> Hold:
    """What stops a package at the first of these releases. `moved` resolves a pin in `good`."""
    hold = Hold(package=package, releases=releases, reason=HoldReason.CONFLICT)
    for at, release in enumerate(releases[: MAX_UNTESTABLE_SKIPPED + 1]):
        versions = await moved({package: release})
        if not (versions and (outcome := await trials.outcome(versions))):
            break
        if isinstance(outcome, Failure):
            proof = ProvedBreak(
                release=release,
                versions=versions,
                failure=outcome,
                along=[other for other in changed(good, versions) if other != package],
                skipped=releases[:at],
            )
            return replace(hold, reason=hold.reason if at else HoldReason.FAILS, proof=proof)
        if not at:
            hold = replace(hold, reason=HoldReason.UNTESTABLE, untestable=outcome)
    return hold


def along(hold: Hold) -> Sequence[StagePackage]:
    """The packages that had to move with the release that failed."""
    return hold.proof.along if hold.proof else ()


def in_conflict(hold: Hold, alone: Collection[StagePackage]) -> Hold | None:
    """The hold as a conflict, if its release takes along a package that is held for itself."""
    if hold.reason is HoldReason.FAILS and (by := [p for p in along(hold) if p in alone]):
        return replace(hold, reason=HoldReason.CONFLICT, by=by, proof=None)
    return None
