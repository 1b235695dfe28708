"""Runs attempts on the nodes that suit them, and the driver's own slow work beside them."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from matrix.cache.layout import CacheDamaged
from matrix.devices.choice import choose
from matrix.devices.device import Demand, Device
from matrix.errors import InfrastructureError, InputsLost, MatrixError
from matrix.plan.keys import Work
from matrix.progress import Progress
from matrix.scheduler.fleet import Fleet
from matrix.scheduler.gate import Gate
from matrix.scheduler.nodes import Home, Node
from matrix.scheduler.pool import Pool, Shares
from matrix.scheduler.supply import Supply
from matrix.verdicts.judge import is_disk_full
from matrix.worker.execute import Outcome

AHEAD_SECONDS = 0.1
"""The start that the environments of first stages are given."""
MAX_REPAIRS = 3
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, eq=False)
class Order:
    work: Work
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
        return {name: self.lineage[read.key] for name, read in self.work.inputs.items()}


@dataclass
class Placement:
    """Filled in as an attempt goes, so that a fault can say where it happened."""

    node: str | None = None
    held: Shares = field(default_factory=dict)


class Queue:
    def __init__(self, home: Home, fleet: Fleet, progress: Progress, *, is_pinned: bool) -> None:
        self._home, self._fleet, self._progress = home, fleet, progress
        self._pool = Pool(fleet.nodes, is_pinned)
        self._supply = Supply(home, fleet.nodes)
        self._gate = Gate()
        self._chosen: dict[Demand, Device | None] = {}
        self._ahead: list[asyncio.Task[None]] = []
        self._submitted = 0

    @property
    def cores(self) -> int:
        return int(sum(node.machine.cpu for node in self._fleet.nodes if node.is_alive))

    @property
    def idle(self) -> int:
        return max(0, self.cores - self._submitted)

    def hardware(self, demand: Demand) -> Device | None:
        """A device of the model and driver that this demand gets throughout the run."""
        if demand not in self._chosen:
            if demand.kind:
                self._fleet.find_devices()
            self._chosen[demand] = choose(demand, [node.machine for node in self._fleet.nodes])
        return self._chosen[demand]

    def holds(self, uid: str) -> bool:
        """Whether some node has this attempt's outputs."""
        return self._supply.holds(uid)

    async def bring_home(self, uid: str) -> None:
        """Put an attempt's outputs into the driver's own cache."""
        await self._supply.artefact(self._home, uid)

    def warm_up(self) -> None:
        self._fleet.start(self._pool.serve)

    def anticipate(self, work: Work) -> None:
        """Build its environment while the stages before it run, if it is clear on which node."""
        if len(self._fleet.nodes) == 1 and work.spec.lock.digest not in self._fleet.nodes[0].locks:
            self._fleet.nodes[0].locks.add(work.spec.lock.digest)
            self._ahead.append(asyncio.create_task(self._prepare_ahead(work)))

    async def aside(self, work: Callable[[], T]) -> T:
        """Do blocking work on the driver, but never while an attempt runs alone."""
        async with self._gate.shared():
            answer: T = await self._home.aside(work)
            return answer

    async def run(self, order: Order, uid: str, at: Placement) -> Outcome:
        work, read = order.work, order.inputs.values()

        def warmth(node: Node) -> int:
            return (work.spec.lock.digest in node.locks) + len(node.artefacts.intersection(read))

        self.warm_up()
        self._submitted += 1
        try:
            async with self._pool.book(self._demand(order), order.rank, warmth) as node:
                at.node = node.machine.name
                for _ in range(MAX_REPAIRS):
                    with suppress(CacheDamaged):
                        return await self._run_on(node, order, uid, at)
                    await self._supply.repair(node, work.spec)
                return await self._run_on(node, order, uid, at)
        finally:
            self._submitted -= 1

    def _demand(self, order: Order) -> Demand:
        """A failure may be one node's alone, so its repeat goes where the stage has worked."""
        nodes = self._fleet.nodes
        if not order.failed_on or len(nodes) == 1:
            return order.work.demand
        others = frozenset(node.machine.name for node in nodes) - order.failed_on
        return replace(order.work.demand, nodes=others & order.passed_on or others)

    async def _run_on(self, node: Node, order: Order, uid: str, at: Placement) -> Outcome:
        work, gate = order.work, self._gate.alone() if order.alone else self._gate.shared()
        try:
            await self._prepare(node, work, order.inputs)
            async with node.turn(work.demand, order.rank) as at.held, gate:
                outcome = await node.run(work.spec, uid, order.inputs, work.demand, at.held)
            if is_disk_full(outcome.ending):
                raise InfrastructureError(f"the disk of {at.node} is full. `matrix gc` makes room.")
        except InfrastructureError as error:
            if not isinstance(error, InputsLost | CacheDamaged):
                self._pool.shun(node)
            raise
        return outcome

    async def _prepare_ahead(self, work: Work) -> None:
        await asyncio.sleep(AHEAD_SECONDS)
        with suppress(MatrixError):  # If the attempt comes, it meets the fault itself.
            await self._prepare(self._fleet.nodes[0], work, {})

    async def _prepare(self, node: Node, work: Work, inputs: Mapping[str, str]) -> None:
        image = f"the image {work.spec.image} and " * (work.system[0] == "docker")
        with self._progress.waiting(f"Preparing {image}environments; each is built only once."):
            async with self._gate.shared():
                await self._supply.provide(node, work.spec, inputs.values())
            await self._fleet.ready()
