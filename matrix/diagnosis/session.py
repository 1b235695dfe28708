"""Opens a run that has no job: it executes stored tasks, and variants of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from matrix.cache.directory import Cache
from matrix.config.options import AUTO, SandboxKind
from matrix.db.database import Database
from matrix.db.store import Store
from matrix.envs.releases import ReleaseIndex
from matrix.envs.sources import use_kept_repositories
from matrix.errors import InfrastructureError
from matrix.failures.status import Status
from matrix.progress import Progress
from matrix.records import Result
from matrix.repro.case import Case
from matrix.repro.replay import TaskLoader, indexes_of
from matrix.repro.user_files import UserFiles
from matrix.runner.attempts import AttemptRunner
from matrix.runner.locks import LockResolver
from matrix.runner.session import open_executor


@dataclass(frozen=True, kw_only=True)
class DiagnosisSession:
    """What a run of probes owns."""

    store: Store
    attempts: AttemptRunner
    locks: LockResolver
    loader: TaskLoader
    progress: Progress
    as_of: str
    """When the run began that is being diagnosed."""


@contextmanager
def open_diagnosis(
    db: Database,
    case: Case,
    verb: str,
    *,
    sandbox: SandboxKind,
    address: str | None,
    alone: bool = False,
) -> Iterator[DiagnosisSession]:
    """A new run under the job of a case. If `alone`, its attempts take turns on one node."""
    cache, progress, now = Cache.default(), Progress(), datetime.now(UTC)
    indexes, earlier = indexes_of(case.job), db.row("runs", id=case.bad.cell["run"])
    use_kept_repositories(indexes)
    kind = SandboxKind(earlier["sandbox"]) if sandbox == AUTO else sandbox
    opened = open_executor(cache, indexes, progress, kind=kind, address=address, is_pinned=alone)
    with opened as (installer, executor):
        store, index, files = Store(db), ReleaseIndex(indexes), UserFiles(cache, case.job)
        store.begin_diagnosis(earlier["id"], verb=verb, started=now, sandbox=installer.sandbox.kind)
        yield DiagnosisSession(
            store=store,
            attempts=AttemptRunner(
                executor=executor, store=store, progress=progress, rerun=False, alone=alone
            ),
            locks=LockResolver(
                installer=installer,
                index=index,
                executor=executor,
                store=store,
                progress=progress,
                now=now,
            ),
            loader=TaskLoader(
                installer=installer, executor=executor, user_files=files, progress=progress
            ),
            progress=progress,
            as_of=earlier["started_at"],
        )


def require_result(result: Result) -> Result:
    """The result, unless it is a fault of the machine, which must not steer a search."""
    if result.fault and result.status in (Status.ERROR, Status.UNPLACEABLE):
        raise InfrastructureError(f"{result.stage} has no result: {result.fault.message}")
    return result
