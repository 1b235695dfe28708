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
from matrix.failures.status import Failure

PASSES_FOR_ANSWER = 3
FAILURES_FOR_PROOF = 3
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
    fails_at_start: bool = False
    """Whether it failed alike among the start's versions, which counts as a repeat."""


@dataclass(frozen=True, kw_only=True)
class Hold:
    """Why a package cannot be moved to its next release, which for a bound is the one before."""

    package: StagePackage
    next: str
    reason: HoldReason
    by: Sequence[StagePackage] = ()
    """Held packages that it would take along. Without any, a conflict is the resolver's."""
    untestable: Untestable | None = None
    proof: ProvedBreak | None = None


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
    proofs = [hold.proof for hold in answer.holds if hold.proof]
    held = {hold.package for hold in answer.holds}
    # A failure in which no held package was moved may have been a flaky one.
    odd = (s for s, _ in trials.failures() if held.isdisjoint(changed(answer.versions, s)))
    repeats = [
        *((proof.versions, FAILURES_FOR_PROOF - proof.fails_at_start) for proof in proofs),
        *((versions, FAILURES_FOR_PROOF) for versions in islice(odd, MAX_ODD_FAILURES_REPEATED)),
    ]
    passed, *failed = await asyncio.gather(
        trials.outcome(answer.versions, passes=PASSES_FOR_ANSWER),
        *(trials.outcome(versions, failures=count) for versions, count in repeats),
    )
    return passed is None and None not in failed


async def first_hold(
    trials: SetTrials,
    good: VersionSet,
    package: StagePackage,
    releases: Sequence[str],
    moved: Callable[[VersionSet], Awaitable[VersionSet | None]],
) -> Hold:
    """What stops a package at the first of these releases. `moved` resolves a pin in `good`."""
    hold = Hold(package=package, next=releases[0], reason=HoldReason.CONFLICT)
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
