"""An axis with its real values: those that are swept, and every one that a search may try."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from shutil import which

from packaging.version import Version

from matrix import host
from matrix.cache import git, interpreters
from matrix.cache.layout import Cache
from matrix.errors import InputError, way_out
from matrix.releases import versions
from matrix.releases.index import Index
from matrix.spec.job import AxisSpec, Kind
from matrix.spec.requirements import path_from

FIRST_DAY = date(2016, 12, 23)
"""The release of Python 3.6, before which there is nothing for matrix to run."""


@dataclass(frozen=True)
class Axis:
    spec: AxisSpec
    values: tuple[str, ...]
    """In order. It may reach beyond the swept values, for a search that goes outwards."""
    chosen: Mapping[str, str]
    """The value that each swept name stands for."""

    @cached_property
    def position(self) -> dict[str, int]:
        return {value: position for position, value in enumerate(self.values)}

    @cached_property
    def swept(self) -> list[str]:
        return sorted(set(self.chosen.values()), key=self.position.__getitem__)

    def requirement(self, value: str, extras: Sequence[str] = ()) -> str:
        if self.spec.kind is Kind.REQUIREMENTS:
            return value
        wanted = sorted({*self.spec.extras, *extras})
        name = self.spec.packages[0] + (f"[{','.join(wanted)}]" if wanted else "")
        if self.spec.kind is Kind.PACKAGE:
            return f"{name}=={value}"
        url, mark, fragment = self.spec.url.partition("#")
        return f"{name} @ git+{url}@{value}{mark}{fragment}"


@dataclass(frozen=True, kw_only=True)
class Catalogue:
    """Finds the values of every kind of axis."""

    index: Index
    cache: Cache
    pre: bool
    now: datetime
    place: str

    def axis(self, spec: AxisSpec) -> Axis:
        readers = {
            Kind.PACKAGE: self._releases,
            Kind.PYTHON: self._pythons,
            Kind.DATE: self._days,
            Kind.GIT: self._commits,
        }
        return readers.get(spec.kind, _listed)(spec, f'{self.place}, axis "{spec.name}"')

    def python(self, request: str, place: str) -> str:
        """A version that conda-forge has, or an absolute path."""
        if not re.fullmatch(r"[\d.]+", request):
            found = which(path_from(Path(), request), path=host.VARIABLES.get("PATH"))
            if not found:
                raise InputError(
                    f'{place}: "{request}" is no version such as 3.11, and no program.'
                )
            return str(Path(found).absolute())
        if not interpreters.is_installed(self.cache, request):
            known = [*self.minors(), *map(str, interpreters.available(self.cache))]
            if request not in known:
                choices = ", ".join(self.minors())
                raise InputError(f"{place}: there is no Python {request}. Choose from: {choices}.")
        return request

    def minors(self) -> list[str]:
        known = interpreters.available(self.cache)
        return list(dict.fromkeys(f"{version.major}.{version.minor}" for version in known))

    def _releases(self, spec: AxisSpec, place: str) -> Axis:
        releases = self.index.releases(spec.packages[0])
        if not releases:
            raise InputError(
                f'{place}: the index has no package "{spec.packages[0]}". '
                "Check the name; a parameter is given with --param or { values = [...] }."
            )
        every = list(releases)
        regular = [v for v in every if self.pre or not (v.is_prerelease or releases[v].is_yanked)]
        selection = spec.ends or spec.selection
        if isinstance(selection, str):
            chosen = {str(v): v for v in versions.select(selection, regular, every, place)}
        else:
            chosen = {name: versions.named(name, regular, every, place) for name in selection}
        values = tuple(map(str, sorted({*regular, *chosen.values()})))
        return Axis(spec, values, {name: str(version) for name, version in chosen.items()})

    def _pythons(self, spec: AxisSpec, place: str) -> Axis:
        selection = spec.ends or spec.selection
        if isinstance(selection, str):
            minors = [Version(minor) for minor in self.minors()]
            selection = tuple(map(str, versions.select(selection, minors, minors, place)))
        chosen = {name: self.python(name, place) for name in selection}
        if any(map(interpreters.is_path, chosen.values())):
            return Axis(spec, tuple(dict.fromkeys(chosen.values())), chosen)
        swept = sorted(map(Version, chosen.values()))
        between = [f"3.{minor}" for minor in range(swept[0].minor + 1, swept[-1].minor)]
        others = self.minors() if len(spec.ends) == 1 else between
        return Axis(spec, tuple(sorted({*chosen.values(), *others}, key=Version)), chosen)

    def _days(self, spec: AxisSpec, place: str) -> Axis:
        selection = spec.ends or spec.selection
        names = selection.split("..") if isinstance(selection, str) else selection
        chosen = {name: self._day(name, place) for name in names}
        days = (self.now.date() - FIRST_DAY).days + 1
        return Axis(spec, tuple(str(FIRST_DAY + timedelta(n)) for n in range(days)), chosen)

    def _day(self, text: str, place: str) -> str:
        today = self.now.date()
        try:
            day = today if text in ("now", "today") else date.fromisoformat(text)
        except ValueError:
            raise InputError(f'{place}: "{text}" is no date. Write 2024-06-16, or now.') from None
        if not FIRST_DAY <= day <= today:
            raise InputError(f"{place}: give a date from {FIRST_DAY} to {today}, not {day}.")
        return str(day)

    def _commits(self, spec: AxisSpec, place: str) -> Axis:
        repository = git.repository(self.cache, spec.url.partition("#")[0])
        selection = spec.ends or spec.selection
        names = selection.split("..") if isinstance(selection, str) else selection
        chosen = {name: repository.commit(name) for name in names}
        commits = list(dict.fromkeys(chosen.values()))
        if len(spec.ends) == 1:
            later = repository.path(commits[0], repository.commit("HEAD"))[1:]
            return Axis(spec, (*repository.history(commits[0]), *later), chosen)
        if len(commits) == 2 and repository.path(commits[1], commits[0]):
            commits.reverse()
        values = commits[:1]
        for old, new in pairwise(commits):
            way = repository.path(old, new)
            if not way and (spec.ends or isinstance(selection, str)):
                raise InputError(
                    f"{place}: neither of {' and '.join(names)} descends from the other. "
                    "Give their merge base as one end."
                )
            values += way[1:] or [new]
        return Axis(spec, tuple(dict.fromkeys(values)), chosen)


def _listed(spec: AxisSpec, place: str) -> Axis:
    values = tuple(spec.selection)
    if spec.kind is Kind.PARAMETER:
        values = tuple(dict.fromkeys((*values, *spec.ends)))
    for end in set(spec.ends) - set(values):
        raise InputError(f'{place}: it has no value "{end}". {way_out(end, values)}')
    return Axis(spec, values, {value: value for value in spec.ends or values})
