"""conda's packages in a set of versions: their requirements, releases and builds, and their file.

A set names versions only. A build stays for as long as its version does and the solver allows.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from matrix.envs.channels import ChannelIndex, CondaRelease
from matrix.envs.conda_specs import CONDA_PYTHON, PREFIX, CondaSpec, is_conda, without_build
from matrix.envs.index_settings import CONDA_FORGE, IndexSettings
from matrix.envs.lock import Lock, pinned_version

FOLLOWS_PYTHON = (f"{PREFIX}python_abi", f"{PREFIX}cpython")


class CondaRange(SpecifierSet):
    """The version and build of a conda spec, where a search expects a PEP 440 range."""

    def __init__(self, spec: CondaSpec) -> None:
        super().__init__()
        self.spec = spec

    def __str__(self) -> str:
        return str(self.spec).removeprefix(self.spec.package)

    def __bool__(self) -> bool:
        return bool(str(self))

    def contains(self, item: Any, *_: Any, **__: Any) -> bool:
        from rattler import Version, VersionSpec

        return VersionSpec(self.spec.version or "*").matches(Version(without_build(str(item))))


def requirement_of(line: str) -> Requirement:
    """Parse a line. That of a conda package has the name `conda:NAME`, and a `CondaRange`."""
    if not is_conda(line):
        return Requirement(line)
    requirement, spec = Requirement("conda"), CondaSpec.parse(line)
    requirement.name, requirement.specifier = spec.package, CondaRange(spec)
    return requirement


def pinned_release(requirement: Requirement) -> str | None:
    """The one release that a requirement of either kind names, if it does."""
    limits = requirement.specifier
    return limits.spec.pinned if isinstance(limits, CondaRange) else pinned_version(requirement)


def unpinned(requirement: Requirement) -> str:
    """A conda requirement without its range. Python keeps its minor version."""
    spec = CondaSpec.parse(str(requirement))
    return (
        f"{spec.package}=={spec.minor}.*" if spec.name == "python" and spec.minor else spec.package
    )


def conda_releases(channels: ChannelIndex, package: str, python: str) -> list[CondaRelease]:
    """The releases that an upgrade on this Python could take, oldest first."""
    releases = [] if package in FOLLOWS_PYTHON else channels.releases(package).values()
    return [release for release in releases if package != CONDA_PYTHON or release.file_for(python)]


def with_old_builds(new: Lock, old: Lock) -> dict[str, str]:
    """The new lock's packages, with the old one's build wherever the version has not moved."""
    same = {
        name: value
        for name, value in old.packages.items()
        if is_conda(name) and without_build(value) == without_build(new.packages.get(name, ""))
    }
    return new.packages | same


def named_in_conflict(words: str, packages: Collection[str]) -> set[str]:
    """Those of these pinned conda packages that the solver's message names."""
    return {PREFIX + name for name in re.findall(r"([\w.-]+) ==", words)}.intersection(packages)


def environment_yml(
    lock: Lock, indexes: IndexSettings, reasons: Mapping[str, str], from_pip: list[str]
) -> Iterator[str]:
    """The lines of an environment.yml with exactly the lock's builds."""
    channels = [channel.template or channel.url for channel in indexes.channels]
    if any(url.startswith(f"{CONDA_FORGE.url}/") for url in lock.urls.values()):
        channels = [*(url for url in channels if url != CONDA_FORGE.url), "conda-forge"]
    yield f"channels: {json.dumps(channels, ensure_ascii=False)}"
    yield "dependencies:"
    yield from (f"  - {line}" for line in conda_export(lock, reasons))
    entries = [line.partition("  # ") for line in from_pip if not line.startswith("#")]
    if any(not entry.startswith("--") for entry, _, _ in entries):
        yield from ["  - pip"] * (f"{PREFIX}pip" not in lock.packages)
        yield "  - pip:"
        yield from (f"      - {json.dumps(entry)}{mark}{why}" for entry, mark, why in entries)


def conda_export(lock: Lock, reasons: Mapping[str, str]) -> Iterator[str]:
    """The lock's conda packages as `conda list --export` writes them, each with why it is held."""
    for name in lock.urls:
        reason = f"  # {reasons[name]}" if name in reasons else ""
        yield f"{name.removeprefix(PREFIX)}={lock.packages[name]}{reason}"
