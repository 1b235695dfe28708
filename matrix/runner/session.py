"""What a run owns, from the sandbox and the nodes to the cell runner, opened and closed once."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count

from matrix import host
from matrix.cache import size_limit
from matrix.cache.directory import Cache
from matrix.config.options import AUTO, Options, SandboxKind
from matrix.config.patterns import matches
from matrix.db.database import Database
from matrix.db.store import Store
from matrix.envs.index_settings import IndexSettings
from matrix.envs.installer import Installer
from matrix.executor.cluster import open_cluster
from matrix.executor.executor import Executor
from matrix.executor.nodes import LocalNode, LocalRay, NodeGroup
from matrix.executor.task import Chain
from matrix.progress import Progress
from matrix.records import Cell, Origin, Result
from matrix.runner.attempts import AttemptRunner, OutOfTime
from matrix.runner.cell_runner import CellRunner
from matrix.runner.cells import widest_first
from matrix.runner.judges import JudgeTasks
from matrix.runner.locks import LockResolver
from matrix.runner.outside_changes import OutsideChanges
from matrix.runner.planner import Planner
from matrix.runner.prefetch import Prefetcher
from matrix.runner.references import References
from matrix.runner.setup import Setup
from matrix.sandbox.kinds import open_sandbox
from matrix.steps.judging.names import METRICS

CELLS_AT_ONCE, CELLS_FOR_EACH_CORE = 256, 8


class Session:
    """One run of a job: its row in the database, its planner and runner, and its sweep."""

    def __init__(
        self,
        setup: Setup,
        options: Options,
        db: Database,
        progress: Progress,
        verb: str,
        installer: Installer,
        executor: Executor,
    ) -> None:
        self.job, self.axes, self.default_python = setup.job, setup.axes, setup.default_python
        self.progress, self.executor = progress, executor
        self.store = store = Store(db)
        store.begin(
            setup.job,
            verb=verb,
            started=setup.now,
            sandbox=installer.sandbox.kind,
            python=setup.default_python,
            axes={name: axis.swept for name, axis in setup.axes.items()},
            files=setup.files,
        )
        locks = LockResolver(
            installer=installer,
            index=setup.index,
            executor=executor,
            store=store,
            progress=progress,
            now=setup.now,
        )
        self.planner = Planner(layouts=setup.layouts, locks=locks, executor=executor)
        self.prefetcher = Prefetcher(self.planner)
        self.attempts = AttemptRunner(
            executor=executor,
            store=store,
            progress=progress,
            rerun=options.rerun,
            alone=options.metric is not None,
        )
        self.references = References(
            tasks=JudgeTasks(planner=self.planner),
            attempts=self.attempts,
            trusts_first=verb == "bisect",
        )
        self.runner = CellRunner(
            self.attempts,
            self._plan,
            may_be_stored=self.planner.was_locked_before,
            expected=self._expected,
            judges_repeats=not options.metric or options.metric.rpartition(".")[2] in METRICS,
        )
        self.outside = OutsideChanges(self.runner, self.attempts, self.refresh)
        self._swept: Sequence[Cell] = ()
        self._refreshed = 0

    async def sweep(self, cells: Sequence[Cell]) -> None:
        """Run the cells. Under a budget the newest go first, and some may get no result."""
        self._swept = self.references.cells = cells
        self.progress.cells(0, len(cells))
        done = count(1)

        async def take(cell: Cell) -> None:
            with suppress(OutOfTime):
                await self.runner.run(cell, swept=True)
            self.progress.cells(next(done), len(cells))

        budget = self.attempts.budget
        ordered = sorted(cells, key=self._age) if budget else widest_first(self.job, cells)
        await self._for_each(ordered, take)
        if not self.left:
            self.references.refuse_unused(self.swept_results())

    def swept_results(self) -> list[Result]:
        """The results of the swept cells, in the sweep's order."""
        known = self.runner.results
        results = filter(None, map(known.get, dict.fromkeys([*self._swept, *known])))
        return [result for result in results if result.origin is Origin.SWEEP]

    @property
    def left(self) -> int:
        """How many cells of the sweep the budget did not reach."""
        return len(set(self._swept)) - len(self.swept_results())

    async def refresh(self) -> None:
        """Bring every result up to date with the attempts made for other cells since."""
        if self._refreshed != (attempts := self.attempts.history.added):
            await self._for_each(list(self.runner.results), self.runner.run)
            self._refreshed = attempts

    async def _plan(self, cell: Cell) -> Chain:
        return await self.references.with_judges(cell, await self.planner.chain(cell))

    async def _for_each(
        self, cells: Sequence[Cell], do: Callable[[Cell], Awaitable[object]]
    ) -> None:
        waiting = iter(cells)

        async def worker() -> None:
            for cell in waiting:
                await do(cell)

        budget = self.attempts.budget
        width = max(CELLS_AT_ONCE, CELLS_FOR_EACH_CORE * self.executor.cores)
        await asyncio.gather(*(worker() for _ in range(budget.width if budget else width)))

    def _age(self, cell: Cell) -> int:
        """How many swept values are newer than the cell's, over all axes that have an order."""
        axes = ((self.axes[name], value) for name, value in cell.axes)
        return sum(axis.swept[::-1].index(value) for axis, value in axes if axis.spec.is_ordered)

    def _expected(self, result: Result) -> str | None:
        for pattern in self.job.expects:
            if result.status.is_evidence and matches(pattern, result.cell.values):
                texts = (result.fault.signature, result.fault.message) if result.fault else ()
                # A pattern with a signature alone does not say where the failure is due.
                is_due = not texts and pattern.axes
                if is_due or any(re.search(pattern.signature, text) for text in texts):
                    return pattern.reason or "expected"
        return None


@contextmanager
def open_session(
    setup: Setup, options: Options, db: Database, progress: Progress, verb: str
) -> Iterator[Session]:
    """A session, whose nodes and containers end with the block."""
    with open_executor(
        setup.cache,
        setup.job.indexes,
        progress,
        kind=options.sandbox,
        address=options.address,
        is_pinned=options.metric is not None,
    ) as (installer, executor):
        session = Session(setup, options, db, progress, verb, installer, executor)
        try:
            yield session
        finally:
            session.store.flush()


@contextmanager
def open_executor(
    cache: Cache,
    indexes: IndexSettings,
    progress: Progress,
    *,
    kind: SandboxKind,
    address: str | None,
    is_pinned: bool = False,
) -> Iterator[tuple[Installer, Executor]]:
    """Open the sandbox and the nodes, local or of a cluster, which end with the block."""
    with ExitStack() as stack:
        cache.lease()
        cache.clean_up()
        stack.enter_context(size_limit.watch(cache))
        stack.callback(cache.clean_up)
        cluster = None
        if address:
            with progress.live(), progress.doing(f"waiting for a node at {address}"):
                cluster = stack.enter_context(open_cluster(address, progress.notice))
                cluster.wait_for_first_node()
            if kind == AUTO and not any(node.has_engine for node in cluster.connections):
                kind = "process"
        sandbox = stack.enter_context(open_sandbox(kind, cache.folder("runs"), progress.notice))
        installer = Installer(cache, sandbox, indexes)
        threads = ThreadPoolExecutor(32)
        stack.callback(host.end_calls)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        local = LocalNode(installer, threads)
        nodes: NodeGroup = cluster or stack.enter_context(closing(LocalRay(local)))
        if cluster:
            cluster.open(installer)
        yield installer, Executor(local, nodes, progress, is_pinned=is_pinned)
