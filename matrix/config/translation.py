"""Turns two lists from other machines into ones that Linux can install, and says what changed."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from matrix.config.ends import FileEnds
from matrix.config.formats.read import PackageList
from matrix.config.requirements import UNNAMED, is_installable
from matrix.envs import conda_specs
from matrix.envs.lock import pinned_version
from matrix.envs.releases import ReleaseIndex
from matrix.host import redact

OTHER_SYSTEMS = {
    *("pywin32", "pypiwin32", "pywinpty", "pyreadline", "pyreadline3", "windows-curses", "wmi"),
    *("win32-setctime", "comtypes", "twisted-iocpsupport", "tensorflow-metal"),
}
LINUX_NAMES = {
    "tensorflow-intel": "tensorflow",
    "tensorflow-macos": "tensorflow",
    "onnxruntime-directml": "onnxruntime",
    "python-magic-bin": "python-magic",
}
APPROXIMATE = "The result is approximate: the lists cannot be installed as they are."
DEBIAN_BOGUS_PIN = "pkg-resources==0.0.0"


def translate(ends: FileEnds, index: ReleaseIndex) -> FileEnds:
    """The two ends with packages that Linux can install from the indexes, and notes of changes."""
    (good, said), (bad, also) = (for_linux(end, index) for end in (ends.good, ends.bad))
    notes = [*said, *also]
    if len({ends.good.python, ends.bad.python} - {None}) == 2:
        notes.append(f"The lists have Python {good.python} and {bad.python}; both run on one.")
    if notes:
        notes.insert(0, APPROXIMATE)
    return FileEnds(good, bad, (*notes, *ends.notes))


def for_linux(
    end: PackageList, index: ReleaseIndex, *, is_foreign: bool = False
) -> tuple[PackageList, list[str]]:
    """One list with packages that Linux can install from the indexes, and notes of the changes."""
    from_pypi = (line for line in end.requirements if not conda_specs.is_conda(line))
    names = {r.name for r in map(Requirement, from_pypi) if not r.marker}
    is_foreign |= end.is_conda or bool(names & {*OTHER_SYSTEMS, *LINUX_NAMES})
    nearest = partial(substitute, index=index, is_conda=end.is_conda, is_foreign=is_foreign)
    with ThreadPoolExecutor(8) as threads:
        lines = dict(zip(end.requirements, threads.map(nearest, end.requirements), strict=True))
    kept = tuple(dict.fromkeys(filter(None, lines.values())))
    return replace(end, requirements=kept), list(_notes(end, lines))


def _notes(end: PackageList, lines: dict[str, str | None]) -> Iterator[str]:
    if swapped := [f"{old} -> {new}" for old, new in lines.items() if new and new != old]:
        yield redact(f"{end.name}: swapped {', '.join(swapped)}.")
    dropped = [old.removeprefix(f"{UNNAMED} @ ") for old, new in lines.items() if not new]
    if dropped := [*dropped, *end.binaries]:
        yield redact(f"{end.name}: dropped {', '.join(dropped)}.")


def substitute(line: str, *, index: ReleaseIndex, is_conda: bool, is_foreign: bool) -> str | None:
    """The line itself where it will do, else the nearest that will, else None."""
    if conda_specs.is_conda(line):
        return line
    requirement = Requirement(line)
    if requirement.url:
        return _for_url(requirement, index)
    if line == DEBIAN_BOGUS_PIN or (requirement.name in OTHER_SYSTEMS and not requirement.marker):
        return None
    version = pinned_version(requirement)
    if not (is_conda or (version and (is_foreign or "+" in version))):
        return line
    name = (LINUX_NAMES | (conda_specs.PYPI_NAMES if is_conda else {})).get(
        requirement.name, requirement.name
    )
    releases = index.releases(name)
    renamed = line.replace(requirement.name, name, 1)
    usable = [number for number, release in releases.items() if release.serves_linux]
    if not version:
        return renamed if any(requirement.specifier.filter(usable)) else None
    for candidate in (version, Version(version).public):
        if Version(candidate) in usable:
            return renamed.replace(f"=={version}", f"=={candidate}", 1)
    # conda's opencv 4.8.0 is PyPI's 4.8.0.76.
    if is_conda and re.fullmatch(r"[\d.]+", version):
        for longer in list(SpecifierSet(f"=={version}.*").filter(usable))[-1:]:
            return renamed.replace(f"=={version}", f"=={longer}", 1)
    # A company's package that the index lacks is an error, which the user can put right.
    return None if is_conda or Version(version) in releases else line


def _for_url(requirement: Requirement, index: ReleaseIndex) -> str | None:
    """Replace a path that only the list's own machine has. pip freezes conda's packages so."""
    url = urlsplit(requirement.url or "")
    path = Path(unquote(url.path))
    if url.scheme != "file" or is_installable(path):
        return str(requirement)
    if requirement.name == UNNAMED or not (releases := index.releases(requirement.name)):
        return None
    with suppress(InvalidWheelFilename):
        public = Version(parse_wheel_filename(path.name)[1].public)
        if public in releases:
            return f"{requirement.name}=={public}"
    return requirement.name
