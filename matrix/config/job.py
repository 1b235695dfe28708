"""A job whose names all resolve: axes, and stages that know which of them they use."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, TypeVar

from packaging.utils import canonicalize_name

from matrix.config.judging import JudgingRules
from matrix.envs import versions
from matrix.envs.conda_specs import CondaSpec, without_build
from matrix.envs.index_settings import IndexSettings
from matrix.errors import InputError

if TYPE_CHECKING:
    from matrix.envs.catalog import Catalog

T = TypeVar("T")
PLACEHOLDER = re.compile(r"\{((?:conda:)?[\w.-]+)\}")
_canonical = cache(canonicalize_name)
Scalar = str | int | float | bool


@dataclass(frozen=True, kw_only=True)
class AxisSpec(ABC):
    """An axis as the job gives it. Each kind is a subclass in `config/axes/`."""

    kind: ClassVar[str]
    """The name under which the kind is stored."""
    installs: ClassVar[bool] = False
    """Whether a value is a requirement of the environment."""
    is_ordered: ClassVar[bool] = True
    has_series: ClassVar[bool] = False
    """Whether `2.15` stands for every 2.15.x."""
    has_releases: ClassVar[bool] = False
    """Whether its values are releases of its package on the indexes."""

    name: str
    selection: str | tuple[str, ...]
    """Values by name, or an expression such as a range or `latest:2`."""
    packages: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()
    url: str = ""
    targets: Mapping[str, str] = field(default_factory=dict)
    """The folder or image that each value stands for."""
    ends: tuple[str, ...] = ()
    """In a bisection, the values that are swept in place of the selection."""

    @abstractmethod
    def resolve(self, catalog: "Catalog", place: str) -> "Axis":
        """List its real values, oldest first. `place` begins a message about bad input."""

    def requirement(self, value: str, extras: Sequence[str] = ()) -> str:
        """The requirement that a value stands for, if the kind `installs`."""
        raise TypeError(f"a {self.kind} axis installs nothing")

    def pin(self, value: str) -> str:
        """A value as the user would type it, where a requirement will not do."""
        return f"{self.name}={value}"

    @property
    def terms(self) -> tuple[str, ...]:
        """The values and expressions of its selection."""
        return (self.selection,) if isinstance(self.selection, str) else self.selection

    def swept_terms(self, place: str) -> tuple[str, ...]:
        """The ends of a bisection, or else `terms`."""
        for end in self.ends:
            if versions.is_expression(end) and end not in ("latest", "latest:1"):
                raise InputError(f'{place}: an end is one version or latest, not "{end}".')
        return self.ends or self.terms

    def listed_beside_ends(self, expand: Callable[[str], Iterable[T]]) -> list[T]:
        """In a bisection, those of the job's own values that exist. A search may try them."""
        found: list[T] = []
        for term in self.terms if self.ends else ():
            with suppress(InputError):
                found += expand(term)
        return found


class Positions(dict[str, int]):
    """The index of each value. A conda build that a search put in has that of its version."""

    def __missing__(self, value: str) -> int:
        alike = (at for known, at in self.items() if without_build(known) == without_build(value))
        if "=" not in value or (position := next(alike, None)) is None:
            raise KeyError(value)
        return position


@dataclass(frozen=True)
class Axis:
    """An axis with its real values: those that are swept, and all that a search may try."""

    spec: AxisSpec
    values: tuple[str, ...]
    """In order. It may reach beyond the swept values, for a search that goes outwards."""
    chosen: Mapping[str, str]
    """The value that each swept name stands for."""

    @cached_property
    def position(self) -> dict[str, int]:
        """The index of each value in `values`."""
        return Positions({value: position for position, value in enumerate(self.values)})

    @cached_property
    def swept(self) -> list[str]:
        """The values that are swept, in order."""
        return sorted(set(self.chosen.values()), key=self.position.__getitem__)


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


@dataclass(frozen=True, kw_only=True)
class CondaList:
    """The environment in one of conda's files, as it is written."""

    name: str
    packages: Mapping[CondaSpec, str | None]
    """Each conda package, with the requirement that would stand for it on PyPI."""
    from_pip: tuple[str, ...]
    channels: tuple[str, ...]
    hashes: tuple[ListedHashes, ...]
    python: str | None


@dataclass(frozen=True)
class FileDetails:
    """What a job's requirement and lock files say besides requirements and indexes."""

    hashes: tuple[ListedHashes, ...] = ()
    constraints: tuple[str, ...] = ()
    """Those of every stage, and of both ends of a bisection."""
    pythons: Mapping[str, str] = field(default_factory=dict)
    """The range of Pythons that each file was written for."""
    notes: tuple[str, ...] = ()
    conda_lists: tuple[CondaList, ...] = ()
    """The conda files that `-r` names."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One command or step of a job, with the axes and requirements that it uses."""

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
    reserves_memory: bool = False
    """Whether `--memory` set its limit. The default limit reserves nothing."""
    version_variables: Mapping[str, str] = field(default_factory=dict)
    """In an upgrade, the variables that tell it the version of a package, as an axis would."""

    def mentions(self, axis: str) -> bool:
        """Whether `{axis}` is in its command, options, variables, image or device."""
        return _canonical(axis) in self._mentioned

    @cached_property
    def _mentioned(self) -> set[str]:
        texts = (*self.command, *self.options.values(), *self.env.values())
        return mentioned([*texts, self.image, self.device])


@dataclass(frozen=True, kw_only=True)
class Job:
    """A validated job: its axes, its stages, and the settings for all of them."""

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
    judging: JudgingRules = field(default_factory=JudgingRules)

    @property
    def targets(self) -> list[str]:
        """The stages that no other needs. Each cell ends in one."""
        needed = {name for stage in self.stages.values() for name in stage.ancestors}
        return [name for name in self.stages if name not in needed]

    def resolve_axis(self, catalog: "Catalog", name: str) -> Axis:
        """One of its axes, with its real values."""
        return self.axes[name].resolve(catalog, f'{self.place}, axis "{name}"')

    def chain(self, target: str) -> list[Stage]:
        """The stages that a cell of this target runs, in order."""
        names = {target, *self.stages[target].ancestors}
        return [stage for stage in self.stages.values() if stage.name in names]

    def axes_of(self, target: str) -> list[str]:
        """The axes that this stage or any of its ancestors uses."""
        used = {axis for stage in self.chain(target) for axis in stage.axes}
        return [name for name in self.axes if name in used]

    def moved_by(self, axes: Iterable[str]) -> frozenset[str]:
        """The stages whose keys these axes can change."""
        return frozenset(name for name in self.stages if set(axes) & set(self.axes_of(name)))


def mentioned(texts: Iterable[object]) -> set[str]:
    """The canonical names of the `{placeholders}` in these texts."""
    return {_canonical(name) for text in texts for name in PLACEHOLDER.findall(str(text))}


def fill(text: str, values: Mapping[str, object]) -> str:
    """Replace each `{name}` that is among the values. Other braces stay as they are."""
    known: dict[str, str] = {_canonical(name): str(value) for name, value in values.items()}
    return PLACEHOLDER.sub(lambda match: known.get(_canonical(match[1]), match[0]), text)


def find_axis(name: str, axes: Iterable[str]) -> str | None:
    """The axis of this name, however its case and punctuation were spelled."""
    return next((a for a in axes if _canonical(a) == _canonical(name)), None)
