"""An axis with its real values: those that are swept, and every one that a search may try."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import cached_property, cmp_to_key
from itertools import pairwise
from pathlib import Path
from shutil import which
from typing import TypeVar

from packaging.version import Version

from matrix import host
from matrix.cache import git
from matrix.cache.directory import Cache
from matrix.config.axis_parse import find_label, in_order
from matrix.config.job import AxisSpec, Kind
from matrix.config.requirements import path_from
from matrix.envs import interpreters, versions
from matrix.envs.releases import ReleaseIndex
from matrix.errors import InputError, suggestion

T = TypeVar("T")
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
class Catalog:
    """Finds the values of every kind of axis."""

    index: ReleaseIndex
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
        if request == "latest":
            return self.minors()[-1]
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

    def python_version(self, request: str) -> str:
        """The version of what `python` returned, found without installing anything."""
        is_path = interpreters.is_path(request)
        return interpreters.interpreter(self.cache, request).version if is_path else request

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
        chosen: dict[str, Version] = {}
        for term in _swept_terms(spec, place):
            chosen |= versions.expand(term, regular, every, place)
        listed = _listed_beside_ends(
            spec, lambda t: versions.expand(t, regular, every, place).values()
        )
        values = tuple(map(str, sorted({*regular, *listed, *chosen.values()})))
        return Axis(spec, values, {name: str(version) for name, version in chosen.items()})

    def _pythons(self, spec: AxisSpec, place: str) -> Axis:
        def expand(term: str) -> dict[str, str]:
            if not versions.is_expression(term):
                return {term: self.python(term, place)}
            minors = [Version(minor) for minor in self.minors()]
            return {n: str(v) for n, v in versions.expand(term, minors, minors, place).items()}

        chosen = {n: v for term in _swept_terms(spec, place) for n, v in expand(term).items()}
        values = [*_listed_beside_ends(spec, lambda t: expand(t).values()), *chosen.values()]
        # Interpreters by path may be all that a machine without conda-forge has.
        if not all(map(interpreters.is_path, chosen.values())):
            swept = [Version(self.python_version(value)).minor for value in chosen.values()]
            between = [f"3.{minor}" for minor in range(min(swept) + 1, max(swept))]
            values += self.minors() if len(spec.ends) == 1 else between
        return Axis(spec, tuple(sorted(dict.fromkeys(values), key=self._python_order)), chosen)

    def _python_order(self, request: str) -> Version:
        """A bare minor version stands for its newest patch release."""
        version = self.python_version(request)
        return Version(version if version.count(".") > 1 else f"{version}.99")

    def _days(self, spec: AxisSpec, place: str) -> Axis:
        names = (name.strip() for term in spec.ends or _terms(spec) for name in term.split(".."))
        chosen = {name: self._day(name, place) for name in names}
        days = (self.now.date() - FIRST_DAY).days + 1
        return Axis(spec, tuple(str(FIRST_DAY + timedelta(n)) for n in range(days)), chosen)

    def _day(self, text: str, place: str) -> str:
        today = self.now.date()
        try:
            day = today if text in ("now", "today", "latest") else date.fromisoformat(text)
        except ValueError:
            raise InputError(f'{place}: "{text}" is no date. Write 2024-06-16, or now.') from None
        if not FIRST_DAY <= day <= today:
            raise InputError(f"{place}: give a date from {FIRST_DAY} to {today}, not {day}.")
        return str(day)

    def _commits(self, spec: AxisSpec, place: str) -> Axis:
        repository = git.repository(self.cache, spec.url.partition("#")[0])

        def expand(term: str) -> dict[str, str]:
            return {name: repository.commit(name) for name in term.split("..")}

        chosen = {n: c for term in spec.ends or _terms(spec) for n, c in expand(term).items()}
        commits = list(dict.fromkeys(chosen.values()))
        if len(spec.ends) == 1:
            later = repository.path(commits[0], repository.commit("HEAD"))[1:]
            return Axis(spec, (*repository.history(commits[0]), *later), chosen)
        listed = dict(_listed_beside_ends(spec, lambda term: expand(term).items()))
        if line := _by_ancestry(repository, commits):
            inner = (c for c in listed.values() if repository.path(line[0], c))
            between = [c for c in inner if repository.path(c, line[-1])]
            commits = _by_ancestry(repository, [*line, *between]) or line
        elif isinstance(spec.selection, str) or (listed and not {*commits} <= {*listed.values()}):
            raise InputError(
                f"{place}: neither of {' and '.join(chosen)} descends from the other. "
                "Give their merge base as one end."
            )
        else:
            # Tags on release branches descend from nothing in the list, but their names may tell.
            named = listed or chosen
            commits = [named[name] for name in in_order(named)]
        values = commits[:1]
        for old, new in pairwise(commits):
            values += repository.path(old, new)[1:] or [new]
        return Axis(spec, tuple(dict.fromkeys(values)), chosen)


def _by_ancestry(repository: git.Repository, commits: Iterable[str]) -> list[str]:
    """Oldest first, or nothing unless each descends from the one before it."""

    def compare(one: str, other: str) -> int:
        return -1 if repository.path(one, other) else 1

    line = sorted(dict.fromkeys(commits), key=cmp_to_key(compare))
    return line if all(repository.path(old, new) for old, new in pairwise(line)) else []


def _terms(spec: AxisSpec) -> tuple[str, ...]:
    return (spec.selection,) if isinstance(spec.selection, str) else spec.selection


def _swept_terms(spec: AxisSpec, place: str) -> tuple[str, ...]:
    for end in spec.ends:
        if versions.is_expression(end) and end not in ("latest", "latest:1"):
            raise InputError(f'{place}: an end is one version or latest, not "{end}".')
    return spec.ends or _terms(spec)


def _listed_beside_ends(spec: AxisSpec, expand: Callable[[str], Iterable[T]]) -> list[T]:
    """In a bisection, those of the job's own values that exist. A search may try them."""
    found: list[T] = []
    for term in _terms(spec) if spec.ends else ():
        with suppress(InputError):
            found += expand(term)
    return found


def _listed(spec: AxisSpec, place: str) -> Axis:
    values = tuple(spec.selection)
    if spec.kind is Kind.PARAMETER:
        values = tuple(dict.fromkeys((*values, *spec.ends)))
    chosen = {}
    for name in spec.ends or values:
        if (value := find_label(name, values)) is None:
            raise InputError(f'{place}: it has no value "{name}". {suggestion(name, values)}')
        chosen[name] = value
    return Axis(spec, values, chosen)
