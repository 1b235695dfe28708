"""Brings the environment in a conda file as near as the channels allow, and says what changed."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import takewhile

from matrix.config.ends import FileEnds
from matrix.config.formats.read import PackageList
from matrix.config.job import CondaList, Job
from matrix.config.translation import APPROXIMATE, for_linux, substitute, translate
from matrix.envs import cuda
from matrix.envs.channels import Build
from matrix.envs.conda_resolver import CondaSolver
from matrix.envs.conda_specs import CondaSpec, package_of, pypi_name, variant
from matrix.envs.index_settings import CONDA_FORGE
from matrix.envs.interpreters import is_path
from matrix.envs.releases import ReleaseIndex, meets_all
from matrix.errors import InfrastructureError, InputError, Unresolvable

ONLY_FOR_PIP = {"python", "pip", "setuptools", "wheel"}
"""If the channels have no other package of a file, conda would add nothing to a translation."""
Changes = dict[CondaSpec, CondaSpec | str | None]
"""For each package of a file: the spec to install, or its requirement on PyPI, or nothing."""


def installable_ends(ends: FileEnds, job: Job, index: ReleaseIndex) -> FileEnds:
    """The two ends as conda environments if both are conda's; failing that, translated to PyPI."""
    good, bad = ends.good.conda, ends.bad.conda
    if not (good and bad):
        return translate(ends, index)
    try:
        if _has_nothing(good, index) and _has_nothing(bad, index):
            reason = "The channels have none of their packages"
        else:
            return _as_conda(ends, good, bad, job, index)
    except InfrastructureError as error:
        reason = f"conda's packages cannot be had ({str(error).rstrip('.')})"
    translated = translate(ends, index)
    notes = [APPROXIMATE, f"{reason}, so both lists are taken from PyPI.", *translated.notes]
    return replace(translated, notes=tuple(dict.fromkeys(notes)))


def with_installable_lists(job: Job, index: ReleaseIndex, notice: Callable[[str], None]) -> Job:
    """The job with the conda files of `-r` brought as near as they can be."""
    for listed in job.from_files.conda_lists:
        stages = {}
        for name, stage in job.stages.items():
            own = {s: line for s, line in listed.packages.items() if str(s) in stage.requirements}
            if own:
                python = stage.python or job.python
                if "python" in stage.axes or python != listed.python:
                    own = {spec: line for spec, line in own.items() if spec.name != "python"}
                fitter = CondaFitter(
                    replace(listed, packages=own), index, _solver(job, index), python
                )
                changes = fitter.nearest()
                for note in _with_warning(list(fitter.notes(changes))):
                    notice(note)
                others = (r for r in stage.requirements if r not in map(str, listed.packages))
                stages[name] = replace(stage, requirements=(*_lines(changes), *others))
        job = replace(job, stages={**job.stages, **stages})
    return job


@dataclass(frozen=True)
class CondaFitter:
    """Finds the packages nearest to one file's that can be installed together."""

    listed: CondaList
    index: ReleaseIndex
    solver: CondaSolver
    python: str | None
    """The Python that is chosen apart from the file, if one is."""
    first: Collection[str] = ()
    """The packages that matter most, since the two files differ in them."""
    from_pypi: Collection[str] = ()
    """The packages whose versions only PyPI has."""
    now: datetime = field(default_factory=lambda: datetime.now(UTC))

    def nearest(self) -> Changes:
        """What to install for each package of the file."""
        self.index.conda.read(spec.name for spec in self.listed.packages)
        self._check_hashes()
        options = {spec: list(dict.fromkeys(self._options(spec))) for spec in self.listed.packages}
        chosen: dict[CondaSpec, CondaSpec] = {}

        def fits(more: dict[CondaSpec, CondaSpec]) -> bool:
            with suppress(Unresolvable):
                self.solver.solve([*(chosen | more).values()], self.now, limits=self._limits)
                chosen.update(more)
                return True
            return False

        def add(specs: Sequence[CondaSpec]) -> None:
            """Add all at once where that works, so that few conflicts cost few solves."""
            if not specs or fits({spec: options[spec][0] for spec in specs}):
                return
            if len(specs) == 1:
                any(fits({specs[0]: option}) for option in options[specs[0]][1:])
            else:
                add(specs[: len(specs) // 2])
                add(specs[len(specs) // 2 :])

        add(sorted(filter(options.get, options), key=self._rank))
        changes: Changes = {spec: chosen.get(spec) or self.on_pypi(spec) for spec in options}
        # A wheel for numpy-base would take the place of conda's numpy.
        present = {pypi_name(spec.package) for spec in chosen}
        return {
            old: None if isinstance(new, str) and package_of(new) in present else new
            for old, new in changes.items()
        }

    def on_pypi(self, spec: CondaSpec) -> str | None:
        """The requirement on PyPI that stands for the package, if this Python can install it."""
        line = self.listed.packages[spec]
        line = line and substitute(line, index=self.index, is_conda=True, is_foreign=True)
        python = self.python or self.listed.python
        if line and python and not is_path(python) and not meets_all(python, [line], self.index):
            return None
        return line

    def notes(self, changes: Changes) -> Iterator[str]:
        """Each way in which the changes depart from the file."""
        name = self.listed.name
        if unused := [channel for channel in self.listed.channels if not self._is_used(channel)]:
            yield (
                f"{name}: it names {', '.join(unused)}, which only --channel brings into use. "
                "Its packages are taken from the channels in use."
            )
        changed = {old: new for old, new in changes.items() if new and new != old}
        rebuilt = [
            o for o, n in changed.items() if isinstance(n, CondaSpec) and n.version == o.version
        ]
        if rebuilt:
            yield f"{name}: took another build of {', '.join(spec.name for spec in rebuilt)}."
        if swapped := [f"{old} -> {new}" for old, new in changed.items() if old not in rebuilt]:
            yield f"{name}: swapped {', '.join(swapped)}."
        if dropped := [str(old) for old, new in changes.items() if not new]:
            yield f"{name}: dropped {', '.join(dropped)}."

    @property
    def _limits(self) -> list[CondaSpec]:
        is_version = self.python and not is_path(self.python)
        return [CondaSpec("python", f"{self.python}.*")] if is_version else []

    def _rank(self, spec: CondaSpec) -> tuple[bool, bool, bool]:
        """Where two pins conflict, the one that sorts first stays."""
        is_library = self.listed.packages[spec] is None
        return spec.name != "python", spec.name not in self.first, is_library

    def _options(self, spec: CondaSpec) -> Iterator[CondaSpec]:
        """The specs that some build fits, from the nearest on."""
        channels = self.index.conda
        if spec.name in self.from_pypi or not (builds := channels.builds(spec.name)):
            return
        if channels.matching(spec):
            yield spec
        wanted = spec.pinned or spec.minor
        exact = replace(spec, build="")
        near = [CondaSpec(spec.name, f"=={v}") for v in _nearest(wanted, builds)] if wanted else []
        for option in (exact, *near):
            # The same configuration, such as MKL or OpenBLAS, matters more than the very build.
            for word in sorted(variant(spec.build.strip("*"))):
                alike = replace(option, build=f"*{word}*")
                if 0 < len(channels.matching(alike)) < len(channels.matching(option)):
                    yield alike
            if channels.matching(option):
                yield option
        if wanted and channels.matching(series := CondaSpec(spec.name, f"{spec.minor}.*")):
            yield series
        if not self.on_pypi(spec):
            yield CondaSpec(spec.name)

    def _is_used(self, channel: str) -> bool:
        """Whether the channel, or by its last name a mirror of it, is among those in use."""
        names = {reader.channel.url.rpartition("/")[2] for reader in self.index.conda.readers}
        names |= {CONDA_FORGE.url.rpartition("/")[2], *["defaults"] * ("main" in names)}
        return channel.rpartition("/")[2] in names

    def _check_hashes(self) -> None:
        """Refuse a file of the listed name that has other contents."""
        for listed in self.listed.hashes:
            ((name, given),) = listed.files
            algorithm, _, wanted = given.partition(":")
            for build in self.index.conda.matching(CondaSpec.parse(listed.requirement)):
                found = _hash(build, algorithm) if build.record.file_name == name else ""
                if found not in ("", wanted.lower()):
                    raise InputError(
                        f"{listed.place}: {name} on {build.channel.url} is not the file that was "
                        f"locked: its {algorithm} is {found}. Give its own channel with "
                        "--channel, or lock again."
                    )


def _as_conda(
    ends: FileEnds, good: CondaList, bad: CondaList, job: Job, index: ReleaseIndex
) -> FileEnds:
    solver, python = _solver(job, index), job.python if ends.has_chosen_python else None
    notes = []
    if python:
        if {good.python, bad.python} - {None, python}:
            notes.append(f"Both lists run on Python {python}, in place of their own.")
        good, bad = (
            replace(one, packages={s: r for s, r in one.packages.items() if s.name != "python"})
            for one in (good, bad)
        )
    versions = [{(spec.name, spec.version) for spec in one.packages} for one in (good, bad)]
    differing = {name for name, _ in versions[0] ^ versions[1]}
    fitters = [
        CondaFitter(one, index, solver, python or (None if one.python else job.python), differing)
        for one in (good, bad)
    ]
    both = [fitter.nearest() for fitter in fitters]
    # The nearest release on the channels could hide the very difference that is looked for.
    moved = {
        old.name
        for changes in both
        for old, new in changes.items()
        if old.name in differing and not (isinstance(new, CondaSpec) and new.version == old.version)
    }
    moved -= {
        s.name for f in fitters for s in f.listed.packages if s.name in moved and not f.on_pypi(s)
    }
    if moved:
        both = [replace(fitter, from_pypi=moved).nearest() for fitter in fitters]
    fitted = []
    for end, fitter, changes in zip((ends.good, ends.bad), fitters, both, strict=True):
        from_pip, said = for_linux(
            PackageList(end.name, fitter.listed.from_pip), index, is_foreign=True
        )
        notes += [*fitter.notes(changes), *said]
        fitted.append(replace(end, requirements=(*_lines(changes), *from_pip.requirements)))
    return replace(ends, good=fitted[0], bad=fitted[1], notes=(*_with_warning(notes), *ends.notes))


def _has_nothing(listed: CondaList, index: ReleaseIndex) -> bool:
    """Whether the file has packages of its own, and the channels have none of them."""
    names = {spec.name for spec in listed.packages} - ONLY_FOR_PIP
    index.conda.read(names)
    return not any(map(index.conda.builds, names or [spec.name for spec in listed.packages]))


def _solver(job: Job, index: ReleaseIndex) -> CondaSolver:
    """No node is known yet, so a job that asks for a GPU is taken to have the newest driver."""
    on_gpu = any(
        stage.resources.get("gpu") or "cuda" in stage.options.values()
        for stage in job.stages.values()
    )
    newest = [*cuda.DRIVER_BRANCHES.values()][-1]
    return CondaSolver(index.conda, cuda=cuda.overridden(newest if on_gpu else ""))


def _nearest(wanted: str, builds: Sequence[Build]) -> list[str]:
    """The two versions around one, the one that shares more leading numbers with it first."""
    from rattler import Version

    older = [build.version for build in builds if build.record.version < Version(wanted)]
    newer = [build.version for build in builds if build.record.version > Version(wanted)]

    def shared(version: str) -> int:
        pairs = zip(version.split("."), wanted.split("."), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    return sorted([*older[-1:], *newer[:1]], key=shared, reverse=True)


def _hash(build: Build, algorithm: str) -> str:
    if folder := build.channel.folder:
        for path in filter(
            lambda p: p.is_file(), (folder / build.path, folder / build.record.file_name)
        ):
            with path.open("rb") as file:
                return hashlib.file_digest(file, algorithm).hexdigest()
    return (getattr(build.record, algorithm) or b"").hex()


def _lines(changes: Changes) -> list[str]:
    return list(dict.fromkeys(str(new) for new in changes.values() if new))


def _with_warning(notes: list[str]) -> list[str]:
    return [APPROXIMATE, *notes] if notes else []
