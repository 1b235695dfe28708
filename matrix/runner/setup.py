"""Checks a job against the world, so that bad input is refused before anything runs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import partial
from itertools import filterfalse, product
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from matrix.cache import written
from matrix.cache.directory import Cache
from matrix.config.axes.conda import CondaAxis, check_spec
from matrix.config.axes.listed import RequirementsAxis
from matrix.config.conda_files import with_installable_lists
from matrix.config.downloads import Downloads
from matrix.config.job import Axis, FileDetails, Job, Stage, fill
from matrix.config.judging import JudgingRules
from matrix.db import read
from matrix.db.database import open_database
from matrix.envs import versions
from matrix.envs.catalog import Catalog
from matrix.envs.conda_specs import CondaSpec, is_conda, package_of
from matrix.envs.lock import pinned_version
from matrix.envs.releases import ReleaseIndex, default_python, meets_all, pythons_with_wheels
from matrix.envs.sources import use_kept_repositories
from matrix.errors import InfrastructureError, InputError
from matrix.records import Cell
from matrix.runner.cells import sample, sweep
from matrix.runner.layout import StageLayouts
from matrix.runner.workspace import Workspace

SETTING_UP = "reading the lists of releases and your files"


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A checked job, with its axes resolved, its cells listed and its files read."""

    job: Job
    cache: Cache
    index: ReleaseIndex
    now: datetime
    axes: dict[str, Axis]
    cells: list[Cell]
    layouts: StageLayouts
    default_python: str | None
    files: dict[str, dict[str, str]]
    """The digests of each stage's files."""


def set_up(job: Job, db: Path, notice: Callable[[str], None], frozen: Sequence[str] = ()) -> Setup:
    """Check a job and resolve its axes. `frozen` are the requirements of two environment files."""
    cache, index, now = Cache.default(), ReleaseIndex(job.indexes, notice), datetime.now(UTC)
    use_kept_repositories(job.indexes)
    job, details = with_installable_lists(job, index, notice), job.from_files
    for note in details.notes:
        notice(note)
    catalog = Catalog(index=index, cache=cache, pre=job.pre, now=now)
    with ThreadPoolExecutor(8) as threads:
        resolved = threads.map(partial(job.resolve_axis, catalog), job.axes)
        axes = dict(zip(job.axes, resolved, strict=True))
        swept = {name: axis.swept for name, axis in axes.items()}
        cells = sample(job, swept) if job.sample else sweep(job, swept)
        ours = {db.resolve(), *filter(None, [job.file]), *written.redirected_output()}
        workspace = Workspace(folder=job.folder, cache=cache, ours=ours, notice=notice)
        varied = {package_of(line) for line, n in Counter(frozen).items() if n == 1}
        written_lines = {*frozen, *(r for s in job.stages.values() for r in s.requirements)}
        for axis in axes.values():
            written_lines.update(axis.values if isinstance(axis.spec, RequirementsAxis) else ())
        downloads = Downloads(index, cache, notice)
        unpacked = downloads.unpack_archives(filterfalse(is_conda, written_lines), details.hashes)
        layouts = StageLayouts(job, axes, workspace, varied, fixed_lines=dict(unpacked))
        files = {name: _check_stage(stage, layouts) for name, stage in job.stages.items()}
        lines = sorted({*frozen, *(r for s in job.stages.values() for r in _wanted(s, layouts))})
        list(threads.map(index.releases, job.indexes.tied))
        list(threads.map(index.releases, {Requirement(c).name for c in details.constraints}))
        list(threads.map(lambda line: _check_requirement(line, index), lines))
    open_stages = [s for s in job.stages.values() if not s.python and "python" not in s.axes]
    chosen = None
    if open_stages and not job.python:
        wanted = [*frozen, *(line for stage in open_stages for line in _wanted(stage, layouts))]
        wanted += details.constraints
        kept = _kept_python(db, job)
        kept = kept if kept and _suits(kept, details.pythons.values()) else None
        chosen = kept or default_python(
            _minors(job, axes, catalog, details), wanted, index, _probed(axes)
        )
        better = kept and _better_python(kept, wanted, catalog)
        other = f"{better} suits more of these releases" if better else "chooses another"
        notice(f"Python {chosen} is this job's default; --python {other}.")
    for stage in job.stages.values():
        if stage.python or stage in open_stages:
            request = stage.python or job.python or chosen or ""
            layouts.pythons[stage.name] = catalog.python(request, f"{job.place}, python")
    requests = {*layouts.pythons.values(), *(axes["python"].swept if "python" in axes else ())}
    if details.hashes or details.pythons:
        pythons = sorted(map(catalog.python_version, requests))
        for python, (name, allowed) in product(pythons, details.pythons.items()):
            if not _suits(python, [allowed]):
                notice(f"{name} is for Python {allowed}, and is used with {python}.")
        used = {*written_lines, *details.constraints} - set(unpacked)
        downloads.check_hashes([h for h in details.hashes if h.requirement in used], pythons)
    return Setup(
        job=job,
        cache=cache,
        index=index,
        now=now,
        axes=axes,
        cells=cells,
        layouts=layouts,
        default_python=chosen,
        files=files,
    )


def _check_stage(stage: Stage, layouts: StageLayouts) -> dict[str, str]:
    """Lay the stage out for every swept value that it mentions, and return its files' digests."""
    names = [name for name in stage.axes if stage.mentions(name)]
    for values in product(*(layouts.axes[name].swept for name in names)):
        options = {
            n: fill(str(v), dict(zip(names, values, strict=True))) for n, v in stage.options.items()
        }
        if stage.step:
            JudgingRules().with_tolerance(options, f'{layouts.job.place}, stage "{stage.name}"')
    for name in stage.tools:
        for value in layouts.axes[name].values:
            layouts.folder(name, value)
    return {
        file.path: file.content
        for values in product(*(layouts.axes[name].swept for name in names))
        for file in layouts.layout(stage, dict(zip(names, values, strict=True))).files
    }


def _wanted(stage: Stage, layouts: StageLayouts) -> Iterable[str]:
    axes = [layouts.axes[name] for name in stage.installs]
    pins = (axis.spec.requirement(value) for axis in axes for value in axis.swept)
    return [layouts.fixed(line) for line in (*stage.requirements, *pins)]


def _probed(axes: dict[str, Axis]) -> Iterator[str]:
    """The conda releases that a search may try. A channel builds each for a few Pythons only."""
    for axis in (axis for axis in axes.values() if isinstance(axis.spec, CondaAxis)):
        first, last = (axis.position[axis.swept[at]] for at in (0, -1))
        yield from map(axis.spec.requirement, axis.values[first:last])


def _check_requirement(line: str, index: ReleaseIndex) -> None:
    if is_conda(line):
        check_spec(CondaSpec.parse(line), index.conda, f'"{line}"')
        return
    requirement = Requirement(line)
    if requirement.url or requirement.marker:
        return
    releases = list(index.releases(requirement.name))
    if not releases:
        raise InputError(
            f'"{line}": the index has no package "{requirement.name}". Check the name.'
        )
    if not any(requirement.specifier.contains(version, prereleases=True) for version in releases):
        if version := pinned_version(requirement):
            raise versions.no_release(version, releases, f'"{line}"')
        raise InputError(
            f'"{line}": no release fits. They run from {releases[0]} to {releases[-1]}.'
        )


def _minors(
    job: Job, axes: dict[str, Axis], catalog: Catalog, details: FileDetails
) -> Sequence[str]:
    """The Pythons to choose among. No environment of a past day can have one that came later."""
    every = catalog.default_minors()
    minors = [minor for minor in every if _suits(minor, details.pythons.values())] or every
    day = axes["date"].swept[0] if "date" in axes else job.as_of
    if not day or day == "now":
        return minors
    return pythons_with_wheels(minors, date.fromisoformat(day[:10]))


def _suits(python: str, ranges: Iterable[str]) -> bool:
    samples = [python] if python.count(".") > 1 else [f"{python}.0", f"{python}.99"]
    return all(any(SpecifierSet(text).filter(samples, prereleases=True)) for text in ranges)


def _better_python(kept: str, wanted: Sequence[str], catalog: Catalog) -> str | None:
    """A Python that suits more, if the kept one was chosen for quite other releases."""
    best = kept
    if not meets_all(kept, wanted, catalog.index):
        with suppress(InfrastructureError):  # The run itself may have no need of conda-forge.
            best = default_python([*catalog.minors(), kept], wanted, catalog.index)
    return None if best == kept else best


def _kept_python(db: Path, job: Job) -> str | None:
    if not db.is_file():
        return None
    with open_database(db) as database:
        return read.kept_python(database, job.name)
