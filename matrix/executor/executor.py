"""The executor, through which the rest of matrix runs attempts without knowing on which node."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeVar

from matrix.cache import size_limit
from matrix.cache.directory import CacheDamaged
from matrix.errors import InfrastructureError, InputsLost, MatrixError, NodesGone
from matrix.executor.devices import Device, ResourceDemand
from matrix.executor.execute import Execution, prepare
from matrix.executor.nodes import LocalNode, Node, NodeGroup
from matrix.executor.placement import OVERBOOKING, NodePool, Shares
from matrix.executor.provisioning import Provisioner
from matrix.executor.resources import choose_device
from matrix.executor.task import Task
from matrix.failures.judge import is_disk_full
from matrix.progress import Progress

RETRY_PAUSES = (1, 3, 9)
T = TypeVar("T")
AHEAD_SECONDS = 0.1
"""How long a later stage's environment waits, so that those of first stages start first."""
MAX_REPAIRS = 3
PREFETCH_AFTER_SECONDS = 1.0
"""An attempt that ends sooner leaves no time in which a guess could pay."""
PREFETCH_NICENESS = 10


async def retried(function: Callable[[], Awaitable[T]]) -> T:
    """Await the function, trying again after growing pauses if the infrastructure fails."""
    for pause in RETRY_PAUSES:
        try:
            return await function()
        except InfrastructureError as error:
            if not error.is_retryable:
                raise
            await asyncio.sleep(pause)
    return await function()


@dataclass(frozen=True, kw_only=True, eq=False)
class AttemptRequest:
    """A task to attempt, with the outputs that it reads and what bears on its placement."""

    task: Task
    lineage: Mapping[str, str]
    """For the key of everything upstream, the uid of the attempt to read."""
    priority: int
    """The number of stages left in its chain: the longest chain goes first."""
    alone: bool
    failed_on: frozenset[str | None] = frozenset()
    """The nodes on which this very task has failed."""
    passed_on: frozenset[str | None] = frozenset()
    """The nodes on which its stage has passed, for any cell."""

    @cached_property
    def inputs(self) -> dict[str, str]:
        """The uid of the attempt to read, by the name of each input."""
        return {name: self.lineage[read.key] for name, read in self.task.inputs.items()}


@dataclass
class Placement:
    """An attempt's node and shares, filled in as it goes, for the record of a fault."""

    node: str | None = None
    held: Shares = field(default_factory=dict)


class Executor:
    """Runs attempts: books a node, gets it what the task needs, and waits for cores and devices."""

    def __init__(
        self, driver: LocalNode, group: NodeGroup, progress: Progress, *, is_pinned: bool
    ) -> None:
        self._driver, self._group, self._progress = driver, group, progress
        self.is_autoscaled = group.is_autoscaled
        # What waits on a node could not move to one that an autoscaler adds.
        overbooking = 1 if group.is_autoscaled else OVERBOOKING
        self._pool = NodePool(group.nodes, is_pinned, driver not in group.nodes, overbooking)
        self._provisioner = Provisioner(driver, group.nodes, progress)
        self._chosen: dict[ResourceDemand, Device | None] = {}
        self._preparing: list[asyncio.Task[None]] = []
        self._submitted: set[AttemptRequest] = set()
        self._running_since: dict[AttemptRequest, float] = {}
        # On Linux niceness is a thread's own, and the programs that it starts inherit it.
        self._background = ThreadPoolExecutor(1, initializer=partial(os.nice, PREFETCH_NICENESS))

    @property
    def cores(self) -> int:
        """How many cores the living nodes have."""
        return int(sum(node.resources.cpu for node in self._group.nodes if node.is_alive))

    @property
    def idle(self) -> int:
        """How many cores there are beyond the attempts that are running or waiting."""
        return max(0, self.cores - len(self._submitted))

    def hardware(self, demand: ResourceDemand) -> Device | None:
        """A device of the model and driver that this demand gets throughout the run."""
        if demand not in self._chosen:
            if demand.kind:
                self._group.find_devices()
            self._chosen[demand] = choose_device(demand, [n.resources for n in self._group.nodes])
        return self._chosen[demand]

    @property
    def gpu_driver(self) -> str:
        """The version of the driver of a GPU that this run has chosen, or ""."""
        return next((d.driver for need, d in self._chosen.items() if d and need.kind == "gpu"), "")

    def holds(self, uid: str) -> bool:
        """Whether some node has this attempt's outputs."""
        return self._provisioner.holds(uid)

    async def fetch_outputs(self, uid: str) -> None:
        """Put an attempt's outputs into the driver's own cache."""
        await self._provisioner.fetch_artefact(self._driver, uid)

    def start_nodes(self) -> None:
        """Begin to get the nodes ready, without waiting. A second call does nothing."""
        self._group.start(self)

    async def wait_for_node(self, demand: ResourceDemand) -> None:
        """Wait for an autoscaler to add a node that suits the demand, unless one has been seen."""
        if not any(node.resources.suits(demand) for node in self._group.nodes):
            await self._grow(demand)

    def nodes_changed(self) -> None:
        """Book what now fits, and fail what has lost its last node."""
        self._pool.serve()

    def waiting(self) -> Counter[ResourceDemand]:
        """How many attempts of each demand wait for a node, and could start on a new one."""
        return Counter() if self._pool.is_pinned else self._pool.waiting()

    def needs(self, node: Node) -> bool:
        """Whether the node has attempts, or outputs that a waiting attempt will read."""
        read = (uid for request in self._submitted for uid in request.lineage.values())
        return self._pool.needs(node) or not node.artefacts.isdisjoint(read)

    def prepare_ahead(self, task: Task) -> None:
        """Build a task's environment while earlier stages run, if there is only one node."""
        node, *others = self._group.nodes
        if not (others or self.is_autoscaled or task.spec.lock.digest in node.locks):
            node.locks.add(task.spec.lock.digest)
            self._preparing.append(asyncio.create_task(self._prepare_soon(task)))

    def provide_image_ahead(self, image: str) -> None:
        """Begin to build an image, so that it is ready when the first lock is."""

        async def provide() -> None:
            with suppress(MatrixError):  # If an attempt comes, it meets the fault itself.
                await self._provisioner.provide_image(self._driver, image)

        self._preparing.append(asyncio.create_task(provide()))

    def may_prefetch(self) -> bool:
        """Whether the run waits only for slow attempts on the driver, whose cache has room."""
        oldest = min(self._running_since.values(), default=time.monotonic())
        return (
            list(self._group.nodes) == [self._driver]
            and time.monotonic() - oldest >= PREFETCH_AFTER_SECONDS
            and not (self._provisioner.building or any(r.alone for r in self._submitted))
            and size_limit.has_room(self._driver.installer.cache)
        )

    async def prefetch(self, task: Task) -> None:
        """Build the environment of a task that may never come, at a low priority."""
        if task.spec.lock.digest not in self._driver.locks:
            build = partial(prepare, self._driver.installer, task.spec)
            async with self._driver.timing_lock.shared():
                with suppress(OSError), self._progress.doing(f"fetching ahead for {task.label}"):
                    await asyncio.wrap_future(self._background.submit(build))

    async def in_thread(self, function: Callable[[], T]) -> T:
        """Do blocking work on the driver, but never while an attempt runs alone on its host."""
        async with AsyncExitStack() as stack:
            for node in [node for node in self._group.nodes if node.host == self._driver.host]:
                await stack.enter_async_context(node.timing_lock.shared())
            return await self._driver.in_thread(function)

    async def run(self, request: AttemptRequest, uid: str, at: Placement) -> Execution:
        """Execute one attempt as `uid`, and note in `at` the node and shares that it got."""
        self.start_nodes()
        self._submitted.add(request)
        try:
            while True:
                demand = await self._demand(request)
                try:
                    return await self._book_and_run(request, demand, uid, at)
                except NodesGone:
                    # Timings from another node could not be compared with those so far.
                    if self._pool.has_lost_pin(demand) or not await self._grow(demand):
                        choose_device(demand, [node.resources for node in self._group.nodes])
                        raise
        finally:
            self._submitted.remove(request)

    async def _book_and_run(
        self, request: AttemptRequest, demand: ResourceDemand, uid: str, at: Placement
    ) -> Execution:
        task, read = request.task, request.inputs.values()

        def locality(node: Node) -> int:
            return (task.spec.lock.digest in node.locks) + len(node.artefacts.intersection(read))

        async with self._pool.book(demand, request.priority, locality) as node:
            at.node = node.name
            for _ in range(MAX_REPAIRS):
                with suppress(CacheDamaged):
                    return await self._run_on(node, request, demand, uid, at)
                await self._provisioner.repair(node, task.spec)
            return await self._run_on(node, request, demand, uid, at)

    async def _grow(self, demand: ResourceDemand) -> bool:
        """Whether a living node suits the demand, once an autoscaler has had its chance."""
        self.start_nodes()
        return await self._group.grow(demand)

    async def _demand(self, request: AttemptRequest) -> ResourceDemand:
        """The task's demand. A failure may be one node's, so a repeat goes where others passed."""
        nodes, demand = self._group.nodes, request.task.demand
        if limit := request.task.reserved_memory:
            await self.wait_for_node(replace(demand, memory=limit))
            # A limit above every node's memory is a way to lift the limit. It takes all of a node.
            suited = (node for node in nodes if node.resources.suits(demand))
            sizes = [n.resources.memory for n in suited if n.is_alive or self.is_autoscaled]
            demand = replace(demand, memory=min(limit, max(sizes, default=limit)))
        if not request.failed_on or len(nodes) == 1:
            return demand
        others = frozenset(node.name for node in nodes) - request.failed_on
        return replace(demand, nodes=others & request.passed_on or others)

    async def _run_on(
        self, node: Node, request: AttemptRequest, demand: ResourceDemand, uid: str, at: Placement
    ) -> Execution:
        task = request.task
        try:
            await self._prepare(node, task, request.inputs)
            async with node.acquire(demand, request.priority, alone=request.alone) as at.held:
                self._running_since[request] = time.monotonic()
                with self._progress.doing(f"running {task.label}"):
                    execution = await node.run(task.spec, uid, request.inputs, demand, at.held)
            if is_disk_full(execution.ending):
                raise InfrastructureError(f"the disk of {at.node} is full. `matrix gc` makes room.")
        except InfrastructureError as error:
            if not isinstance(error, InputsLost | CacheDamaged):
                self._pool.avoid(node)
            raise
        finally:
            self._running_since.pop(request, None)
        return execution

    async def _prepare_soon(self, task: Task) -> None:
        await asyncio.sleep(AHEAD_SECONDS)
        with suppress(MatrixError):  # If the attempt comes, it meets the fault itself.
            await self._prepare(self._group.nodes[0], task, {})

    async def _prepare(self, node: Node, task: Task, inputs: Mapping[str, str]) -> None:
        async with node.timing_lock.shared():
            await self._provisioner.provide(node, task, inputs.values())
        await self._group.ready()
