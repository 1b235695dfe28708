"""The package whose commits are searched, and its two releases as the finding installed them."""

import re
from dataclasses import dataclass
from email import message_from_string
from email.message import Message
from functools import cached_property
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.utils import canonicalize_name

from matrix.envs.environments import environment
from matrix.envs.installer import Installer
from matrix.errors import InputError, suggestion
from matrix.executor.task import TaskSpec
from matrix.report.finding import differences
from matrix.repro.case import Case

NATIVE = re.compile(r".*\.so(\.\d+)*")


class NoCommit(Exception):
    """Why no commit can be named."""


@dataclass(frozen=True, kw_only=True)
class BlamedPackage:
    """A package of a finding's cause. `before` and `after` are in the order of the finding."""

    name: str
    before: str
    after: str
    stages: tuple[str, ...]
    """Those in which its version was shown to matter."""

    @classmethod
    def of(cls, case: Case, chosen: str | None, notes: list[str]) -> "BlamedPackage":
        """The chosen package; or else that of the axis, if it is a cause; or else the first."""
        assert case.finding
        cause, axis = case.finding["cause"], case.finding["axis"]
        own = case.job["axes"].get(axis, {}).get("packages") or [axis]
        every = [vars(change) for change in differences(*(side.cell for side in case.sides))]
        if chosen:
            name = chosen if ":" in chosen else canonicalize_name(chosen)
            changes = _both_have(cause, name) or _both_have(every, name)
            if not changes:
                hint = suggestion(name, {change["package"] for change in _both_have(every)})
                raise InputError(f'--package: the sides have no two releases of "{name}". {hint}')
        else:
            changes = _both_have(cause or [c for c in every if c["package"] in own])
            changes.sort(key=lambda change: (change["package"] not in own, _is_python(change)))
        if not changes:
            moved = ", ".join(sorted({change["package"] for change in cause}))
            raise NoCommit(
                f"its cause is that {moved} is installed on one side only."
                if moved
                else "no package was shown to cause it. Choose one with --package NAME."
            )
        first = changes[0]
        if others := sorted({change["package"] for change in cause} - {first["package"]}):
            notes.append(f"The finding's cause has {', '.join(others)}: see --package.")
        pair = (first["package"], first["before"], first["after"])
        stages = (c["stage"] for c in changes if (c["package"], c["before"], c["after"]) == pair)
        return cls(name=pair[0], before=pair[1], after=pair[2], stages=tuple(stages))

    @property
    def project(self) -> str:
        """Its name without that of its installer, such as `conda:`."""
        return self.name.rpartition(":")[2]


def _both_have(changes: list[dict[str, str]], name: str = "") -> list[dict[str, str]]:
    return [c for c in changes if c["before"] and c["after"] and name in ("", c["package"])]


def _is_python(change: dict[str, str]) -> bool:
    return change["package"] == "python"


@dataclass(frozen=True)
class InstalledRelease:
    """The files and metadata of one release. They are read, and never imported."""

    version: str
    distribution: PathDistribution | None = None
    """None for what is no Python package, such as the interpreter."""

    @classmethod
    def of(
        cls, installer: Installer, spec: TaskSpec, name: str, version: str
    ) -> "InstalledRelease":
        """Find it in a task's environment, which is built if the cache has lost it."""
        folder = environment(installer, spec.lock, spec.image)
        for info in folder.glob("lib/python*/site-packages/*.dist-info"):
            if canonicalize_name(info.name.partition("-")[0]) == name:
                return cls(version, PathDistribution(info))
        return cls(version)

    @property
    def metadata(self) -> Message:
        """The fields of its METADATA."""
        return message_from_string(
            (self.distribution and self.distribution.read_text("METADATA")) or ""
        )

    @cached_property
    def files(self) -> dict[str, Path]:
        """Where each of its files is, by its path below site-packages."""
        if not self.distribution:
            return {}
        top = Path(str(self.distribution.locate_file(""))).resolve()
        paths = {str(file): top / file for file in self.distribution.files or ()}
        return {
            name: path
            for name, path in paths.items()
            if ".dist-info/" not in name and path.is_file() and path.resolve().is_relative_to(top)
        }

    @cached_property
    def native_bytes(self) -> int:
        """The size of its compiled code, without the libraries that it only bundles."""
        own = (path for name, path in self.files.items() if ".libs/" not in name)
        return sum(path.stat().st_size for path in own if NATIVE.fullmatch(path.name))
