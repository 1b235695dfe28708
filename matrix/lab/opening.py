"""Puts a run's lab together, and takes it down however the run ends."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

from matrix import host
from matrix.cache.layout import Cache
from matrix.cache.lock import Indexes
from matrix.cache.uv import Uv
from matrix.db.connection import Database
from matrix.db.store import Store
from matrix.lab.attempts import Attempts
from matrix.lab.lab import Lab
from matrix.lab.locks import Locks
from matrix.lab.planner import Planner
from matrix.lab.setup import Setup
from matrix.progress import Progress
from matrix.sandbox.choice import open_sandbox
from matrix.scheduler.cluster import open_cluster
from matrix.scheduler.fleet import Fleet, Solo
from matrix.scheduler.nodes import Home
from matrix.scheduler.queue import Queue
from matrix.spec.options import Options, SandboxKind


@contextmanager
def open_lab(
    setup: Setup, options: Options, db: Database, progress: Progress, verb: str
) -> Iterator[Lab]:
    with open_queue(
        setup.cache,
        setup.job.indexes,
        progress,
        kind=options.sandbox,
        address=options.address,
        is_pinned=options.metric is not None,
    ) as (uv, queue):
        lab = assemble(setup, options, db, progress, verb, uv, queue)
        try:
            yield lab
        finally:
            lab.store.flush()


def assemble(
    setup: Setup,
    options: Options,
    db: Database,
    progress: Progress,
    verb: str,
    uv: Uv,
    queue: Queue,
) -> Lab:
    store = Store(db)
    store.begin(
        setup.job,
        verb=verb,
        started=setup.now,
        sandbox=uv.sandbox.kind,
        python=setup.default_python,
        axes={name: axis.swept for name, axis in setup.axes.items()},
        files=setup.files,
    )
    locks = Locks(
        uv=uv, index=setup.index, queue=queue, store=store, progress=progress, now=setup.now
    )
    return Lab(
        job=setup.job,
        axes=setup.axes,
        planner=Planner(layouts=setup.layouts, locks=locks, queue=queue),
        attempts=Attempts(queue=queue, store=store, progress=progress, rerun=options.rerun),
        alone=options.metric is not None,
    )


@contextmanager
def open_queue(
    cache: Cache,
    indexes: Indexes,
    progress: Progress,
    *,
    kind: SandboxKind,
    address: str | None,
    is_pinned: bool = False,
) -> Iterator[tuple[Uv, Queue]]:
    with ExitStack() as stack:
        cache.lease()
        cache.clear_up()
        stack.callback(cache.clear_up)
        cluster = None
        if address:
            cluster = stack.enter_context(open_cluster(address, progress.notice))
            if kind is SandboxKind.AUTO and not any(node.has_engine for node in cluster.contacts):
                kind = SandboxKind.PROCESS
        sandbox = stack.enter_context(open_sandbox(kind, cache.folder("runs"), progress.notice))
        uv = Uv(cache, sandbox, indexes)
        threads = ThreadPoolExecutor(32)
        stack.callback(host.end_calls)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        home = Home(uv, threads)
        fleet: Fleet = cluster or stack.enter_context(closing(Solo(home)))
        if cluster:
            cluster.open(uv)
        yield uv, Queue(home, fleet, progress, is_pinned=is_pinned)
