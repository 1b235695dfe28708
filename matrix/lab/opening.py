"""Puts a run's lab together, and takes it down however the run ends."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

from matrix import host
from matrix.cache.uv import Uv
from matrix.db.connection import Database
from matrix.db.store import Store
from matrix.lab.attempts import Attempts
from matrix.lab.history import History
from matrix.lab.lab import Lab
from matrix.lab.planner import Planner
from matrix.lab.setup import Setup
from matrix.report.progress import Progress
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
    with ExitStack() as stack:
        uv, queue = _open_queue(stack, setup, options, progress)
        yield assemble(setup, options, db, progress, verb, uv, queue)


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
    history = History(store, rerun=options.rerun)
    return Lab(
        job=setup.job,
        axes=setup.axes,
        planner=Planner(
            layouts=setup.layouts,
            uv=uv,
            index=setup.index,
            queue=queue,
            store=store,
            progress=progress,
            now=setup.now,
        ),
        attempts=Attempts(
            queue=queue,
            store=store,
            history=history,
            progress=progress,
            rerun=options.rerun,
        ),
        history=history,
        store=store,
        progress=progress,
        alone=options.metric is not None,
    )


def _open_queue(
    stack: ExitStack, setup: Setup, options: Options, progress: Progress
) -> tuple[Uv, Queue]:
    setup.cache.lease()
    setup.cache.clear_up()
    stack.callback(setup.cache.clear_up)
    kind, cluster = options.sandbox, None
    if options.address:
        cluster = stack.enter_context(open_cluster(options.address, progress.notice))
        if kind is SandboxKind.AUTO and not any(node.has_engine for node in cluster.contacts):
            kind = SandboxKind.PROCESS
    sandbox = stack.enter_context(open_sandbox(kind, setup.cache.folder("runs"), progress.notice))
    uv = Uv(setup.cache, sandbox, setup.job.indexes)
    threads = ThreadPoolExecutor(32)
    stack.callback(host.end_calls)
    stack.callback(threads.shutdown, wait=False, cancel_futures=True)
    home = Home(uv, threads)
    fleet: Fleet = cluster or stack.enter_context(closing(Solo(home)))
    if cluster:
        cluster.open(uv)
    return uv, Queue(home, fleet, progress, is_pinned=options.metric is not None)
