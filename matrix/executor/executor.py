"""Faults of the infrastructure are tried again, after a pause that grows."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from matrix.cache.directory import CacheDamaged
from matrix.errors import InfrastructureError, InputsLost, MatrixError
from matrix.executor.devices import Device, ResourceDemand
from matrix.executor.execute import Execution
from matrix.executor.nodes import LocalNode, Node, NodeGroup
from matrix.executor.placement import NodePool, Shares
from matrix.executor.provisioning import Provisioner
from matrix.executor.resources import choose_device
from matrix.executor.task import Task
from matrix.failures.judge import is_disk_full
from matrix.progress import Progress

PAUSES = (1, 3, 9)
T = TypeVar("T")
AHEAD_SECONDS = 0.1
"""The start that the environments of first stages are given."""
MAX_REPAIRS = 3


async def retried(task: Callable[[], Awaitable[T]]) -> T:
    for pause in PAUSES:
        try:
            return await task()
        except InfrastructureError as error:
            if not error.may_pass:
                raise
            await asyncio.sleep(pause)
    return await task()


class SharedExclusiveLock:
    """Any amount of shared work, or one piece alone, in the order of arrival."""

    def __init__(self) -> None:
        self._door = asyncio.Lock()
        self._empty = asyncio.Event()
        self._empty.set()
        self._inside = 0

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        async with self._door:
            self._inside += 1
            self._empty.clear()
        try:
            yield
        finally:
            self._inside -= 1
            if not self._inside:
                self._empty.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._door:
            await self._empty.wait()
            yield


@dataclass(frozen=True, kw_only=True, eq=False)
class AttemptRequest:
    task: Task
    lineage: Mapping[str, str]
    """For the key of everything upstream, the uid of the attempt to read."""
    rank: int
    """The stages left in its chain: the longest chain goes first."""
    alone: bool
    failed_on: frozenset[str | None] = frozenset()
    """The nodes on which this very work has failed."""
    passed_on: frozenset[str | None] = frozenset()
    """Those on which its stage has passed, for any cell."""

    @cached_property
    def inputs(self) -> dict[str, str]:
        return {name: self.lineage[read.key] for name, read in self.task.inputs.items()}


@dataclass
class Placement:
    """Filled in as an attempt goes, so that a fault can say where it happened."""

    node: str | None = None
    held: Shares = field(default_factory=dict)


class Executor:
    def __init__(
        self, home: LocalNode, fleet: NodeGroup, progress: Progress, *, is_pinned: bool
    ) -> None:
        self._home, self._fleet, self._progress = home, fleet, progress
        self._pool = NodePool(fleet.nodes, is_pinned)
        self._supply = Provisioner(home, fleet.nodes)
        self._gate = SharedExclusiveLock()
        self._chosen: dict[ResourceDemand, Device | None] = {}
        self._ahead: list[asyncio.Task[None]] = []
        self._submitted = 0

    @property
    def cores(self) -> int:
        return int(sum(node.machine.cpu for node in self._fleet.nodes if node.is_alive))

    @property
    def idle(self) -> int:
        return max(0, self.cores - self._submitted)

    def hardware(self, demand: ResourceDemand) -> Device | None:
        """A device of the model and driver that this demand gets throughout the run."""
        if demand not in self._chosen:
            if demand.kind:
                self._fleet.find_devices()
            self._chosen[demand] = choose_device(
                demand, [node.machine for node in self._fleet.nodes]
            )
        return self._chosen[demand]

    def holds(self, uid: str) -> bool:
        """Whether some node has this attempt's outputs."""
        return self._supply.holds(uid)

    async def fetch_outputs(self, uid: str) -> None:
        """Put an attempt's outputs into the driver's own cache."""
        await self._supply.artefact(self._home, uid)

    def start_nodes(self) -> None:
        self._fleet.start(self._pool.serve)

    def anticipate(self, task: Task) -> None:
        """Build its environment while the stages before it run, if it is clear on which node."""
        if len(self._fleet.nodes) == 1 and task.spec.lock.digest not in self._fleet.nodes[0].locks:
            self._fleet.nodes[0].locks.add(task.spec.lock.digest)
            self._ahead.append(asyncio.create_task(self._prepare_ahead(task)))

    async def in_thread(self, task: Callable[[], T]) -> T:
        """Do blocking work on the driver, but never while an attempt runs alone."""
        async with self._gate.shared():
            answer: T = await self._home.in_thread(task)
            return answer

    async def run(self, order: AttemptRequest, uid: str, at: Placement) -> Execution:
        task, read = order.task, order.inputs.values()

        def warmth(node: Node) -> int:
            return (task.spec.lock.digest in node.locks) + len(node.artefacts.intersection(read))

        self.start_nodes()
        self._submitted += 1
        try:
            async with self._pool.book(self._demand(order), order.rank, warmth) as node:
                at.node = node.machine.name
                for _ in range(MAX_REPAIRS):
                    with suppress(CacheDamaged):
                        return await self._run_on(node, order, uid, at)
                    await self._supply.repair(node, task.spec)
                return await self._run_on(node, order, uid, at)
        finally:
            self._submitted -= 1

    def _demand(self, order: AttemptRequest) -> ResourceDemand:
        """A failure may be one node's alone, so its repeat goes where the stage has worked."""
        nodes = self._fleet.nodes
        if not order.failed_on or len(nodes) == 1:
            return order.task.demand
        others = frozenset(node.machine.name for node in nodes) - order.failed_on
        return replace(order.task.demand, nodes=others & order.passed_on or others)

    async def _run_on(
        self, node: Node, order: AttemptRequest, uid: str, at: Placement
    ) -> Execution:
        task, gate = order.task, self._gate.alone() if order.alone else self._gate.shared()
        try:
            await self._prepare(node, task, order.inputs)
            async with node.turn(task.demand, order.rank) as at.held, gate:
                outcome = await node.run(task.spec, uid, order.inputs, task.demand, at.held)
            if is_disk_full(outcome.ending):
                raise InfrastructureError(f"the disk of {at.node} is full. `matrix gc` makes room.")
        except InfrastructureError as error:
            if not isinstance(error, InputsLost | CacheDamaged):
                self._pool.shun(node)
            raise
        return outcome

    async def _prepare_ahead(self, task: Task) -> None:
        await asyncio.sleep(AHEAD_SECONDS)
        with suppress(MatrixError):  # If the attempt comes, it meets the fault itself.
            await self._prepare(self._fleet.nodes[0], task, {})

    async def _prepare(self, node: Node, task: Task, inputs: Mapping[str, str]) -> None:
        image = f"the image {task.spec.image} and " * self._home.uv.sandbox.is_container
        with self._progress.waiting(f"Preparing {image}environments; each is built only once."):
            async with self._gate.shared():
                await self._supply.provide(node, task.spec, inputs.values())
            await self._fleet.ready()
