"""What is upgraded: a command with an environment file or this folder's project, or a job."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from packaging.version import Version

from matrix.config import declared
from matrix.config.conda_files import installable_ends
from matrix.config.declared import Declaration
from matrix.config.ends import FileEnds
from matrix.config.formats.file import MINORS
from matrix.config.formats.read import PackageList, read_package_list
from matrix.config.job import AxisSpec, Job, Pattern, Stage
from matrix.config.load import build, draft
from matrix.config.options import Options
from matrix.config.requirements import Project, RequirementsReader, read_text
from matrix.diagnosis.upgrade.conda import pinned_release, requirement_of
from matrix.envs.conda_specs import is_conda
from matrix.envs.interpreters import is_path
from matrix.envs.lock import Recipe
from matrix.envs.releases import ReleaseIndex, default_python, pythons_with_wheels
from matrix.errors import InputError
from matrix.records import Cell
from matrix.runner.layout import axis_variable
from matrix.runner.setup import Setup

LOCK_FILES = (
    *("uv.lock", "poetry.lock", "pdm.lock", "pylock.toml", "Pipfile.lock"),
    *("requirements.txt", "environment.yml"),
)
"""What a project starts from, by preference."""
MAX_JOB_STARTS = 6


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A job, with the files that say where its versions start and what may not be passed."""

    job: Job
    is_command: bool
    lists: Sequence[PackageList] = ()
    declarations: Sequence[Declaration] = ()
    project: Project | None = None
    own_python: str | None = None
    """The Python that the files were made for, if they say."""
    index_options: Sequence[str] = ()
    """The lines by which the files name their indexes."""

    def has_conda(self, stage: str) -> bool:
        """Whether the stage's environment has conda packages."""
        own = self.job.stages[stage]
        varied = (package for name in own.installs for package in self.job.axes[name].packages)
        return any(map(is_conda, (*self.listed, *own.requirements, *varied)))

    @property
    def listed(self) -> list[str]:
        """The requirements of all the files."""
        return list(dict.fromkeys(line for one in self.lists for line in one.requirements))


def load_subject(options: Options, sources: Sequence[str], *, for_bounds: bool = False) -> Subject:
    """The subject of the command line. `sources` are the files of `--from`."""
    raw, file = draft(options)
    reader = RequirementsReader()
    if not options.command:
        lists = [read_package_list(name, reader) for name in sources]
        return _subject(build(raw, file, options, reader), lists, reader, is_command=False)
    project = Project.at(Path.cwd())
    if not (sources or for_bounds) and options.further_files:
        sources, options = options.further_files, replace(options, further_files=None)
    if not (sources or options.axes or (for_bounds and project.tables)):
        sources = [name for name in LOCK_FILES if Path(name).is_file()][:1]
        reader.notes += [f"Starting from {name}; --from gives another file." for name in sources]
    lists = [read_package_list(name, reader) for name in sources]
    if not options.axes:
        options = _with_project(options, project, lists)
    job = build(raw, file, options, reader)
    if not (lists or job.axes or any(stage.requirements for stage in job.stages.values())):
        raise InputError(
            "there are no packages to start from: this folder has no lock, and no pyproject.toml "
            "with dependencies. Give --from FILE, or --with REQUIREMENT."
        )
    subject = _subject(job, lists, reader, is_command=True)
    own = subject.own_python or _python_of_folder()
    beside = [d for name in sources or [""] for d in _declarations(Path(name) if name else None)]
    return replace(
        subject,
        job=replace(
            subject.job,
            python=job.python or (declared.oldest_python(project) if for_bounds else own),
        ),
        declarations=beside,
        project=project if project.tables else None,
        own_python=own,
    )


def _subject(
    job: Job, lists: Sequence[PackageList], reader: RequirementsReader, *, is_command: bool
) -> Subject:
    pairs = (FileEnds(one, one, has_chosen_python=bool(job.python)) for one in lists)
    ends = [installable_ends(pair, job, ReleaseIndex(job.indexes)) for pair in pairs]
    notes = dict.fromkeys([*job.from_files.notes, *(note for end in ends for note in end.notes)])
    return Subject(
        job=replace(job, from_files=replace(job.from_files, notes=tuple(notes))),
        is_command=is_command,
        lists=[end.good for end in ends],
        own_python=next((one.python for one in lists if one.python), None),
        index_options=[
            *(f"--index-url {url}" for url in filter(None, [reader.index_url])),
            *(f"--extra-index-url {url}" for url in [*reader.extra_index_urls, *reader.origins]),
            *(f"--find-links {url}" for url in dict.fromkeys(reader.find_links)),
        ],
    )


def _declarations(lock: Path | None) -> list[Declaration]:
    """Those beside the file if it has a project there, or else this folder's."""
    is_beside = lock and any(lock.with_name(n).is_file() for n in ("pyproject.toml", "Pipfile"))
    return declared.declarations(lock.parent if lock and is_beside else Path.cwd(), lock)


def _with_project(options: Options, project: Project, lists: Sequence[PackageList]) -> Options:
    """Install this folder's project, where the files and flags leave out what its tests need."""
    entries, groups = list(options.further or ()), options.groups
    here = f"{Path.cwd().resolve().as_uri()}"
    urls = {requirement_of(line).url for one in lists for line in one.requirements}
    if here in urls or any(re.match(r"(-e\s+)?\./?(\[|$)", entry) for entry in entries):
        return options
    if declared.is_buildable(project) and (not lists or Path("src").is_dir()):
        entries.append(".")
    elif not lists:
        entries += map(str, declared.dependencies(project))
    if not (lists or groups) and "dev" in project.tables.get("dependency-groups", ()):
        groups = ["dev"]
    return replace(options, further=entries, groups=groups)


def _python_of_folder() -> str | None:
    file = Path(".python-version")
    minor = re.search(r"\b3\.\d+", read_text(file)) if file.is_file() else None
    return minor[0] if minor else None


def earlier_python(subject: Subject, setup: Setup, asked: str | None) -> str | None:
    """The Python that the start was made for, if `--python` asks for another."""
    if not asked or is_path(asked):
        return None
    earlier, pins = (
        subject.own_python,
        [r for r in map(requirement_of, subject.listed) if not r.url],
    )
    if not earlier and (pins := [r for r in pins if pinned_release(r) and not is_conda(r.name)]):
        found = (setup.index.releases(r.name).get(Version(pinned_release(r) or "")) for r in pins)
        day = max((one.uploaded for one in found if one and one.uploaded), default=setup.now)
        minors = pythons_with_wheels(MINORS, day.date())
        earlier = default_python(minors, map(str, pins), setup.index)
    is_same = f"{asked}.".startswith(f"{earlier}.")
    return None if is_same else earlier


def is_version_axis(axis: AxisSpec, job: Job) -> bool:
    """Whether the axis only says where versions start. One that a stage's words name must stay."""
    is_named = any(stage.mentions(axis.name) for stage in job.stages.values())
    return (axis.has_releases or axis.kind in ("python", "date")) and not is_named


def start_recipes(setup: Setup) -> list[dict[str, Recipe]]:
    """Each stage's recipe for some of the swept versions: the newest, the oldest, then others."""
    job, swept = setup.job, {name: axis.swept for name, axis in setup.axes.items()}
    names = [name for name, axis in job.axes.items() if is_version_axis(axis, job)]
    others = product(*(swept[name][::-1] for name in names))
    ends = [tuple(swept[name][end] for name in names) for end in (-1, 0)]
    choices = dict.fromkeys([*ends, *(c for c, _ in zip(others, range(MAX_JOB_STARTS)))])  # noqa: B905
    cells = [cell.values for cell in _kept_cells(setup)]

    def recipe(stage: Stage, values: dict[str, str]) -> Recipe:
        own = (cell | values for cell in cells if set(stage.axes) <= {*cell, *values})
        return max((setup.layouts.recipe(stage, v) for v in own), key=lambda one: one.cuda)

    used = {stage.name: stage for cell in _kept_cells(setup) for stage in job.chain(cell.target)}
    return [
        {name: recipe(stage, dict(zip(names, choice, strict=True))) for name, stage in used.items()}
        for choice in list(choices)[:MAX_JOB_STARTS]
    ]


def without_version_axes(setup: Setup) -> Setup:
    """The job with its versions left to each stage's lock. Its cells differ in parameters alone."""
    job = setup.job
    gone = {name: axis for name, axis in job.axes.items() if is_version_axis(axis, job)}

    def stage_without(stage: Stage) -> Stage:
        installs = {name: extras for name, extras in stage.installs.items() if name in gone}
        told = {name: gone[name].packages[0] for name in installs}
        told |= {"python": "python"} if "python" in gone and "python" in stage.axes else {}
        return replace(
            stage,
            axes=tuple(name for name in stage.axes if name not in gone),
            installs={name: x for name, x in stage.installs.items() if name not in gone},
            version_variables={axis_variable(name): package for name, package in told.items()},
        )

    def kept(patterns: Sequence[Pattern]) -> tuple[Pattern, ...]:
        return tuple(pattern for pattern in patterns if gone.keys().isdisjoint(pattern.axes))

    job = replace(
        job,
        axes={name: axis for name, axis in job.axes.items() if name not in gone},
        stages={name: stage_without(stage) for name, stage in job.stages.items()},
        excludes=kept(job.excludes),
        expects=kept(job.expects),
    )
    axes = {name: axis for name, axis in setup.axes.items() if name not in gone}
    varied = {*setup.layouts.varied, *(p for axis in gone.values() for p in axis.packages)}
    pythons = dict(setup.layouts.pythons)
    for name in job.stages if "python" in gone else ():
        pythons.setdefault(name, setup.axes["python"].swept[-1])
    layouts = replace(setup.layouts, job=job, axes=axes, varied=varied, pythons=pythons)
    return replace(setup, job=job, axes=axes, cells=_kept_cells(setup), layouts=layouts)


def _kept_cells(setup: Setup) -> list[Cell]:
    """Each target with every value of its parameters, and the last value of any other axis."""
    axes = {name: a for name, a in setup.axes.items() if not is_version_axis(a.spec, setup.job)}
    last = {name: axis.swept[-1] for name, axis in axes.items() if axis.spec.is_ordered}
    cells = (Cell(c.target, tuple(a for a in c.axes if a[0] in axes)) for c in setup.cells)
    return list(dict.fromkeys(cell.at(last) for cell in cells))
