"""The search for the newest set of versions that passes.

It keeps one set that has passed, and only ever raises it. It tries everything at its newest, and
halves the changes to find a package to hold, until the rest passes. It raises each held package as
far as it goes, alone and then with the others. What it asks depends on the answers alone.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, islice
from typing import Protocol, TypeVar

from matrix.bisection.algorithms.holds import (
    Hold,
    HoldReason,
    PassingSet,
    along,
    first_hold,
    in_conflict,
    settled,
)
from matrix.bisection.algorithms.observations import spread
from matrix.bisection.algorithms.set_trials import (
    SetKey,
    SetOutcome,
    SetTrials,
    StagePackage,
    VersionSet,
    changed,
    key_of,
)

T = TypeVar("T")
MAX_RELEASES_TRIED = 12
"""Of a held package's later releases. Up to this many, each is run."""
RELEASES_AT_ONCE = 2
MAX_GROUPS = 24
FAILURES_TO_RULE_OUT = 2
"""A release that has failed in so many sets is no longer run for a package that takes it along."""


@dataclass(frozen=True, kw_only=True)
class VersionRequest:
    """Limits for a resolver. Within them each package stays as it is, if it can."""

    at_least: VersionSet = field(default_factory=dict)
    at_most: VersionSet = field(default_factory=dict)
    newest: Collection[StagePackage] = ()
    """The packages that are not to stay, but to be as new as they can."""


class PackageSource(Protocol):
    """The releases that exist, and the sets of them that can be installed together."""

    def is_direct(self, package: StagePackage) -> bool:
        """Whether the user asks for it. Any other may come, go or fall, as those need."""

    def order(self, package: StagePackage) -> tuple[object, ...]:
        """A sort key, by which what is likelier to work with the others' old releases is first."""

    async def later(self, package: StagePackage, version: str) -> Sequence[str]:
        """The releases after this one that may be taken, oldest first. After "" come all."""

    async def resolve(self, base: VersionSet, request: VersionRequest) -> VersionSet | None:
        """The nearest whole set that meets the request, or None if there is none."""

    async def force(self, base: VersionSet, pins: VersionSet) -> VersionSet | None:
        """The set with these versions, whatever its packages declare. Dependencies may arrive."""


async def newest_set(source: PackageSource, trials: SetTrials, start: VersionSet) -> PassingSet:
    """Search upwards from a set that has passed. Raises `Unsettled` if no answer holds.

    No package of the answer can be raised alone to its next release, or to its newest. A set that
    is newer in one package and older in another may pass too.
    """
    return await settled(trials, start, lambda: UpgradeSearch(source, trials, start).run())


async def everything_newest(
    source: PackageSource, base: VersionSet, held: Collection[StagePackage] = ()
) -> VersionSet | None:
    """The newest set that the packages' own requirements allow, with the held ones as they are."""
    stay = {package: base[package] for package in held if package in base}
    floors = {package: version for package, version in base.items() if source.is_direct(package)}
    free = base.keys() - stay
    return await source.resolve(
        base, VersionRequest(at_least=floors | stay, at_most=stay, newest=free)
    )


class UpgradeSearch:
    """One search from the start, which believes its trials."""

    def __init__(self, source: PackageSource, trials: SetTrials, start: VersionSet) -> None:
        self._source, self._trials, self._start = source, trials, start
        self._good = start
        self._held: list[StagePackage] = []
        self._visited = {key_of(start)}
        self._samples: dict[StagePackage, set[str]] = {}
        self._failed_moves: set[SetKey] = set()
        self._partners: dict[StagePackage, StagePackage] = {}

    async def run(self) -> PassingSet:
        """Raise the set as far as it goes, and explain what is left."""
        while True:
            await self._climb()
            holds = await self._holds()
            is_raised = await self._hold_partner_instead(holds) or await self._raise_to_newest()
            if not (is_raised or await self._raise_together()):
                return PassingSet(self._good, holds)

    async def _climb(self) -> None:
        while True:
            await self._raise_the_rest()
            behind = await self._behind()
            for package in behind:
                if await self._raise_alone(package):
                    break
            else:
                if not await self._lower_arrivals(behind):
                    return

    async def _behind(self) -> list[StagePackage]:
        """The packages that have later releases. Those not yet searched come first."""
        packages = sorted(self._good, key=self._source.order)
        later = await asyncio.gather(*map(self._later, packages))
        behind = [package for package, releases in zip(packages, later, strict=True) if releases]
        return sorted(behind, key=lambda p: (p not in self._held, p in self._samples))

    async def _raise_the_rest(self) -> None:
        """Raise all that is not held, holding one more package each time that this fails."""
        while top := await everything_newest(self._source, self._good, self._held):
            if key_of(top) in self._visited or await self._adopt(top):
                return
            if not (changes := sorted(changed(self._good, top), key=self._source.order)):
                return
            stay = {package: self._good[package] for package in self._held if package in self._good}
            passing, culprit = await self._first_failing(self._good, top, changes, stay)
            await self._adopt(passing)
            self._held.append(culprit)
            # Left at an old release, it would make much else fail for nothing.
            if culprit not in self._samples and await self._later(culprit):
                await self._raise_alone(culprit)

    async def _first_failing(
        self, good: VersionSet, bad: VersionSet, changes: Sequence[StagePackage], stay: VersionSet
    ) -> tuple[VersionSet, StagePackage]:
        """Make the changes in order. Returns the last set that passes, and the change after it."""
        low, high, passing = 0, len(changes), good
        while high - low > 1:
            middle = (low + high) // 2
            pins = {**stay, **{package: bad[package] for package in changes[:middle]}}
            mixed = await self._pinned(good, pins, may_lower=True)
            if mixed and await self._passes(mixed):
                low, passing = middle, mixed
            else:
                high = middle
        return passing, changes[low]

    async def _raise_alone(self, package: StagePackage) -> bool:
        """Take the newest of its releases that passes. A later one may be fine after a bad one."""
        later = await self._later(package)
        if not await self._can_rise(package, later[0]):
            return False
        # Once it has been searched, what failed is only tried again if its next release now passes.
        if package in self._samples and await self._adopt(await self._probe(package, later[0])):
            self._failed_moves = {m for m in self._failed_moves if package not in dict(m)}
            del self._samples[package]
            return True
        sample = self._samples.setdefault(package, _sample(later))
        left = [release for release in reversed(later) if release in sample or release == later[0]]

        async def passing(release: str) -> VersionSet | None:
            return await tried(await self._probe(package, release))

        async def tried(raised: VersionSet | None) -> VersionSet | None:
            if not raised:
                return None
            move = frozenset(raised.items() - self._good.items())
            if move in self._failed_moves:
                return None
            if key_of(raised) not in self._visited and await self._passes(raised):
                return raised
            self._failed_moves.add(move)
            return None

        failed = len(later)
        for batch in [left[:1], *_batches(left[1:], RELEASES_AT_ONCE)]:
            probes = await asyncio.gather(*(self._probe(package, release) for release in batch))
            sets = await asyncio.gather(*map(tried, probes))
            for at, found in zip(map(later.index, batch), sets, strict=True):
                if found:
                    self._held += [package] * (package not in self._held and failed < len(later))
                    return await self._adopt(await _last(later[at + 1 : failed], passing) or found)
                failed = at
        return await self._adopt(await self._probe(package, later[0]))

    async def _raise_to_newest(self) -> bool:
        """Try each held package's newest and next release, now that the others have settled."""
        later = {package: await self._later(package) for package in await self._behind()}
        probes = (self._probe(p, later[p][end]) for end in (-1, 0) for p in later)
        sets = list(filter(None, await asyncio.gather(*probes)))
        await asyncio.gather(*map(self._passes, sets))
        for versions in sets:
            if await self._adopt(versions):
                return True
        return False

    async def _raise_together(self) -> bool:
        """Try groups of the packages that fail alone: each may need the others' new releases."""
        failing: dict[StagePackage, SetOutcome] = {}
        moved: dict[StagePackage, set[StagePackage]] = {}
        for package in await self._behind():
            if raised := await self._probe(package, (await self._later(package))[0]):
                failing[package] = await self._trials.outcome(raised)
                moved[package] = set(changed(self._good, raised)) - {package}
        # A failure is one package's own if the others that have it only take that one along.
        owners = Counter(f for p, f in failing.items() if f not in map(failing.get, moved[p]))
        failing = {package: f if owners[f] < 2 else None for package, f in failing.items()}
        later = {package: await self._later(package) for package in failing}
        groups = (g for g in _groups(list(failing)) if not self._is_hopeless(g, failing))
        for group in islice(groups, MAX_GROUPS):
            if await self._adopt(await self._raised({p: later[p][-1] for p in group})):
                return True

            async def step(count: int, group: Sequence[StagePackage] = group) -> VersionSet | None:
                raised = await self._raised({p: later[p][: count + 1][-1] for p in group})
                return raised if raised and await self._passes(raised) else None

            if not self._is_hopeless(group, failing) and (found := await step(0)):
                steps = range(1, max(len(later[package]) for package in group) - 1)
                if await self._adopt(await _last(steps, step) or found):
                    return True
        return False

    def _is_hopeless(
        self, group: Sequence[StagePackage], failing: dict[StagePackage, SetOutcome]
    ) -> bool:
        """Whether a member's own failure was seen with the whole group raised."""
        own = {failing[package] for package in group}
        return any(
            failure in own and set(group) <= set(changed(self._good, versions))
            for versions, failure in self._trials.failures()
        )

    async def _lower_arrivals(self, behind: Sequence[StagePackage]) -> bool:
        """A release that fails may bring a new dependency, of which only the newest is at fault."""
        for package in behind:
            later = await self._later(package)
            ends = {r: await self._probe(package, r) or {} for r in (later[0], later[-1])}
            # A failure that a release without any arrival has too is not theirs.
            plain = (s for s in ends.values() if s.keys() <= self._good.keys())
            own = {outcome for versions in plain for outcome in self._trials.seen(versions)}
            for release, raised in ends.items():
                if own.intersection(self._trials.seen(raised)):
                    continue
                arrivals = sorted(raised.keys() - self._good.keys())
                older = {new: await self._earlier(new, raised[new]) for new in arrivals}
                for back in (1, 2, 4, 8, 16):
                    pins, lowered = {package: release}, None
                    for new in (new for new in arrivals if len(older[new]) > back // 2):
                        more = pins | {new: older[new][-back:][0]}
                        if found := await self._raised(more):
                            pins, lowered = more, found
                    if await self._adopt(lowered):
                        self._held += [new for new in pins if new != package]
                        return True
                own.update(self._trials.seen(raised))
        return False

    async def _holds(self) -> list[Hold]:
        later = {package: await self._later(package) for package in sorted(await self._behind())}
        sets = await asyncio.gather(*(self._raised({p: later[p][0]}) for p in later))
        nexts = {package: versions or {} for package, versions in zip(later, sets, strict=True)}
        holds = await asyncio.gather(*(self._hold(p, later[p], nexts) for p in later))
        # A package that takes another along is to blame only if that one is not.
        alone = {h.package for h in holds if h.reason is not HoldReason.CONFLICT and not along(h)}
        holds = list(await asyncio.gather(*(self._isolated(hold, alone) for hold in holds)))
        alone |= {hold.package for hold in holds if hold.proof and not along(hold)}
        holds = [in_conflict(hold, alone) or hold for hold in holds]
        # What only comes with a direct package shares that one's proof.
        direct = {h.package for h in holds if h.proof and self._source.is_direct(h.package)}
        apart = alone | direct
        holds = [h if h.package in apart else in_conflict(h, direct) or h for h in holds]
        return list(await asyncio.gather(*map(self._with_partner, holds)))

    async def _hold(
        self, package: StagePackage, later: Sequence[str], nexts: Mapping[StagePackage, VersionSet]
    ) -> Hold:
        """`nexts` has each package's set with its next release."""
        other = self._ruled_out(package, nexts[package])
        # If that one takes this one along as well, only runs can tell which is at fault.
        if other and package not in changed(self._good, nexts.get(other, {})):
            return Hold(package=package, releases=later, reason=HoldReason.CONFLICT, by=[other])
        return await first_hold(self._trials, self._good, package, later, self._raised)

    async def _isolated(self, hold: Hold, alone: Collection[StagePackage]) -> Hold:
        """Clear what had to move along, if the release fails alike when it is forced in alone."""
        if hold.proof and hold.proof.along and not in_conflict(hold, alone):
            forced = await self._source.force(self._good, {hold.package: hold.proof.release})
            # A new dependency that the proof did not have could cause the same failure by itself.
            if not (forced and forced.items() - self._good.items() <= hold.proof.versions.items()):
                return hold
            if await self._trials.outcome(forced) == hold.proof.failure:
                return replace(hold, proof=replace(hold.proof, along=()))
        return hold

    async def _with_partner(self, hold: Hold) -> Hold:
        """If the release passes among the start's versions, find whose upgrade it cannot bear."""
        if not hold.proof or hold.package not in self._start:
            return hold
        pin, bad = {hold.package: hold.proof.release}, hold.proof.versions
        if partner := self._partners.get(hold.package):
            back = await self._pinned(bad, pin | {partner: self._start[partner]}, may_lower=True)
            if back and await self._passes(back):
                return replace(hold, proof=replace(hold.proof, partner=partner))
        early = await self._pinned(self._start, pin, may_lower=True)
        changes = sorted(changed(early or {}, bad), key=self._source.order)
        if not (early and changes and await self._passes(early)):
            return hold
        _, partner = await self._first_failing(early, bad, changes, pin)
        if partner in self._start:
            self._partners |= {hold.package: partner, partner: hold.package}
        return replace(hold, proof=replace(hold.proof, partner=partner))

    async def _hold_partner_instead(self, holds: Sequence[Hold]) -> bool:
        """Of packages that fail only together, hold the side that leaves less behind."""
        sides: dict[StagePackage, list[StagePackage]] = {}
        for hold in holds:
            if hold.proof and hold.proof.partner and hold.proof.partner in self._start:
                sides.setdefault(hold.proof.partner, []).append(hold.package)
        for partner, packages in sides.items():
            later = {package: await self._later(package) for package in packages}
            releases = [
                self._start[partner],
                *await self._source.later(partner, self._start[partner]),
            ]
            # For one package, the oldest release of its partner that would still be a gain.
            version = releases[0] if packages[1:] else releases[-len(later[packages[0]]) :][0]
            if version == self._good.get(partner) or await self._later(partner):
                continue
            pins = {package: later[package][-1] for package in packages} | {partner: version}
            before, held, distance = self._good, list(self._held), await self._distance()
            if await self._adopt(await self._pinned(before, pins, may_lower=True)):
                self._held = [p for p in held if p not in packages] + [partner]
                await self._climb()
                if await self._distance() < distance:
                    return True
                self._good, self._held = before, held
        return False

    async def _distance(self) -> tuple[int, int]:
        """How many packages are behind, and by how many releases."""
        behind = [len(await self._later(package)) for package in await self._behind()]
        return len(behind), sum(behind)

    async def _later(self, package: StagePackage) -> Sequence[str]:
        version = self._good.get(package)
        return await self._source.later(package, version) if version else ()

    async def _earlier(self, package: StagePackage, version: str) -> Sequence[str]:
        every = await self._source.later(package, "")
        return every[: every.index(version)] if version in every else ()

    async def _can_rise(self, package: StagePackage, release: str) -> bool:
        """Whether any later release resolves, which saves asking for each."""
        floors = self._floors(self._good, may_lower=self._source.is_direct(package))
        request = VersionRequest(at_least={**floors, package: release})
        return await self._source.resolve(self._good, request) is not None

    async def _probe(self, package: StagePackage, release: str) -> VersionSet | None:
        """The passing set with this release, if it resolves and is worth a run."""
        raised = await self._raised({package: release})
        return None if raised and self._ruled_out(package, raised) else raised

    def _ruled_out(self, package: StagePackage, raised: VersionSet) -> StagePackage | None:
        """The first package that it takes along to a release that keeps failing.

        Only those before it in the order count, so of two that take each other along one is run.
        """
        if None in self._trials.seen(raised):
            return None
        order = self._source.order
        failures = Counter(pin for move in self._failed_moves for pin in move)
        earlier = (other for other in changed(self._good, raised) if order(other) < order(package))
        failing = (
            other for other in earlier if failures[other, raised[other]] >= FAILURES_TO_RULE_OUT
        )
        return min(failing, key=order, default=None)

    async def _raised(self, pins: VersionSet) -> VersionSet | None:
        """The passing set with these versions. Only a direct package may push others down."""
        raised = await self._pinned(self._good, pins, may_lower=False)
        if not raised and any(map(self._source.is_direct, pins)):
            return await self._pinned(self._good, pins, may_lower=True)
        return raised

    async def _pinned(
        self, base: VersionSet, pins: VersionSet, *, may_lower: bool
    ) -> VersionSet | None:
        floors = self._floors(base, may_lower=may_lower)
        return await self._source.resolve(
            base, VersionRequest(at_least={**floors, **pins}, at_most=pins)
        )

    def _floors(self, base: VersionSet, *, may_lower: bool) -> VersionSet:
        return {p: v for p, v in base.items() if not may_lower or self._source.is_direct(p)}

    async def _passes(self, versions: VersionSet) -> bool:
        return await self._trials.outcome(versions) is None

    async def _adopt(self, versions: VersionSet | None) -> bool:
        """Go on from this set if it passes. Never from the same twice, so the search ends."""
        if not versions or key_of(versions) in self._visited or not await self._passes(versions):
            return False
        self._good = versions
        self._visited.add(key_of(versions))
        return True


def _sample(releases: Sequence[str]) -> set[str]:
    """All of a few releases. Of many, the last of each series, and most among the newest."""
    if len(releases) <= MAX_RELEASES_TRIED:
        return set(releases)
    ends = list({tuple(release.split(".")[:2]): release for release in releases}.values())
    few = MAX_RELEASES_TRIED // 3
    pool = ends if len(ends) >= few else releases
    older = spread(list(range(len(pool) - few)), MAX_RELEASES_TRIED - few)
    return {*pool[-few:], *(pool[at] for at in older)}


def _groups(packages: Sequence[StagePackage]) -> Iterator[Sequence[StagePackage]]:
    """Groups of two or more: all, all but one, and then the smallest first."""
    count = len(packages)
    for size in dict.fromkeys([count, count - 1, *range(2, min(count, 5))]):
        yield from combinations(packages, size) if size > 1 else ()


def _batches(items: Sequence[str], size: int) -> list[Sequence[str]]:
    return [items[at : at + size] for at in range(0, len(items), size)]


async def _last(
    items: Sequence[T], passing: Callable[[T], Awaitable[VersionSet | None]]
) -> VersionSet | None:
    """By halving, the set of the last item that passes before one that does not."""
    found = None
    while items:
        middle = len(items) // 2
        if versions := await passing(items[middle]):
            found, items = versions, items[middle + 1 :]
        else:
            items = items[:middle]
    return found
