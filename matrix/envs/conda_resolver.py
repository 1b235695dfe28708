"""Solves the conda packages of a recipe, by the same rule of dates as `resolver.py`.

What is left of the recipe is then resolved from PyPI, with conda's distributions as given.
"""

import asyncio
import platform
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from importlib.metadata import PathDistribution
from typing import TYPE_CHECKING

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from matrix.envs import conda_packages, interpreters
from matrix.envs.channels import UNDATED, Build, ChannelIndex
from matrix.envs.conda_specs import CONDA_PYTHON, PREFIX, CondaSpec, is_conda
from matrix.envs.installer import Installer
from matrix.envs.lock import Lock, Recipe, Versions, pinned_version
from matrix.envs.releases import ReleaseIndex
from matrix.envs.resolver import FEW_PINS, RETRY_DELAYS, SETTLING, Resolution
from matrix.errors import Unresolvable

if TYPE_CHECKING:
    from rattler import GenericVirtualPackage

IMAGE_GLIBC = "2.36"
SUPPORTED_PYTHON = CondaSpec("python", f">={interpreters.OLDEST}")


@dataclass(frozen=True)
class CondaSolver:
    """Solves specs against the channels, for one kind of machine."""

    channels: ChannelIndex
    glibc: str = platform.libc_ver()[1]
    cuda: str = ""
    """The newest CUDA that the driver supports, or nothing without a GPU."""

    def solve(
        self,
        specs: Sequence[CondaSpec],
        when: datetime,
        *,
        prefer: Collection[Build] = (),
        limits: Sequence[CondaSpec] = (),
    ) -> list[Build]:
        """The builds as of that time. Those in `prefer` stay where they can, whatever their age.

        Given a libopenblas for which there is no libblas, a solver takes BLIS's libblas and says
        nothing. What BLIS then computes would be blamed on OpenBLAS, so that is no solution.
        """
        builds = self._solve(specs, when, prefer, limits)
        needed = {name for build in builds for name in build.needs}
        for fallback in (build for build in builds if build.record.track_features):
            others = self.channels.builds(fallback.name)
            unused = {name for build in others for name in build.needs} - needed
            for spec in (spec for spec in specs if spec.version and spec.name in unused):
                loose = [CondaSpec(s.name) if s.name == spec.name else s for s in specs]
                usual = self._solve(loose, when, prefer, limits)
                if any(b.name == fallback.name and spec.name in b.needs for b in usual):
                    raise Unresolvable(
                        f"no build of {fallback.name} fits {spec}. Nothing would use it, "
                        f"since {fallback.name} would be {fallback.value}."
                    )
        return builds

    def _solve(
        self,
        specs: Sequence[CondaSpec],
        when: datetime,
        prefer: Collection[Build],
        limits: Sequence[CondaSpec],
    ) -> list[Build]:
        from rattler import ChannelPriority, solve
        from rattler.exceptions import SolverError

        kept = {build.name: build for build in prefer}
        needed = {name for build in kept.values() for name in build.needs if name[:2] != "__"}
        roots = [*specs, *map(CondaSpec, sorted(needed))]
        found = [*self.channels.with_dependencies(roots, when), *kept.values()]
        builds = {build.record.url: build for build in found}
        solving = solve(
            [],
            [spec.match_spec for spec in specs],
            additional_packages=[b.record for b in builds.values() if kept.get(b.name) is not b],
            locked_packages=[build.record for build in kept.values()],
            constraints=[spec.match_spec for spec in (SUPPORTED_PYTHON, *limits)],
            virtual_packages=self._virtual_packages,
            channel_priority=ChannelPriority.Disabled,  # `matching` has applied it.
        )
        try:
            return sorted((builds[r.url] for r in asyncio.run(solving)), key=lambda b: b.name)
        except SolverError as error:
            reason = str(error).removeprefix("Cannot solve the request because of: ").strip()
            raise Unresolvable(f"conda found no solution: {reason[:6000]}") from None

    @cached_property
    def _virtual_packages(self) -> list["GenericVirtualPackage"]:
        from rattler import Override, VirtualPackage, VirtualPackageOverrides

        given = {"libc": Override.string(self.glibc), "cuda": Override.string(self.cuda)}
        detected = VirtualPackage.detect(VirtualPackageOverrides(**given))
        return [package.into_generic() for package in detected]


@dataclass(frozen=True)
class CondaResolution:
    """Resolves the conda packages of one recipe."""

    recipe: Recipe
    installer: Installer
    index: ReleaseIndex
    now: datetime

    def lock(self) -> tuple[Lock, Recipe | None]:
        """The lock of the conda packages, and the recipe of what PyPI must add, if anything."""
        dates = {spec: date for spec in self._specs if (date := self._date(spec))}
        if as_of := self.recipe.as_of:
            when = self.now if as_of == "now" else min(datetime.fromisoformat(as_of), self.now)
            builds = self._at_one_date(when)
        else:
            builds, when = self._in_layers(dates)
        python = next((build for build in builds if build.name == "python"), None)
        named = {PREFIX + build.name: build for build in builds}
        lock = Lock(
            python=self.recipe.python,
            interpreter=f"python-{python.version}-{python.string}"
            if python
            else self._own.identity,
            packages={name: build.value for name, build in named.items()},
            origins=[],
            from_source=[],
            as_of=when.isoformat(),
            hashes={
                name: {build.path: conda_packages.sha256_of(self.installer, build)}
                for name, build in named.items()
            },
            urls={name: build.record.url for name, build in named.items()},
        )
        if not self._from_pypi.requirements:
            return lock, None
        if python and not _is_standard(python):
            raise Unresolvable(f"wheels cannot be added to conda's python {python.value}.")
        users = {name for name, build in named.items() if "python" in build.needs}
        return lock, replace(
            self._from_pypi,
            python=interpreters.request_for(lock),
            provided=tuple(sorted(dict(self._provided(lock, users)).items())),
            not_before=max(dates.values()).isoformat() if dates and not as_of else "",
        )

    @cached_property
    def _from_pypi(self) -> Recipe:
        """The recipe without all that is conda's."""
        recipe = self.recipe
        return replace(
            recipe,
            requirements=tuple(line for line in recipe.requirements if not is_conda(line)),
            constraints=tuple(line for line in recipe.constraints if not is_conda(line)),
            keep=tuple(item for item in recipe.keep if not is_conda(item[0])),
            otherwise=tuple(item for item in recipe.otherwise if not is_conda(item[0])),
            without=tuple(name for name in recipe.without if not is_conda(name)),
            cuda_driver="",
        )

    @cached_property
    def _specs(self) -> list[CondaSpec]:
        return [CondaSpec.parse(line) for line in self.recipe.requirements if is_conda(line)]

    @cached_property
    def _own(self) -> interpreters.Interpreter:
        return interpreters.interpreter(
            self.installer.cache, self.recipe.python, self.index.indexes
        )

    @cached_property
    def _python(self) -> str | None:
        """The recipe's version of Python, unless a requirement on conda's takes its place."""
        is_kept = CONDA_PYTHON in dict(self.recipe.keep)
        if any(
            s.name == "python" and (s.minor or (is_kept and not s.version)) for s in self._specs
        ):
            return None
        return self._own.minor if interpreters.is_path(self.recipe.python) else self.recipe.python

    @cached_property
    def _solver(self) -> CondaSolver:
        solver = CondaSolver(self.index.conda, cuda=self.recipe.cuda_driver)
        return replace(solver, glibc=IMAGE_GLIBC) if self.installer.sandbox.is_container else solver

    def _date(self, spec: CondaSpec) -> datetime | None:
        """The date as of which a pin resolves. Raises if it has no build for this Python."""
        if not spec.pinned:
            return None
        python = self._python
        builds = self.index.conda.matching(spec)
        if not (times := [build.time for build in builds if not python or build.runs_on(python)]):
            reason = f"for Python {python}" if builds else "on the channels"
            raise Unresolvable(f"{spec} has no build {reason}.")
        dated = [time for time in times if time != UNDATED]
        return min(min(dated) + SETTLING, self.now) if dated else None

    def _in_layers(self, dates: dict[CondaSpec, datetime]) -> tuple[list[Build], datetime]:
        when = max([*dates.values(), *self._pypi_dates()], default=self.now)
        pins = sorted(dates, key=dates.__getitem__)
        builds: list[Build] = []
        for count in range(1, len(pins) + 1, len(pins) // FEW_PINS + 1):
            if (date := dates[pins[count - 1]]) < when:
                with suppress(Unresolvable):
                    builds = self._solve(pins[:count], date, builds)
        for date in (when, *(when + step for step in RETRY_DELAYS)):
            if date < self.now:
                with suppress(Unresolvable):
                    return self._solve_whole(self._specs, date, builds), date
        return self._solve_whole(self._specs, self.now, builds), self.now

    def _pypi_dates(self) -> list[datetime]:
        """The dates of the pins on PyPI, which date conda's unpinned packages too."""
        if not self._from_pypi.requirements:
            return []
        minors = (spec.minor for spec in self._specs if spec.name == "python")
        request = next(filter(None, minors), self.recipe.python)
        python = interpreters.interpreter(self.installer.cache, request, self.index.indexes)
        return Resolution(self._from_pypi, self.installer, self.index, self.now, python).pin_dates()

    def _at_one_date(self, when: datetime) -> list[Build]:
        keep, otherwise = self._found(self.recipe.keep), self._found(self.recipe.otherwise)
        prefer = (otherwise | keep).values()
        specs = self._specs
        try:
            builds = self._solve_whole(specs, when, prefer)
        except Unresolvable:
            # A full list names its dependencies too. Those that the other side does without may go.
            spare = {CondaSpec(name) for name in keep.keys() - otherwise.keys() if otherwise}
            if spare.isdisjoint(specs):
                raise
            specs = [spec for spec in specs if spec not in spare]
            builds = self._solve_whole(specs, when, prefer)
        # What had to move should move to the other side's build, not to a third.
        moved = [
            CondaSpec(build.name, f"=={other.version}", other.string)
            for build in builds
            if (other := otherwise.get(build.name)) and build not in (other, keep.get(build.name))
            if not any(spec.name == build.name and spec.pinned for spec in self._specs)
        ]
        if moved:
            with suppress(Unresolvable):
                return self._solve_whole([*specs, *moved], when, prefer)
        return builds

    def _found(self, versions: Versions) -> dict[str, Build]:
        own = [(name, value) for name, value in versions if is_conda(name)]
        self.index.conda.read(name.removeprefix(PREFIX) for name, _ in own)
        return {b.name: b for item in own if (b := self.index.conda.find(*item))}

    def _solve_whole(
        self, specs: Sequence[CondaSpec], when: datetime, prefer: Collection[Build]
    ) -> list[Build]:
        """Like `_solve`, but add setuptools, which old packages import without asking for it."""
        builds = self._solve(specs, when, prefer)
        found = {build.name: build for build in builds}
        is_old = "python" in found and int(found["python"].version.split(".")[1]) < 12
        if is_old and "setuptools" not in found:
            pins = [CondaSpec(b.name, f"=={b.version}", b.string) for b in builds]
            with suppress(Unresolvable):
                return self._solve([*pins, CondaSpec("setuptools")], when, [*prefer, *builds])
        return builds

    def _solve(
        self, specs: Sequence[CondaSpec], when: datetime, prefer: Collection[Build]
    ) -> list[Build]:
        """An interpreter by path stays, unless a package needs conda's Python."""
        python = [CondaSpec("python", f"{self._python}.*")] if self._python else []
        limits = [CondaSpec.parse(line) for line in self.recipe.constraints if is_conda(line)]
        if interpreters.is_path(self.recipe.python):
            return self._solver.solve(specs, when, prefer=prefer, limits=[*limits, *python])
        return self._solver.solve([*specs, *python], when, prefer=prefer, limits=limits)

    def _provided(self, lock: Lock, packages: set[str]) -> Iterator[tuple[str, str]]:
        """The name and metadata of each distribution of conda's that PyPI is to leave alone."""
        files = [file for file in conda_packages.locked_files(lock) if file.package in packages]
        wanted = list(map(Requirement, self._from_pypi.requirements))
        kept = dict(self._from_pypi.keep)
        for folder in conda_packages.unpacked(self.installer, files).values():
            for name, distribution in conda_packages.distributions(folder):
                with suppress(InvalidVersion, InvalidRequirement):
                    version = Version(distribution.version or "")
                    own = [r for r in wanted if r.name == name]
                    if not any(_replaces(r, version) or name in kept for r in own):
                        yield name, _metadata(name, version, distribution)


def combined(conda: Lock, pypi: Lock) -> Lock:
    """The lock of conda's packages with PyPI's on top."""
    return replace(
        conda,
        packages=conda.packages | pypi.packages,
        hashes=(conda.hashes or {}) | (pypi.hashes or {}),
        origins=pypi.origins,
        from_source=pypi.from_source,
        as_of=max(conda.as_of, pypi.as_of, key=datetime.fromisoformat),
    )


def _is_standard(python: Build) -> bool:
    return (
        "pypy" not in python.string and "graalpy" not in python.string and python.string[-1] != "t"
    )


def _replaces(requirement: Requirement, version: Version) -> bool:
    """Whether a requirement asks for PyPI's own file in place of conda's distribution."""
    is_met = requirement.specifier.contains(version, prereleases=True)
    return bool(requirement.url or pinned_version(requirement) or not is_met)


def _metadata(name: str, version: Version, distribution: PathDistribution) -> str:
    """A distribution's metadata with only its extras: conda has met its other requirements."""
    extras = distribution.metadata.get_all("Provides-Extra") or ()
    optional = (r for r in distribution.requires or () if "extra" in r.partition(";")[2])
    lines = [
        *("Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"),
        *(f"Provides-Extra: {extra}" for extra in extras),
        *(f"Requires-Dist: {Requirement(line)}" for line in optional),
    ]
    return "\n".join(lines) + "\n"
