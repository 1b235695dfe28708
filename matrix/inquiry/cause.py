"""Which differences between the two sides' locks flip the result.

It works from the bad side, so what must be put back is also the pin that the user needs.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from matrix.cache.lock import is_url, pin
from matrix.inquiry.context import SearchContext
from matrix.inquiry.line import Lead
from matrix.inquiry.swaps import PYTHON, Swap, versions
from matrix.plan.cells import Cell
from matrix.records import Difference, Finding
from matrix.search.delta import isolate, minimise

Change = tuple[str, str]
"""A stage and a package."""


async def with_cause(context: SearchContext, lead: Lead, finding: Finding) -> Finding:
    sides = Sides.of(context, lead)
    # A swap may have passed by luck, which its confirmation then shows.
    if not (changes := await sides.culprits() or await replace(sides, firmly=True).culprits()):
        return finding
    locks = {s: (swap.other, swap.base) for s, swap in sides.swaps.items()}
    step = 1 if finding.cells[0] == lead.good else -1
    cause = [
        Difference(stage, package, *(versions(lock).get(package) for lock in locks[stage][::step]))
        for stage, package in changes
    ]
    return replace(finding, cause=cause, works=await sides.pins(changes) + finding.works)


@dataclass(frozen=True)
class Sides:
    lead: Lead
    swaps: dict[str, Swap]
    firmly: bool = False

    @classmethod
    def of(cls, context: SearchContext, lead: Lead) -> "Sides":
        bad, good = (
            {work.stage: work.spec.lock for work in context.runner.results[cell].chain.works}
            for cell in (lead.bad, lead.good)
        )
        swaps = {
            stage.name: Swap(
                context.locks,
                context.planner.recipe(stage, lead.bad),
                bad[stage.name],
                good[stage.name],
            )
            for stage in context.job.chain(lead.bad.target)
            if stage.name in bad and stage.name in good
        }
        return cls(lead, {stage: swap for stage, swap in swaps.items() if swap.differences})

    async def culprits(self) -> list[Change]:
        """First the packages, each swapped in every stage at once; then the stages that matter."""
        packages = sorted({name for _, name in self._changes()}, key=lambda p: p not in self._own())
        if not packages:
            return []
        # The axis's own package is the usual culprit; then only what it moves is left to try.
        own = frozenset(self._own())
        if own and await self._flips(self._changes(own)):
            reach = await self._moved(own)
            suspects = [package for package in packages if package in own | reach]
        else:
            # Removing what a new release needs breaks it in another way, which misleads halving.
            kept = [p for p in packages if any(p in versions(s.other) for s in self.swaps.values())]
            suspects = kept if kept and await self._flips(self._changes(kept)) else packages
        found = await isolate(suspects, lambda some: self._flips(self._changes(some)), self._moved)
        changes = await minimise(self._changes(found), self._flips)
        return changes if await replace(self, firmly=True)._flips(changes) else []

    async def pins(self, changes: Collection[Change]) -> list[str]:
        """The bad side's own value with the culprits put back, if that is news and it passed."""
        lead = self.lead
        if not lead.good_passes or any(package in self._own() for _, package in changes):
            return []
        moved: dict[str, str | None] = {}
        for stage, packages in _by_stage(changes).items():
            moved |= await self.swaps[stage].moved(packages)
        pins = [pin(name, version) for name, version in moved.items() if version and name != PYTHON]
        stays = self._own() and self._own().isdisjoint(moved)
        value = lead.bad.values.get(lead.line.axis)
        return (
            [" ".join([lead.line.pin(value), *pins] if stays and value else pins)] if pins else []
        )

    def _changes(self, packages: Collection[str] | None = None) -> list[Change]:
        return [
            (stage, package)
            for stage, swap in self.swaps.items()
            for package in swap.differences
            if packages is None or package in packages
        ]

    def _own(self) -> set[str]:
        """The differing packages that the axis sets itself. A commit's goes by its built name."""
        commit = self.lead.bad.values.get(self.lead.line.axis, "\0")
        return {
            package
            for stage, package in self._changes()
            for version in [versions(self.swaps[stage].base).get(package, "")]
            if package in self.lead.line.packages or (is_url(version) and f"@{commit}" in version)
        }

    async def _moved(self, packages: frozenset[str]) -> frozenset[str]:
        chosen = _by_stage(self._changes(packages))
        return frozenset([name for s in chosen for name in await self.swaps[s].moved(chosen[s])])

    async def _flips(self, changes: Collection[Change]) -> bool:
        return await self.lead.symptom.shows(self._cell(changes), firmly=self.firmly) is False

    def _cell(self, changes: Collection[Change]) -> Cell:
        if len(changes) == len(self._changes()):
            return self.lead.good
        # A stage is told its axis's value, which must go on naming the release that it has.
        takes_value = self._own() and set(self._changes(self._own())) <= set(changes)
        chosen = _by_stage(changes)
        side = self.lead.good if takes_value else self.lead.bad
        overrides = dict(side.overrides) | {
            stage: swap.taking(chosen[stage]) if stage in chosen else swap.recipe
            for stage, swap in self.swaps.items()
        }
        return replace(side, overrides=tuple(overrides.items()))


def _by_stage(changes: Collection[Change]) -> dict[str, list[str]]:
    stages = dict.fromkeys(stage for stage, _ in changes)
    return {stage: sorted(package for s, package in changes if s == stage) for stage in stages}
