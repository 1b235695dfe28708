"""A sweep of 100,000 cells through the real planner, queue and database, on nodes that only wait.

The clock jumps over every wait, but counts the driver's CPU time, so a slow driver shows. Ray's
own cost for each task is not in it.
"""

import asyncio
import selectors
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from itertools import accumulate
from math import prod
from operator import mul
from types import SimpleNamespace

from benchmarks.measuring import Row, medians, open_desk
from matrix.config.load import load
from matrix.config.options import Options
from matrix.db.database import open_database
from matrix.envs.installer import Installer
from matrix.executor.execute import Execution
from matrix.executor.executor import Executor
from matrix.executor.nodes import LocalNode, Node
from matrix.executor.resources import NodeResources
from matrix.progress import Progress
from matrix.runner.session import Session
from matrix.runner.setup import set_up
from matrix.sandbox.launch import Ending
from matrix.sandbox.process import ProcessSandbox

STAGES = {"export": (20, 60), "convert": (50, 20), "infer": (100, 2)}
"""The values of each stage's own axis, and its seconds."""
CORES_OF_A_NODE = 8


class Clock(selectors.DefaultSelector):
    skipped = 0.0

    def select(self, timeout=None):
        if timeout is None or Threads.busy:
            return super().select(timeout)
        self.skipped += timeout
        return []

    def time(self):
        return time.process_time() + self.skipped


class Threads(ThreadPoolExecutor):
    """The clock must not jump while the driver has real work in a thread."""

    busy = frozenset()

    def submit(self, work):
        async def finished():
            await asyncio.wait([asyncio.wrap_future(future)])
            Threads.busy -= {task}

        future = super().submit(work)
        Threads.busy |= {task := asyncio.ensure_future(finished())}
        return future


class Waiter(Node):
    async def call(self, method, *arguments):
        """It lacks nothing, and prepares at once."""

    async def run(self, spec, uid, inputs, demand, shares):
        await asyncio.sleep(float(spec.command[1]))
        self.artefacts.add(uid)
        return Execution(Ending(log="", exit_code=0), {}, datetime.now(UTC), datetime.now(UTC))


class Silent(Progress):
    def _line(self, text):
        pass


def sweep(workers, stages=STAGES):
    """The seconds that it took, and the driver's share of them."""
    axes = (f"axes.{name}.values = {list(range(size))}" for name, (size, _) in stages.items())
    tables = (
        f'[[stages]]\nname = "{name}"\nrun = "sleep {seconds} {{{name}}}"\nfiles = []'
        for name, (_, seconds) in stages.items()
    )
    with open_desk() as desk, open_database(desk.root / "matrix.db", create=True) as db:
        desk.write("job.toml", "\n".join([*axes, *tables]))
        options = Options(job=str(desk.folder / "job.toml"), python=sys.executable)
        setup, progress = set_up(load(options), desk.root / "matrix.db", print), Silent()
        installer = Installer(
            setup.cache, ProcessSandbox(desk.root / "lifeline"), setup.job.indexes
        )
        nodes = [
            Waiter(NodeResources(name=str(number), cpu=CORES_OF_A_NODE, memory=1), installer)
            for number in range(workers // CORES_OF_A_NODE)
        ]
        fleet = SimpleNamespace(
            nodes=nodes, is_autoscaled=False, start=lambda _: None, ready=lambda: asyncio.sleep(0)
        )
        executor = Executor(LocalNode(installer, Threads()), fleet, progress, is_pinned=False)
        session = Session(setup, options, db, progress, "run", installer, executor)
        loop = asyncio.SelectorEventLoop(clock := Clock())
        loop.time, began = clock.time, clock.time()
        loop.run_until_complete(session.sweep(setup.cells))
        assert all(result.status == "pass" for result in session.runner.results.values())
        assert len(session.runner.results) == prod(size for size, _ in stages.values())
        return clock.time() - began, clock.time() - began - clock.skipped


def simulation():
    sizes, seconds = zip(*STAGES.values(), strict=True)
    attempts = list(accumulate(sizes, mul))
    for workers in (8, 64, 512):
        ((took, driver),) = medians(partial(sweep, workers))
        ratio = took / max(sum(map(mul, attempts, seconds)) / workers, sum(seconds))
        measured = (
            f"{ratio:.2f}; the driver spends {driver / sum(attempts) * 1000:.2f} ms an attempt"
        )
        yield Row(f"100,000 cells on {workers} workers", "at most 1.3", measured, ratio <= 1.3)
