"""Runs attempts on the nodes that suit them, and the driver's own slow work beside them."""

import asyncio
from contextlib import suppress
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from matrix.devices.choice import choose
from matrix.devices.device import Demand, Device
from matrix.errors import InfrastructureError, InputsLost, MatrixError
from matrix.plan.keys import Work
from matrix.report.progress import Progress
from matrix.scheduler.fleet import Fleet
from matrix.scheduler.gate import Gate
from matrix.scheduler.nodes import Home, Node
from matrix.scheduler.pool import Pool, Shares
from matrix.scheduler.supply import Supply
from matrix.verdicts.judge import is_disk_full
from matrix.worker.execute import Outcome

AHEAD_SECONDS = 0.1
"""The start that the environments of first stages are given."""
T = TypeVar("T")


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

    async def run(
        self,
        work: Work,
        uid: str,
        inputs: Mapping[str, str],
        at: Placement,
        *,
        rank: int,
        alone: bool,
    ) -> Outcome:
        """A higher rank goes first."""
        lock = work.spec.lock.digest

        def warmth(node: Node) -> int:
            return (lock in node.locks) + len(node.artefacts.intersection(inputs.values()))

        self.warm_up()
        self._submitted += 1
        try:
            async with self._pool.book(work.demand, rank, warmth) as node:
                at.node = node.machine.name
                try:
                    await self._prepare(node, work, inputs)
                    gate = self._gate.alone() if alone else self._gate.shared()
                    async with node.turn(work.demand, rank) as at.held, gate:
                        outcome = await node.run(work.spec, uid, inputs, work.demand, at.held)
                    if is_disk_full(outcome.ending):
                        raise InfrastructureError(
                            f"the disk of {at.node} is full. `matrix gc` makes room."
                        )
                    return outcome
                except InfrastructureError as error:
                    if not isinstance(error, InputsLost):
                        self._pool.shun(node)
                    raise
        finally:
            self._submitted -= 1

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
