"""A stage of one cell, ready to run, and the key of all that can change its result."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from matrix.cache.files import File
from matrix.devices.device import Demand
from matrix.digest import digest
from matrix.verdicts.signature import Fault
from matrix.verdicts.status import Status
from matrix.worker.execute import Spec


@dataclass(frozen=True, kw_only=True, eq=False)
class Work:
    stage: str
    label: str
    """How progress names it."""
    spec: Spec
    demand: Demand
    system: tuple[str, str]
    """The kind of sandbox, and the image's recipe or id."""
    is_step: bool
    fail_if_log: str | None
    inputs: Mapping[str, "Work"]
    """What it reads, by the name of each subfolder of MATRIX_IN."""

    @cached_property
    def key(self) -> str:
        spec = self.spec
        return digest(
            (spec.command, _digest_of(spec.files), [_digest_of(files) for files in spec.tools]),
            (spec.lock.digest, self.system, spec.variables, spec.network),
            (spec.timeout, spec.memory, spec.resources, self.is_step, self.fail_if_log),
            (spec.hardware, spec.disk),
            {name: work.key for name, work in self.inputs.items()},
        )

    @cached_property
    def upstream(self) -> dict[str, "Work"]:
        """Everything that must pass first, by key, each after what it reads."""
        found: dict[str, Work] = {}
        for work in self.inputs.values():
            found |= work.upstream | {work.key: work}
        return found


@dataclass(frozen=True)
class Obstacle:
    """Why a stage of a cell could not be tried."""

    stage: str
    status: Status
    fault: Fault


@dataclass(frozen=True)
class Chain:
    """A cell's stages in order, up to the first that cannot be tried."""

    works: tuple[Work, ...]
    obstacle: Obstacle | None = None


@cache
def _digest_of(files: tuple[File, ...]) -> str:
    return digest([(file.path, file.content) for file in files])
