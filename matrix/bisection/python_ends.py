"""A bisection whose two ends share no Python, by way of releases that have both.

Each leg of the way changes one axis, so a finding is the interpreter's or a package's, never both.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import pairwise

from matrix.bisection.bisector import Bisector
from matrix.bisection.check_ends import Ends, NoAnswer
from matrix.bisection.context import SearchContext
from matrix.bisection.line import line_through
from matrix.cache.directory import Cache
from matrix.config.ends import PinnedEnds
from matrix.config.job import Job
from matrix.envs.catalog import Catalog
from matrix.envs.releases import ReleaseIndex, default_python, meets_all
from matrix.formatting import describe
from matrix.records import Cell
from matrix.runner.cells import is_excluded

PYTHON = "python"
TRIES = 6
"""How many releases with a fitting file may prove unresolvable, at each turn of the way."""


def pythons_of_ends(job: Job, pins: PinnedEnds) -> tuple[str, str] | None:
    """The default Python of each end, if the job names none and no one Python can install both."""
    specs = [job.axes[name] for name in pins.good if job.axes[name].has_releases]
    if not specs or job.python or PYTHON in job.axes or all(s.python for s in job.stages.values()):
        return None
    index = ReleaseIndex(job.indexes)
    catalog = Catalog(index=index, cache=Cache.default(), pre=job.pre, now=datetime.now(UTC))
    axes = [job.resolve_axis(catalog, spec.name) for spec in specs]
    good, bad = (
        [axis.spec.requirement(axis.chosen[side[axis.spec.name]]) for axis in axes]
        for side in (pins.good, pins.bad)
    )
    if any(meets_all(f"3.{minor}", [*good, *bad], index) for minor in range(6, 20)):
        return None
    first, last = (default_python(catalog.minors(), end, index) for end in (good, bad))
    return (first, last) if meets_all(first, good, index) and meets_all(last, bad, index) else None


async def needs_bridge(context: SearchContext, pair: Ends) -> bool:
    """Whether neither end can be installed on the other's Python."""
    if not pair.good or pair.good.values.get(PYTHON) == pair.bad.values.get(PYTHON):
        return False
    ends = ((pair.good, pair.bad), (pair.bad, pair.good))
    crossed = [one.at({PYTHON: other.values[PYTHON]}) for one, other in ends]
    return not any([await _can_exist(context, cell) for cell in crossed])


async def bisect_across(bisector: Bisector, good: Cell, bad: Cell) -> None:
    """Search each leg of a way from one end to the other."""
    context, known = bisector.context, len(bisector.boundaries)
    forth = await _path(context, good, bad)
    back = await _path(context, bad, forth[-1]) if forth[-1] != bad else []
    way = list(dict.fromkeys([*forth, *reversed(back)]))
    bisector.notes.append(
        f"The ends share no Python. The search went {' -> '.join(describe(c.values) for c in way)}."
    )
    gap = None
    for one, other in pairwise(way):
        names = [name for name, value in one.axes if other.values[name] != value]
        results = [await context.runner.run(cell) for cell in (one, other)]
        if len(names) > 1:
            gap = (one, other) if results[0].outcome != results[1].outcome else None
        elif bisector.metric or results[0].outcome != results[1].outcome:
            ends = [cell.values[names[0]] for cell in (one, other)]
            await bisector.follow(line_through(context, one, names[0], ends))
    if gap:
        reason = (
            f"the result changes between {describe(gap[0].values)} and {describe(gap[1].values)}. "
            "No release runs on both Pythons, so the interpreter's part cannot be told apart."
        )
        if not bisector.boundaries[known:]:
            raise NoAnswer(reason)
        bisector.notes.append(f"Besides, {reason}")


async def _path(context: SearchContext, start: Cell, goal: Cell) -> list[Cell]:
    """Cells that can be installed, each as far towards the goal as one axis can take the last."""
    way, length = [start], 0
    while length < len(way):
        length = len(way)
        for name in sorted(start.values, key=lambda name: name == PYTHON):
            here, axis = way[-1], context.axes[name]
            at, to = (axis.position[cell.values[name]] for cell in (here, goal))
            cells = [here.at({name: axis.values[p]}) for p in range(to, at, 1 if to < at else -1)]
            for cell in (await _with_files(context, cells))[:TRIES]:
                if await _can_exist(context, cell):
                    way.append(cell)
                    break
    return way


async def _with_files(context: SearchContext, cells: Sequence[Cell]) -> list[Cell]:
    """The cells whose releases have a file for their Python: quicker to tell than a lock."""

    def has_files(cell: Cell) -> bool:
        python = cell.values[PYTHON]
        version = context.locks.python_version(python) if "/" in python else python
        return all(
            context.locks.index.file_for(spec.packages[0], value, version)
            for name, value in cell.axes
            if (spec := context.axes[name].spec).has_releases
        )

    return await context.locks.in_thread(lambda: list(filter(has_files, cells)))


async def _can_exist(context: SearchContext, cell: Cell) -> bool:
    return not is_excluded(context.job, cell) and not (await context.runner.plan(cell)).blocker
