"""Decides where and when each attempt runs. It knows nothing of Ray.

An attempt is first booked on a node, which gets its environment and inputs ready while it holds
nothing. Only then does it wait for cores and devices. A node is booked for at most twice what it
can run, so that a slow node never sits on attempts that another could do.
"""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

from matrix.errors import NodesGone
from matrix.executor.devices import ResourceDemand
from matrix.executor.resources import NodeResources

OVERBOOKING = 2
LOOK_AHEAD = 16
"""How far down a queue a node looks for an attempt whose environment it has."""
AVOID_SECONDS = 30
Shares = dict[str, float]
"""What an attempt holds: amounts of `cpu`, `memory`, and devices by name."""
T = TypeVar("T")
N = TypeVar("N", bound="NodeCapacity")


class WaitQueue(Generic[T]):
    """Attempts that wait, in one FIFO for each demand and priority, so that no scan is long."""

    def __init__(self) -> None:
        self._queues: dict[tuple[int, ResourceDemand], deque[T]] = {}

    def add(self, demand: ResourceDemand, priority: int, waiter: T) -> bool:
        """Add a waiter. Returns whether it is the first: behind others, it need not try."""
        queue = self._queues.setdefault((priority, demand), deque())
        queue.append(waiter)
        return len(queue) == 1

    def __iter__(self) -> Iterator[tuple[ResourceDemand, deque[T]]]:
        """Each demand with its queue: those for scarce devices first, then by priority."""
        waiting = [key for key, queue in self._queues.items() if queue]
        for key in sorted(waiting, key=lambda key: (not key[1].kind, -key[0])):
            yield key[1], self._queues[key]


class SharedExclusiveLock:
    """A lock for many `shared` holders or one that is `alone`, granted in the order of arrival."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._free = asyncio.Event()
        self._free.set()
        self._holders = 0

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        """Hold the lock along with any others who share it."""
        async with self._queue:
            self._holders += 1
            self._free.clear()
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                self._free.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Wait for the present holders to leave, and keep all others out."""
        async with self._queue:
            await self._free.wait()
            yield


class NodeCapacity:
    """How much of one node is booked and in use, and the attempts that wait for the rest."""

    def __init__(self, resources: NodeResources) -> None:
        self.name, self.resources = resources.name, resources
        self.is_alive = True
        self.has_left = False
        """Whether it went while it was idle, as an autoscaler's nodes do."""
        self.avoided_until = 0.0
        self.timing_lock = SharedExclusiveLock()
        """Held alone by an attempt that must have the node to itself, and shared by other work."""
        self.booked: Counter[str] = Counter()
        self._used: dict[str, float] = {}
        self._waiting: WaitQueue[asyncio.Future[Shares]] = WaitQueue()

    def load(self, demand: ResourceDemand) -> float:
        """What would be booked with this added, as a multiple of what the node can run at once."""
        resources = self.resources
        capacity = {"cpu": resources.cpu, "memory": resources.memory}
        capacity[demand.hardware] = sum(map(demand.accepts, resources.devices))
        weights = _weights(demand).items()
        return max(
            ((self.booked[k] + weight) / 1000 / capacity[k] for k, weight in weights), default=0
        )

    @asynccontextmanager
    async def acquire(
        self, demand: ResourceDemand, priority: int, *, alone: bool = False
    ) -> AsyncIterator[Shares]:
        """Wait until the demand fits on this node, and hold its shares for the block."""
        granted: asyncio.Future[Shares] = asyncio.get_running_loop().create_future()
        if self._waiting.add(demand, priority, granted):
            self._grant()
        try:
            shares = await granted
            async with self.timing_lock.alone() if alone else self.timing_lock.shared():
                yield shares
        finally:
            if not granted.cancelled():
                self._use(granted.result(), -1)
                self._grant()

    def _grant(self) -> None:
        for demand, queue in self._waiting:
            while queue and (shares := self._fit(demand)):
                if not (granted := queue.popleft()).cancelled():
                    self._use(shares, 1)
                    granted.set_result(shares)

    def _fit(self, demand: ResourceDemand) -> Shares | None:
        resources = self.resources
        has_cores = self._has("cpu", demand.cpu, resources.cpu)
        if not (has_cores and self._has("memory", demand.memory, resources.memory)):
            return None
        free = [d for d in resources.devices if demand.accepts(d)]
        free = [d for d in free if self._has(d.name, demand.share_of(d), 1)]
        if len(free) < demand.count:
            return None
        # The fullest first, which keeps whole devices free for those who need them.
        chosen = sorted(free, key=lambda d: -self._used.get(d.name, 0))[: demand.count]
        shares = {"cpu": demand.cpu, "memory": demand.memory}
        return {k: v for k, v in shares.items() if v} | {d.name: demand.share_of(d) for d in chosen}

    def _has(self, name: str, amount: float, capacity: float) -> bool:
        return round(self._used.get(name, 0) + amount, 6) <= capacity

    def _use(self, shares: Shares, sign: int) -> None:
        for name, amount in shares.items():
            self._used[name] = round(self._used.get(name, 0) + sign * amount, 6)


@dataclass(frozen=True, eq=False)
class Booking(Generic[N]):
    """An attempt that waits to be given a node."""

    locality: Callable[[N], int]
    """How much of what the attempt needs a node has already."""
    node: asyncio.Future[N]


@dataclass
class NodePool(Generic[N]):
    """Books each attempt on a node that suits it, preferring idle ones that have what it needs."""

    nodes: Sequence[N]
    """It may grow, and nodes may die. Call `serve` after either."""
    is_pinned: bool = False
    """Whether equal demands must all go to one node, as timings must."""
    can_grow: bool = False
    """Whether nodes may join. If not, all that has only one node to go to is booked at once."""
    overbooking: float = OVERBOOKING
    """How many times what it can run a node may be booked for."""
    _pins: set[N] = field(default_factory=set)
    _waiting: WaitQueue[Booking[N]] = field(default_factory=WaitQueue)
    _suited: dict[tuple[ResourceDemand, int], list[N]] = field(default_factory=dict)

    @asynccontextmanager
    async def book(
        self, demand: ResourceDemand, priority: int, locality: Callable[[N], int]
    ) -> AsyncIterator[N]:
        """Wait for a node, and count the demand against it for the block."""
        booked: asyncio.Future[N] = asyncio.get_running_loop().create_future()
        if self._waiting.add(demand, priority, Booking(locality, booked)):
            self.serve()
        try:
            yield await booked
        finally:
            if not (booked.cancelled() or booked.exception()):
                booked.result().booked.subtract(_weights(demand))
                self.serve(booked.result())

    def waiting(self) -> Counter[ResourceDemand]:
        """How many attempts of each demand have no node yet."""
        return Counter(demand for demand, queue in self._waiting for _ in queue)

    def needs(self, node: N) -> bool:
        """Whether attempts are booked on the node, or timings are tied to it."""
        return any(node.booked.values()) or node in self._pins

    def has_lost_pin(self, demand: ResourceDemand) -> bool:
        """Whether this demand is tied to a node that has died."""
        return self.is_pinned and any(not node.is_alive for node in self._suitable(demand))

    def avoid(self, node: N) -> None:
        """For a while after its fault, give the node only what no other could run."""
        node.avoided_until = asyncio.get_running_loop().time() + AVOID_SECONDS

    def serve(self, freed: N | None = None) -> None:
        """Book the waiting attempts that now fit. If only `freed` gained room, look only at it."""
        for demand, queue in self._waiting:
            nodes = self._candidates(demand)
            while queue and not nodes:
                if not (booked := queue.popleft().node).cancelled():
                    booked.set_exception(NodesGone("every node that suits it is gone."))
            while queue and (match := self._match(demand, queue, nodes, freed)):
                booking, node = match
                queue.remove(booking)
                if not booking.node.cancelled():
                    node.booked.update(_weights(demand))
                    booking.node.set_result(node)
                    if self.is_pinned:
                        self._pins.add(node)

    def _suitable(self, demand: ResourceDemand) -> list[N]:
        key = (demand, len(self.nodes))
        if key not in self._suited:
            self._suited[key] = [node for node in self.nodes if node.resources.suits(demand)]
        suited = self._suited[key]
        return [node for node in suited if not node.has_left][:1] if self.is_pinned else suited

    def _candidates(self, demand: ResourceDemand) -> list[N]:
        alive = [node for node in self._suitable(demand) if node.is_alive]
        alive = [node for node in alive if node.name in demand.nodes] or alive
        now = asyncio.get_running_loop().time()
        return [node for node in alive if node.avoided_until <= now] or alive

    def _match(
        self,
        demand: ResourceDemand,
        queue: deque[Booking[N]],
        nodes: Sequence[N],
        freed: N | None,
    ) -> tuple[Booking[N], N] | None:
        """Pair a booking with a node: one that can start at once, then one with most locality."""
        if len(nodes) == 1 and (self.is_pinned or not self.can_grow):
            return queue[0], nodes[0]
        nodes = [freed] if freed and freed in nodes else nodes
        loads = {node: load for node in nodes if (load := node.load(demand)) <= self.overbooking}
        if len(loads) == 1:
            (node,) = loads
            return max(islice(queue, LOOK_AHEAD), key=lambda booking: booking.locality(node)), node
        best = max(
            loads, key=lambda p: (loads[p] <= 1, queue[0].locality(p), -loads[p]), default=None
        )
        return (queue[0], best) if best else None


def _weights(demand: ResourceDemand) -> dict[str, int]:
    """How much a demand counts in bookings: thousandths of cores, bytes and its kind of device."""
    amounts = {"cpu": demand.cpu, "memory": demand.memory, demand.hardware: demand.amount}
    return {name: round(1000 * amount) for name, amount in amounts.items() if amount}
