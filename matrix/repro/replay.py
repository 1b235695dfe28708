"""Sets stored stages up again on this machine, and makes the artefacts that it lacks."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from matrix import host
from matrix.cache import artefacts
from matrix.cache.directory import Cache, CacheDamaged
from matrix.config.options import INDEX_VARIABLES
from matrix.db.database import Database
from matrix.db.read import Row
from matrix.db.tasks import StoredTask, lineage_of
from matrix.digest import digest
from matrix.envs.index_settings import IndexEntry, IndexSettings, Token
from matrix.envs.uv import Uv
from matrix.errors import InfrastructureError, Unplaceable
from matrix.executor.devices import ResourceDemand
from matrix.executor.execute import execute, launch_for, prepare
from matrix.executor.executor import Executor
from matrix.executor.resources import local_devices
from matrix.executor.task import Task, TaskSpec
from matrix.failures.judge import fault_for, is_disk_full, status_of
from matrix.formatting import printable
from matrix.progress import Progress
from matrix.repro.case import Case
from matrix.repro.user_files import UserFiles
from matrix.sandbox.kinds import open_sandbox
from matrix.sandbox.launch import Launch, Sandbox

Lineage = Mapping[str, str]
"""The uid of an attempt for each key."""
Notice = Callable[[str], None]


def indexes_of(job: Row) -> IndexSettings:
    """The job's indexes. The database has no credentials, but the usual variables may."""
    stored = job["indexes"]
    given = (host.VARIABLES.get(name, "") for name in INDEX_VARIABLES)
    same = (url for url in given if host.redact(url) == stored["default"])
    links = (link for link in stored["find_links"] if "://" in link or Path(link).is_dir())
    registries = tuple(map(_registry, stored.get("registries", ())))
    return IndexSettings(
        next(same, stored["default"]), tuple(stored["extra"]), tuple(links), registries
    )


def _registry(stored: Row) -> IndexEntry:
    return IndexEntry(
        url=stored["url"],
        packages=tuple(stored["packages"]),
        dates_from=stored["dates_from"],
        token_env=stored["token_env"],
        token=Token(host.VARIABLES.get(stored["token_env"], "").strip()),
    )


@dataclass(frozen=True, kw_only=True)
class Replay:
    db: Database
    cache: Cache
    case: Case
    sandbox: str | None
    """The kind to use in place of the one in which the cell ran."""
    notice: Notice

    @contextmanager
    def opened(self, task: StoredTask) -> Iterator[Uv]:
        kind = self.sandbox or task.sandbox
        with open_sandbox(kind, self.cache.folder("runs"), self.notice) as sandbox:
            yield Uv(self.cache, sandbox, indexes_of(self.case.job))

    def artefacts(self, wanted: Mapping[str, StoredTask], attempts: Iterable[str]) -> Lineage:
        """An artefact for each key, all of one lineage. Each work comes after what it reads.

        Where it can, it takes these attempts and what they read, with the last counting most.
        """
        recorded = {k: uid for one in attempts for k, uid in lineage_of(self.db, one).items()}
        chosen: dict[str, str] = {}
        for key, task in wanted.items():
            read = {upstream: chosen[upstream] for upstream in task.upstream}
            uid = recorded.get(key)
            fits = uid and lineage_of(self.db, uid) == read | {key: uid} and self._holds(uid)
            chosen[key] = uid if uid and fits else self._remade(task, read)
        return chosen

    def launch(self, uv: Uv, task: StoredTask, lineage: Lineage, scratch: Path) -> Launch:
        spec = self._prepared(uv, task)
        devices = local_devices(spec.resources, spec.hardware, uv.sandbox)
        return launch_for(uv, spec, _inputs(task, lineage), devices, scratch)

    def _holds(self, uid: str) -> bool:
        """Whether the artefact is here. A stage that its log failed has left one too."""
        passed = self.db.row("attempts", uid=uid)["status"] == "pass"
        return passed and artefacts.is_kept(self.cache, uid)

    def _remade(self, task: StoredTask, read: Lineage) -> str:
        """What is made here is evidence of nothing, so the cache notes it and not the database."""
        note = self.cache.folder("remade") / digest(task.key, read)
        if note.exists() and (uid := note.read_text()) and artefacts.is_kept(self.cache, uid):
            return uid
        self.notice(f"Running {task.stage} again: this machine has no outputs of it that fit.")
        uid = secrets.token_hex(8)
        with self.opened(task) as uv:
            spec = self._prepared(uv, task)
            devices = local_devices(spec.resources, spec.hardware, uv.sandbox)
            try:
                ending = execute(uv, spec, uid, _inputs(task, read), devices).ending
            except CacheDamaged:
                spec = self._prepared(uv, task)
                ending = execute(uv, spec, uid, _inputs(task, read), devices).ending
        if is_disk_full(ending):
            raise InfrastructureError(f"the disk is full at {self.cache.root}. Try `matrix gc`.")
        status = status_of(ending, is_step=task.is_step, fail_if_log=task.fail_if_log)
        if fault := fault_for(status, ending, task.fail_if_log):
            raise InfrastructureError(
                f"the outputs of {task.stage} cannot be made ({status}): {printable(fault.message)}"
            )
        note.write_text(uid)
        return uid

    def _prepared(self, uv: Uv, task: StoredTask) -> TaskSpec:
        spec = spec_here(task, UserFiles(self.cache, self.case.job), uv.sandbox, self.notice)
        prepare(uv, spec)
        return spec


def spec_here(
    task: StoredTask, user_files: UserFiles, sandbox: Sandbox, notice: Notice
) -> TaskSpec:
    """With its files back in the cache, and this host's values of the variables that it takes."""
    user_files.restore(task)
    if sandbox.identify(task.spec.image) != task.system:
        notice(f"{task.stage} ran on another system: {task.system}.")
    passed = {name: host.VARIABLES[name] for name in task.passed if name in host.VARIABLES}
    if unset := [name for name in task.passed if name not in passed]:
        notice(f"{task.stage} was given {', '.join(unset)}, which is not set here.")
    return replace(task.spec, variables={**passed, **task.spec.variables})


def _inputs(task: StoredTask, lineage: Lineage) -> dict[str, str]:
    return {name: lineage[read.key] for name, read in task.inputs.items()}


@dataclass(kw_only=True)
class TaskLoader:
    uv: Uv
    executor: Executor
    user_files: UserFiles
    progress: Progress
    _revived: dict[str, Task] = field(default_factory=dict)

    def of(self, stored: StoredTask) -> Task:
        """Where nothing has changed it has the stored key, and so its attempts and artefacts."""
        if stored.key not in self._revived:
            spec = spec_here(stored, self.user_files, self.uv.sandbox, self.progress.notice)
            inputs = {name: self.of(read) for name, read in stored.inputs.items()}
            task = self.task(stored.stage, spec, inputs)
            self._revived[stored.key] = replace(
                task, is_step=stored.is_step, fail_if_log=stored.fail_if_log
            )
        return self._revived[stored.key]

    def task(self, stage: str, spec: TaskSpec, inputs: Mapping[str, Task]) -> Task:
        demand = ResourceDemand.of(spec.resources, spec.hardware)
        try:
            self.executor.hardware(demand)
        except Unplaceable as error:
            on = f" It ran on {spec.hardware}." * bool(spec.hardware)
            raise Unplaceable(f"{stage} cannot run here: {error}{on}") from None
        return Task(
            stage=stage,
            label=stage,
            spec=spec,
            demand=demand,
            system=(self.uv.sandbox.kind, self.uv.sandbox.identify(spec.image)),
            is_step=True,
            fail_if_log=None,
            inputs=inputs,
        )
