"""The axis on a conda package: its releases, and any builds that are named."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from matrix.config.axes.values import selection_of
from matrix.config.job import Axis, AxisSpec
from matrix.config.requirements import parse_conda
from matrix.config.schema import AxisTable
from matrix.envs import versions
from matrix.envs.catalog import Catalog
from matrix.envs.channels import ChannelIndex
from matrix.envs.conda_specs import PREFIX, CondaSpec, is_conda, without_build
from matrix.errors import InputError


class CondaAxis(AxisSpec):
    """The releases of a package on conda's channels. A value is `VERSION` or `VERSION=BUILD`."""

    kind = "conda"
    installs = has_series = has_releases = True

    @classmethod
    def parse(cls, name: str, table: AxisTable, folder: Path, place: str) -> Self | None:
        given = PREFIX + table.conda.removeprefix(PREFIX) if table.conda else table.package or name
        if not (table.versions and is_conda(given)):
            return None
        spec = parse_conda(given, place)
        if spec.version or spec.build:
            raise InputError(f'{place}: "{given}" is no package name. Give versions apart.')
        return cls(
            name=spec.package if is_conda(name) and given == name else name,
            selection=selection_of(table.versions, place),
            packages=(spec.package,),
        )

    def resolve(self, catalog: Catalog, place: str) -> Axis:
        channels, package = catalog.index.conda, self.packages[0]
        check_spec(CondaSpec.parse(package), channels, place)
        releases = channels.releases(package)
        final = [version for version, release in releases.items() if not release.is_prerelease]
        regular = list(releases) if catalog.pre else final
        expand = CondaVersions(channels, package, regular, place).expand
        chosen = {n: v for term in self.swept_terms(place) for n, v in expand(term).items()}
        named = {*chosen.values(), *self.listed_beside_ends(lambda term: expand(term).values())}
        values = {*named, *(set(regular) - set(map(without_build, named)))}

        def order(value: str) -> tuple[object, ...]:
            first = channels.matching(CondaSpec.parse(self.requirement(value)))[0]
            return *first.order, value

        return Axis(self, tuple(sorted(values, key=order)), chosen)

    def requirement(self, value: str, extras: Sequence[str] = ()) -> str:
        return f"{self.packages[0]}=={value}"


@dataclass(frozen=True)
class CondaVersions:
    """Tells which releases a term means, as `envs/versions.py` does, but in conda's order."""

    channels: ChannelIndex
    package: str
    regular: Sequence[str]
    """The versions that count unless one is named, oldest first."""
    place: str

    def expand(self, term: str) -> dict[str, str]:
        """The values that one term of a list means. One alone keeps the term as its name."""
        if not versions.is_expression(term):
            return {term: self._named(term)}
        if not (found := self._select(term)):
            raise InputError(f'{self.place}: no release is in "{term}". {self._range()}')
        return {term: found[0]} if len(found) == 1 else {version: version for version in found}

    def _named(self, term: str) -> str:
        """The release or build of this name or, where there is none, the newest of this series."""
        version, _, build = term.partition("=")
        version = version.removesuffix(".*")
        if version not in self.channels.releases(self.package):
            series = self._inside(f"=={version}.*") if version.count(".") < 2 else []
            version = next(reversed(series or self._inside(f"=={version}")), version)
        value = f"{version}={build}" if build else version
        check_spec(parse_conda(f"{self.package}=={value}", self.place), self.channels, self.place)
        return value

    def _select(self, expression: str) -> list[str]:
        if expression == "all":
            return list(self.regular)
        if not expression.startswith("latest"):
            inside = self._inside(expression)
            return list(dict.fromkeys([*inside[:1], *_newest_of_each_series(inside)]))
        if not (count := re.fullmatch(r"latest(?::([1-9]\d*))?", expression)):
            raise InputError(f'{self.place}: in "{expression}", write a count, such as latest:3.')
        return _newest_of_each_series(self.regular)[-int(count[1] or 1) :]

    def _inside(self, limits: str) -> list[str]:
        wanted = parse_conda(self.package + limits, self.place)
        builds = self.channels.builds(wanted.name)
        fitting = {build.version for build in builds if wanted.match_spec.matches(build.record)}
        return [version for version in self.regular if version in fitting]

    def _range(self) -> str:
        every = list(self.channels.releases(self.package))
        hint = " Pre-releases count with --pre." * (len(every) > len(self.regular))
        return f"They run from {every[0]} to {every[-1]}.{hint}"


def check_spec(spec: CondaSpec, channels: ChannelIndex, place: str) -> None:
    """Refuse a requirement that no build fits, with the nearest that there are."""
    from rattler import Version

    if channels.matching(spec):
        return
    if not (releases := channels.releases(spec.package)):
        asked = " or ".join(reader.channel.url for reader in channels.readers) or "any channel"
        raise InputError(
            f'{place}: there is no conda package "{spec.name}" for Linux on {asked}. '
            "Check the name, or give its channel with --channel."
        )
    if builds := channels.matching(CondaSpec(spec.name, spec.version)):
        newest = ", ".join(list(dict.fromkeys(build.string for build in builds))[-8:])
        raise InputError(f'{place}: there is no build "{spec.build}". Choose from: {newest}.')
    every = list(releases)
    if not spec.pinned:
        raise InputError(f"{place}: no release fits. They run from {every[0]} to {every[-1]}.")
    at = sum(Version(version) < Version(spec.pinned) for version in every)
    nearest = ", ".join(every[max(at - 1, 0) : at + 1])
    raise InputError(f"{place}: there is no release {spec.pinned}. Nearest: {nearest}.")


def _newest_of_each_series(listed: Sequence[str]) -> list[str]:
    return list({tuple(version.split(".")[:2]): version for version in listed}.values())
