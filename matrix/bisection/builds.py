"""The builds of a conda package that lie between the two sides of a boundary."""

from dataclasses import dataclass, replace

from matrix.bisection.context import SearchContext
from matrix.bisection.line import AxisLine, Boundary
from matrix.envs.channels import Build
from matrix.envs.conda_specs import is_conda, without_build
from matrix.envs.lock import Lock
from matrix.records import Cell


@dataclass(frozen=True)
class BuildLine:
    """A boundary's line, with the builds between its sides put in."""

    line: AxisLine
    locked: dict[str, str]
    """The build that each of the two sides has."""

    def named(self, boundary: Boundary) -> Boundary:
        """A boundary on this line. If it is within one version, both sides name their builds."""
        found = boundary.finding
        before, after = (self.locked.get(value, value) for value in (found.before, found.after))
        if without_build(before) != without_build(after):
            return boundary
        return replace(boundary, finding=replace(found, before=before, after=after))


async def build_line(context: SearchContext, boundary: Boundary) -> BuildLine | None:
    """The line to search again, if the change may have come with a rebuild and not a release."""
    line, found = boundary.line, boundary.finding
    package = next(filter(is_conda, line.packages), "")
    first, second = (_lock_with(context, cell, package) for cell in found.cells)
    if not (first and second):
        return None
    later, earlier = await context.locks.in_thread(
        lambda: (_rebuilds(context, first, package)[1], _rebuilds(context, second, package)[0])
    )
    locked = {found.before: first.packages[package], found.after: second.packages[package]}
    if len(set(map(without_build, locked.values()))) == 1:
        later, earlier = [value for value in later if value in earlier], []
    else:
        # The old version's last build may be like the new one, or the new one's first like the old.
        good_is_first = found.cells[0] == boundary.good
        for values, is_bad in ((later[-1:], good_is_first), (earlier[:1], not good_is_first)):
            if values and await boundary.symptom.shows(line.cell_at(values[0])) is is_bad:
                break
        else:
            return None
    later, earlier = ([v for v in values if v not in line.values] for values in (later, earlier))
    if not (later or earlier):
        return None
    low, high = map(line.values.index, (found.before, found.after))
    between = [*later, *line.values[low + 1 : high], *earlier]
    finer = replace(
        line,
        values=[*line.values[: low + 1], *between, *line.values[high:]],
        start=[low, low + len(between) + 1],
        pin=lambda value: line.pin(locked.get(value, value)),
    )
    return BuildLine(finer, locked)


def _lock_with(context: SearchContext, cell: Cell, package: str) -> Lock | None:
    locks = (task.spec.lock for task in context.runner.results[cell].chain.tasks)
    return next((lock for lock in locks if package in lock.packages), None)


def _rebuilds(context: SearchContext, lock: Lock, package: str) -> tuple[list[str], list[str]]:
    """The builds like the lock's before it and after it, one for each build number."""
    channels, python = context.locks.index.conda, lock.interpreter.split("-")[1]
    if not (own := channels.find(package, lock.packages[package])):
        return [], []
    alike = channels.rebuilds(package, own.value, python)
    numbered: dict[int, Build] = {build.record.build_number: build for build in alike}
    return (
        [build.value for number, build in numbered.items() if number < own.record.build_number],
        [build.value for number, build in numbered.items() if number > own.record.build_number],
    )
