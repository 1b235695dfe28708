"""Sets stored stages up again on this machine, and makes the artefacts that it lacks."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from matrix import host
from matrix.cache import artefacts
from matrix.cache.layout import Cache, CacheDamaged
from matrix.cache.lock import Indexes, Registry, Token
from matrix.cache.uv import Uv
from matrix.db.connection import Database
from matrix.db.read import Row
from matrix.db.works import StoredWork, lineage_of
from matrix.devices.grant import local_devices
from matrix.digest import digest
from matrix.errors import InfrastructureError
from matrix.handover.case import Case
from matrix.handover.originals import Originals
from matrix.sandbox.choice import open_sandbox
from matrix.sandbox.launch import Launch, Sandbox
from matrix.spec.options import INDEX_VARIABLES
from matrix.verdicts.judge import explain, is_disk_full, status_of
from matrix.words import printable
from matrix.worker.execute import Spec, execute, launch_for, prepare

Lineage = Mapping[str, str]
"""The uid of an attempt for each key."""
Notice = Callable[[str], None]


def indexes_of(job: Row) -> Indexes:
    """The job's indexes. The database has no credentials, but the usual variables may."""
    stored = job["indexes"]
    given = (host.VARIABLES.get(name, "") for name in INDEX_VARIABLES)
    same = (url for url in given if host.redact(url) == stored["default"])
    links = (link for link in stored["find_links"] if "://" in link or Path(link).is_dir())
    registries = tuple(map(_registry, stored.get("registries", ())))
    return Indexes(next(same, stored["default"]), tuple(stored["extra"]), tuple(links), registries)


def _registry(stored: Row) -> Registry:
    return Registry(
        url=stored["url"],
        packages=tuple(stored["packages"]),
        dates_from=stored["dates_from"],
        token_env=stored["token_env"],
        token=Token(host.VARIABLES.get(stored["token_env"], "").strip()),
    )


@dataclass(frozen=True, kw_only=True)
class Bench:
    db: Database
    cache: Cache
    case: Case
    sandbox: str | None
    """The kind to use in place of the one in which the cell ran."""
    notice: Notice

    @contextmanager
    def opened(self, work: StoredWork) -> Iterator[Uv]:
        kind = self.sandbox or work.sandbox
        with open_sandbox(kind, self.cache.folder("runs"), self.notice) as sandbox:
            yield Uv(self.cache, sandbox, indexes_of(self.case.job))

    def artefacts(self, wanted: Mapping[str, StoredWork], attempts: Iterable[str]) -> Lineage:
        """An artefact for each key, all of one lineage. Each work comes after what it reads.

        Where it can, it takes these attempts and what they read, with the last counting most.
        """
        recorded = {k: uid for one in attempts for k, uid in lineage_of(self.db, one).items()}
        chosen: dict[str, str] = {}
        for key, work in wanted.items():
            read = {upstream: chosen[upstream] for upstream in work.upstream}
            uid = recorded.get(key)
            fits = uid and lineage_of(self.db, uid) == read | {key: uid} and self._holds(uid)
            chosen[key] = uid if uid and fits else self._remade(work, read)
        return chosen

    def launch(self, uv: Uv, work: StoredWork, lineage: Lineage, scratch: Path) -> Launch:
        spec = self._prepared(uv, work)
        devices = local_devices(spec.resources, spec.hardware, uv.sandbox.kind)
        return launch_for(uv, spec, _inputs(work, lineage), devices, scratch)

    def _holds(self, uid: str) -> bool:
        """Whether the artefact is here. A stage that its log failed has left one too."""
        passed = self.db.row("attempts", uid=uid)["status"] == "pass"
        return passed and artefacts.is_kept(self.cache, uid)

    def _remade(self, work: StoredWork, read: Lineage) -> str:
        """What is made here is evidence of nothing, so the cache notes it and not the database."""
        note = self.cache.folder("remade") / digest(work.key, read)
        if note.exists() and (uid := note.read_text()) and artefacts.is_kept(self.cache, uid):
            return uid
        self.notice(f"Running {work.stage} again: this machine has no outputs of it that fit.")
        uid = secrets.token_hex(8)
        with self.opened(work) as uv:
            spec = self._prepared(uv, work)
            devices = local_devices(spec.resources, spec.hardware, uv.sandbox.kind)
            try:
                ending = execute(uv, spec, uid, _inputs(work, read), devices).ending
            except CacheDamaged:
                spec = self._prepared(uv, work)
                ending = execute(uv, spec, uid, _inputs(work, read), devices).ending
        if is_disk_full(ending):
            raise InfrastructureError(f"the disk is full at {self.cache.root}. Try `matrix gc`.")
        status = status_of(ending, is_step=work.is_step, fail_if_log=work.fail_if_log)
        if fault := explain(status, ending, work.fail_if_log):
            raise InfrastructureError(
                f"the outputs of {work.stage} cannot be made ({status}): {printable(fault.message)}"
            )
        note.write_text(uid)
        return uid

    def _prepared(self, uv: Uv, work: StoredWork) -> Spec:
        spec = spec_here(work, Originals(self.cache, self.case.job), uv.sandbox, self.notice)
        prepare(uv, spec)
        return spec


def spec_here(work: StoredWork, originals: Originals, sandbox: Sandbox, notice: Notice) -> Spec:
    """With its files back in the cache, and this host's values of the variables that it takes."""
    originals.restore(work)
    if sandbox.identify(work.spec.image) != work.system:
        notice(f"{work.stage} ran on another system: {work.system}.")
    passed = {name: host.VARIABLES[name] for name in work.passed if name in host.VARIABLES}
    if unset := [name for name in work.passed if name not in passed]:
        notice(f"{work.stage} was given {', '.join(unset)}, which is not set here.")
    return replace(work.spec, variables={**passed, **work.spec.variables})


def _inputs(work: StoredWork, lineage: Lineage) -> dict[str, str]:
    return {name: lineage[read.key] for name, read in work.inputs.items()}
