"""Puts a run's lab together, and takes it down however the run ends."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from sqlite_utils import Database

from matrix.cache.uv import Uv
from matrix.db.store import Store
from matrix.lab.attempts import Attempts
from matrix.lab.history import History
from matrix.lab.lab import Lab
from matrix.lab.planner import Planner
from matrix.lab.setup import Setup
from matrix.report.progress import Progress
from matrix.sandbox.choice import open_sandbox
from matrix.scheduler.queue import Queue
from matrix.spec.options import Options


@contextmanager
def open_lab(
    setup: Setup, options: Options, db: Database, progress: Progress, verb: str
) -> Iterator[Lab]:
    with ExitStack() as stack:
        lifelines = setup.cache.folder("runs")
        sandbox = stack.enter_context(open_sandbox(options.sandbox, lifelines, progress.notice))
        uv = Uv(setup.cache, sandbox, setup.job.indexes)
        queue = Queue(uv)
        stack.callback(queue.close)
        store = Store(db)
        store.begin(
            setup.job,
            verb=verb,
            started=setup.now,
            sandbox=sandbox.kind,
            python=setup.default_python,
            axes={name: axis.swept for name, axis in setup.axes.items()},
            files=setup.files,
        )
        history = History(store)
        yield Lab(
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
                cache=setup.cache,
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
