"""A job whose names all resolve: axes, and stages that know which of them they use."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache, cached_property
from pathlib import Path

from packaging.utils import canonicalize_name

from matrix.envs.index_settings import IndexSettings

PLACEHOLDER = re.compile(r"\{([\w.-]+)\}")
_canonical = cache(canonicalize_name)
Scalar = str | int | float | bool


class Kind(StrEnum):
    PACKAGE = "package"
    GIT = "git"
    REQUIREMENTS = "requirements"
    PYTHON = "python"
    DATE = "date"
    PARAMETER = "parameter"
    FOLDERS = "folders"
    IMAGES = "images"

    @property
    def installs(self) -> bool:
        """Whether a value is a requirement of the environment."""
        return self in (Kind.PACKAGE, Kind.GIT, Kind.REQUIREMENTS)


@dataclass(frozen=True, kw_only=True)
class AxisSpec:
    name: str
    kind: Kind
    selection: str | tuple[str, ...]
    """Values by name, or an expression such as a range or `latest:2`."""
    packages: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()
    url: str = ""
    targets: Mapping[str, str] = field(default_factory=dict)
    """The folder or image that each value stands for."""
    ends: tuple[str, ...] = ()
    """In a bisection, the values that are swept in place of the selection."""


@dataclass(frozen=True)
class Pattern:
    """Cells by their axis values. Each axis lists values or ranges, of which any may match."""

    axes: Mapping[str, tuple[str, ...]]
    signature: str = ""
    reason: str = ""


@dataclass(frozen=True)
class ListedHashes:
    """The hashes that a lock or a requirements file allows for one requirement."""

    place: str
    requirement: str
    files: tuple[tuple[str, str], ...]
    """Each file's name, or nothing where it is not given, and its `algorithm:hex`."""


@dataclass(frozen=True)
class FileDetails:
    """What a job's requirement and lock files say besides requirements and indexes."""

    hashes: tuple[ListedHashes, ...] = ()
    constraints: tuple[str, ...] = ()
    """Those of every stage, and of both ends of a bisection."""
    pythons: Mapping[str, str] = field(default_factory=dict)
    """The range of Pythons that each file was written for."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    step: str | None
    command: tuple[str, ...]
    options: Mapping[str, Scalar]
    ancestors: tuple[str, ...]
    """The stages that it needs, directly or not, nearest first."""
    axes: tuple[str, ...]
    """The axes that it uses itself."""
    installs: Mapping[str, tuple[str, ...]]
    """The axes that its environment holds, each with its extras."""
    requirements: tuple[str, ...]
    tools: tuple[str, ...]
    files: tuple[str, ...] | None
    python: str | None
    image: str | None
    env: Mapping[str, str]
    pass_env: tuple[str, ...]
    network: bool
    resources: Mapping[str, float]
    device: str
    """Words of the model that it asks for, which may be an `{axis}`."""
    timeout: float
    memory: int
    fail_if_log: str | None
    constraints: tuple[str, ...] = ()
    """The lines of the constraints files (`-c`) that its requirements name."""

    def mentions(self, axis: str) -> bool:
        return _canonical(axis) in self._mentioned

    @cached_property
    def _mentioned(self) -> set[str]:
        texts = (*self.command, *self.options.values(), *self.env.values())
        return mentioned([*texts, self.image, self.device])


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    file: Path | None
    place: str
    """How messages refer to the job."""
    folder: Path
    axes: Mapping[str, AxisSpec]
    stages: Mapping[str, Stage]
    """Each after those that it needs."""
    excludes: tuple[Pattern, ...]
    expects: tuple[Pattern, ...]
    python: str | None
    as_of: str | None
    """`now`, a UTC time, or None for each environment's own date."""
    pre: bool
    sample: bool
    """Whether it sweeps only enough cells to cover every pair of values."""
    indexes: IndexSettings
    from_files: FileDetails = field(default_factory=FileDetails)

    @property
    def targets(self) -> list[str]:
        needed = {name for stage in self.stages.values() for name in stage.ancestors}
        return [name for name in self.stages if name not in needed]

    def chain(self, target: str) -> list[Stage]:
        """The stages that a cell of this target runs, in order."""
        names = {target, *self.stages[target].ancestors}
        return [stage for stage in self.stages.values() if stage.name in names]

    def axes_of(self, target: str) -> list[str]:
        used = {axis for stage in self.chain(target) for axis in stage.axes}
        return [name for name in self.axes if name in used]

    def moved_by(self, axes: Iterable[str]) -> frozenset[str]:
        """The stages whose keys these axes can change."""
        return frozenset(name for name in self.stages if set(axes) & set(self.axes_of(name)))


def mentioned(texts: Iterable[object]) -> set[str]:
    return {_canonical(name) for text in texts for name in PLACEHOLDER.findall(str(text))}


def fill(text: str, values: Mapping[str, object]) -> str:
    """Replace each `{name}` that is among the values. Other braces stay as they are."""
    known: dict[str, str] = {_canonical(name): str(value) for name, value in values.items()}
    return PLACEHOLDER.sub(lambda match: known.get(_canonical(match[1]), match[0]), text)


def find_axis(name: str, axes: Iterable[str]) -> str | None:
    """The axis of this name, however its case and punctuation were spelled."""
    return next((a for a in axes if _canonical(a) == _canonical(name)), None)
