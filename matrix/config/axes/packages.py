"""Axes on one package: its releases, or the commits of its repository."""

import re
from collections.abc import Iterable, Sequence
from functools import cmp_to_key, partial
from itertools import pairwise
from pathlib import Path
from typing import Self

from packaging.utils import canonicalize_name

from matrix.cache import git
from matrix.config.axes.values import in_order, selection_of
from matrix.config.job import Axis, AxisSpec
from matrix.config.requirements import parse
from matrix.config.schema import AxisTable
from matrix.envs import versions
from matrix.envs.catalog import Catalog
from matrix.errors import InputError


class PackageAxis(AxisSpec):
    """The releases of a package on the indexes."""

    kind = "package"
    installs = has_series = has_releases = True

    @classmethod
    def parse(cls, name: str, table: AxisTable, folder: Path, place: str) -> Self | None:
        if not table.versions:
            return None
        name, package, extras = _package(name, table, place)
        selection = selection_of(table.versions, place)
        return cls(name=name, selection=selection, packages=(package,), extras=extras)

    def resolve(self, catalog: Catalog, place: str) -> Axis:
        releases = catalog.index.releases(self.packages[0])
        if not releases:
            raise InputError(
                f'{place}: the index has no package "{self.packages[0]}". '
                "Check the name; a parameter is given with --param or { values = [...] }."
            )
        every = list(releases)
        final = [v for v in every if not (v.is_prerelease or releases[v].is_yanked)]
        regular = every if catalog.pre else final
        expand = partial(versions.expand, regular=regular, every=every, place=place)
        chosen = {n: v for term in self.swept_terms(place) for n, v in expand(term).items()}
        listed = self.listed_beside_ends(lambda term: expand(term).values())
        values = tuple(map(str, sorted({*regular, *listed, *chosen.values()})))
        return Axis(self, values, {name: str(version) for name, version in chosen.items()})

    def requirement(self, value: str, extras: Sequence[str] = ()) -> str:
        return f"{_with_extras(self, extras)}=={value}"


class GitAxis(AxisSpec):
    """The commits of a package's repository, each built into a wheel."""

    kind = "git"
    installs = True

    @classmethod
    def parse(cls, name: str, table: AxisTable, folder: Path, place: str) -> Self | None:
        if not table.revisions:
            return None
        name, package, extras = _package(name, table, place)
        if "://" not in (url := (table.git or "").removeprefix("git+")):
            scp = re.fullmatch(r"([\w.-]+@[\w.-]+):(.*)", url)
            url = f"ssh://{scp[1]}/{scp[2]}" if scp else (folder / url).resolve().as_uri()
        selection = selection_of(table.revisions, place)
        return cls(name=name, selection=selection, packages=(package,), extras=extras, url=url)

    def resolve(self, catalog: Catalog, place: str) -> Axis:
        repository = git.repository(catalog.cache, self.url.partition("#")[0])

        def expand(term: str) -> dict[str, str]:
            return {name: repository.commit(name) for name in term.split("..")}

        chosen = {n: c for term in self.ends or self.terms for n, c in expand(term).items()}
        commits = list(dict.fromkeys(chosen.values()))
        if len(self.ends) == 1:
            later = repository.path(commits[0], repository.commit("HEAD"))[1:]
            return Axis(self, (*repository.history(commits[0]), *later), chosen)
        listed = dict(self.listed_beside_ends(lambda term: expand(term).items()))
        if line := _by_ancestry(repository, commits):
            inner = (c for c in listed.values() if repository.path(line[0], c))
            between = [c for c in inner if repository.path(c, line[-1])]
            commits = _by_ancestry(repository, [*line, *between]) or line
        elif isinstance(self.selection, str) or (listed and not {*commits} <= {*listed.values()}):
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
        return Axis(self, tuple(dict.fromkeys(values)), chosen)

    def requirement(self, value: str, extras: Sequence[str] = ()) -> str:
        url, mark, fragment = self.url.partition("#")
        return f"{_with_extras(self, extras)} @ git+{url}@{value}{mark}{fragment}"


def _package(name: str, table: AxisTable, place: str) -> tuple[str, str, tuple[str, ...]]:
    """The name of the axis, that of its package, and the package's extras."""
    requirement = parse(table.package or name, place)
    if requirement.specifier or requirement.url:
        raise InputError(f'{place}: "{requirement}" is no package name. Give versions apart.')
    package = canonicalize_name(requirement.name)
    return name if table.package else package, package, tuple(sorted(requirement.extras))


def _with_extras(axis: AxisSpec, extras: Sequence[str]) -> str:
    wanted = sorted({*axis.extras, *extras})
    return axis.packages[0] + (f"[{','.join(wanted)}]" if wanted else "")


def _by_ancestry(repository: git.Repository, commits: Iterable[str]) -> list[str]:
    """Oldest first, or nothing unless each descends from the one before it."""

    def compare(one: str, other: str) -> int:
        return -1 if repository.path(one, other) else 1

    line = sorted(dict.fromkeys(commits), key=cmp_to_key(compare))
    return line if all(repository.path(old, new) for old, new in pairwise(line)) else []
