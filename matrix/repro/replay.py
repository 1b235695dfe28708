"""Rebuilds a stored cell's stages so that they can run again, here or through an executor."""

import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from matrix import host
from matrix.cache import artefacts
from matrix.cache.directory import Cache, CacheDamaged
from matrix.config.offline import MARK
from matrix.config.options import DEFAULT_MEMORY, INDEX_VARIABLES
from matrix.config.requirements import expand_variables
from matrix.db.database import Database
from matrix.db.read import Row
from matrix.db.tasks import StoredTask, lineage_of
from matrix.digest import digest
from matrix.envs.index_settings import CondaChannel, IndexEntry, IndexSettings, Token, uv_is_set_to
from matrix.envs.installer import Installer
from matrix.errors import InfrastructureError, Unplaceable
from matrix.executor.devices import ResourceDemand
from matrix.executor.execute import execute, launch_for, prepare, provide_image
from matrix.executor.executor import Executor
from matrix.executor.resources import local_devices
from matrix.executor.task import Task, TaskSpec
from matrix.failures.judge import fault_for, is_disk_full, status_of
from matrix.formatting import printable
from matrix.progress import Progress
from matrix.repro.case import Case, Notice
from matrix.repro.user_files import UserFiles
from matrix.sandbox.kinds import open_sandbox
from matrix.sandbox.launch import Launch, Sandbox

Lineage = Mapping[str, str]
"""The uid of an attempt for each key."""


def indexes_of(job: Row) -> IndexSettings:
    """Return a stored job's indexes, with credentials from this host's variables."""
    stored = job["indexes"]
    given = (host.VARIABLES.get(name, "") for name in INDEX_VARIABLES)
    same = (url for url in given if host.redact(url) == stored["default"])
    links = (link for link in stored["find_links"] if "://" in link or Path(link).is_dir())
    entries = tuple(map(_registry, stored.get("registries", ())))
    default = next(same, stored["default"])
    channels = tuple(map(_channel, stored.get("channels", ())))
    # Once the results are merged on another machine, the bundle is gone and the indexes serve.
    bundle = stored["bundle"] if Path(stored.get("bundle", "/dev/null"), MARK).is_file() else ""
    return IndexSettings(
        *(default, tuple(stored["extra"]), tuple(links), entries, channels),
        no_index=stored.get("no_index", False),
        offline=bool(bundle) or uv_is_set_to("offline"),
        bundle=bundle,
        arguments=tuple(stored.get("arguments", ())),
    )


def _channel(stored: Row) -> CondaChannel:
    """A channel whose secret is in a variable has it again, if that is set here."""
    url = expand_variables(stored["template"])
    return CondaChannel.at(url) if url and "${" not in url else CondaChannel(stored["url"])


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
    """Runs a case's stored tasks on this machine, and records nothing in the database."""

    db: Database
    cache: Cache
    case: Case
    sandbox: str | None
    """The kind to use in place of the one in which the cell ran."""
    notice: Notice

    @contextmanager
    def opened(self, task: StoredTask) -> Iterator[Installer]:
        """Open the task's sandbox, and give the `Uv` that builds environments in it."""
        kind = self.sandbox or task.sandbox
        with open_sandbox(kind, self.cache.folder("runs"), self.notice) as sandbox:
            yield Installer(self.cache, sandbox, indexes_of(self.case.job))

    def artefacts(self, wanted: Mapping[str, StoredTask], attempts: Iterable[str]) -> Lineage:
        """Find or remake an artefact for each key, all of one lineage. Give inputs first.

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

    def launch(
        self, installer: Installer, task: StoredTask, lineage: Lineage, scratch: Path
    ) -> Launch:
        """Build the task's environment, lay out its files and inputs, and return its launch."""
        spec = self._prepared(installer, task)
        devices = local_devices(spec.resources, spec.hardware, installer.sandbox)
        return launch_for(installer, spec, _inputs(task, lineage), devices, scratch)

    def _holds(self, uid: str) -> bool:
        """Whether the artefact is here. A stage that its log failed has left one too."""
        passed = self.db.row("attempts", uid=uid)["status"] == "pass"
        return passed and artefacts.is_kept(self.cache, uid)

    def _remade(self, task: StoredTask, read: Lineage) -> str:
        """Run a task again. That is evidence of nothing, so only the cache notes it."""
        note = self.cache.folder("remade") / digest(task.key, read)
        if note.exists() and (uid := note.read_text()) and artefacts.is_kept(self.cache, uid):
            return uid
        self.notice(f"Running {task.stage} again: this machine has no outputs of it that fit.")
        uid = secrets.token_hex(8)
        with self.opened(task) as installer:
            spec = self._prepared(installer, task)
            devices = local_devices(spec.resources, spec.hardware, installer.sandbox)
            try:
                ending = execute(installer, spec, uid, _inputs(task, read), devices).ending
            except CacheDamaged:
                spec = self._prepared(installer, task)
                ending = execute(installer, spec, uid, _inputs(task, read), devices).ending
        if is_disk_full(ending):
            raise InfrastructureError(f"the disk is full at {self.cache.root}. Try `matrix gc`.")
        status = status_of(ending, is_step=task.is_step, fail_if_log=task.fail_if_log)
        if fault := fault_for(status, ending, task.fail_if_log):
            raise InfrastructureError(
                f"the outputs of {task.stage} cannot be made ({status}): {printable(fault.message)}"
            )
        note.write_text(uid)
        return uid

    def _prepared(self, installer: Installer, task: StoredTask) -> TaskSpec:
        spec = _spec_here(
            task, UserFiles(self.cache, self.case.job), installer.sandbox, self.notice
        )
        prepare(installer, spec)
        provide_image(installer, spec.image)
        return spec


def _spec_here(
    task: StoredTask, user_files: UserFiles, sandbox: Sandbox, notice: Notice
) -> TaskSpec:
    """Restore a task's files, and return its spec with this host's values of `pass_env`."""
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
    """Turns stored tasks into tasks that an executor can run."""

    installer: Installer
    executor: Executor
    user_files: UserFiles
    progress: Progress
    _loaded: dict[str, Task] = field(default_factory=dict)

    def of(self, stored: StoredTask) -> Task:
        """Load a task and its inputs. If nothing has changed, it has its stored key again."""
        if stored.key not in self._loaded:
            spec = _spec_here(stored, self.user_files, self.installer.sandbox, self.progress.notice)
            inputs = {name: self.of(read) for name, read in stored.inputs.items()}
            task = replace(self.task(stored.stage, spec, inputs), is_step=stored.is_step)
            self._loaded[stored.key] = replace(task, fail_if_log=stored.fail_if_log)
        return self._loaded[stored.key]

    def task(self, stage: str, spec: TaskSpec, inputs: Mapping[str, Task]) -> Task:
        """Make a step's task from a spec. Raises `Unplaceable` if no node can run it."""
        demand = ResourceDemand.of(spec.resources, spec.hardware)
        try:
            if not self.executor.is_autoscaled:  # There its node may come when it is asked for.
                self.executor.hardware(demand)
        except Unplaceable as error:
            on = f" It ran on {spec.hardware}." * bool(spec.hardware)
            raise Unplaceable(f"{stage} cannot run here: {error}{on}") from None
        return Task(
            stage=stage,
            label=stage,
            spec=spec,
            demand=demand,
            system=(self.installer.sandbox.kind, self.installer.sandbox.identify(spec.image)),
            is_step=True,
            fail_if_log=None,
            inputs=inputs,
            reserved_memory=spec.memory * (spec.memory not in (DEFAULT_MEMORY, demand.memory)),
        )
