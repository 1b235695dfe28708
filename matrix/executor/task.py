"""Tasks, which are the stages of a cell made ready to run, and the chains that they form."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from matrix.cache.files import File
from matrix.digest import digest
from matrix.envs.lock import Lock
from matrix.executor.devices import ResourceDemand
from matrix.failures.judge import Fault
from matrix.failures.status import Status
from matrix.sandbox.launch import DISK_LIMIT

JUDGE = ".judge"
"""Ends the name of the task that judges a stage's outputs. No stage of a job has a dot."""
FOLDER_MARKS = {"in": "<MATRIX_IN>", "out": "<MATRIX_OUT>"}
"""What `{in}` and `{out}` are in a task's command, until a node knows the folders."""


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """What a node needs to run a task: all that the stage sees, but for its inputs."""

    command: tuple[str, ...]
    lock: Lock
    image: str
    files: tuple[File, ...]
    tools: tuple[tuple[File, ...], ...]
    """Folders to put on PATH."""
    variables: Mapping[str, str]
    network: bool
    timeout: float
    memory: int
    resources: Mapping[str, float]
    """What it holds while it runs: `cpu`, and perhaps `memory` and a kind of device."""
    hardware: str = ""
    """The model and driver of its devices."""
    disk: int = DISK_LIMIT


@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """One stage of one cell, ready to run."""

    stage: str
    label: str
    """How progress names it."""
    spec: TaskSpec
    demand: ResourceDemand
    system: tuple[str, str]
    """The kind of sandbox, and the image's recipe or id."""
    is_step: bool
    fail_if_log: str | None
    inputs: Mapping[str, "Task"]
    """What it reads, by the name of each subfolder of MATRIX_IN."""
    reserved_memory: int = 0
    """A memory limit that the user chose, held in place of the demand's. It is in no key."""

    @property
    def judged(self) -> "Task | None":
        """The task whose outputs it judges, if it is a judge."""
        return self.inputs[self.stage.removesuffix(JUDGE)] if is_judge(self.stage) else None

    @cached_property
    def key(self) -> str:
        """A digest of all that can change its result. Tasks with one key share their attempts."""
        spec = self.spec
        return digest(
            (spec.command, _digest_of(spec.files), [_digest_of(files) for files in spec.tools]),
            (spec.lock.digest, self.system, spec.variables, spec.network),
            (spec.timeout, spec.memory, spec.resources, self.is_step, self.fail_if_log),
            (spec.hardware, spec.disk),
            {name: task.key for name, task in self.inputs.items()},
        )

    @cached_property
    def upstream(self) -> dict[str, "Task"]:
        """Everything that must pass first, by key, each after what it reads."""
        found: dict[str, Task] = {}
        for task in self.inputs.values():
            found |= task.upstream | {task.key: task}
        return found


@dataclass(frozen=True)
class Blocker:
    """Why a stage of a cell could not be tried."""

    stage: str
    status: Status
    fault: Fault


@dataclass(frozen=True)
class Chain:
    """A cell's tasks in order, up to the first stage that cannot be tried.

    A stage's judge comes right after it. No later stage reads the judge, but it must pass first.
    """

    tasks: tuple[Task, ...]
    blocker: Blocker | None = None

    def without_judges(self) -> "Chain":
        """The chain of the job's own stages."""
        return Chain(tuple(task for task in self.tasks if not task.judged), self.blocker)


def judge_name(stage: str) -> str:
    """The name of the task that judges this stage's outputs."""
    return stage + JUDGE


def is_judge(name: str) -> bool:
    """Whether this is the name of a judge, and not of a job's stage."""
    return name.endswith(JUDGE)


@cache
def _digest_of(files: tuple[File, ...]) -> str:
    return digest([(file.path, file.content) for file in files])
