"""Decides where and when each attempt runs. It knows nothing of Ray.

An attempt is first booked on a node, which gets its environment and inputs ready while it holds
nothing. Only then does it wait for cores and devices. A node is booked for at most twice what it
can run, so that a slow node never sits on work that another could do.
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
"""How far down a line a node looks for an attempt whose environment it has."""
SHUN_SECONDS = 30
Shares = dict[str, float]
"""Amounts of `cpu`, `memory`, and devices by name."""
T = TypeVar("T")
P = TypeVar("P", bound="NodeCapacity")


class WaitQueue(Generic[T]):
    """Those who wait, in a line for each demand and rank, so that serving costs no long scan."""

    def __init__(self) -> None:
        self._lines: dict[tuple[int, ResourceDemand], deque[T]] = {}

    def join(self, demand: ResourceDemand, rank: int, waiter: T) -> bool:
        """Returns whether it is the first. Behind others that wait, it need not try."""
        line = self._lines.setdefault((rank, demand), deque())
        line.append(waiter)
        return len(line) == 1

    def __iter__(self) -> Iterator[tuple[ResourceDemand, deque[T]]]:
        """The scarce devices first, then the highest rank."""
        waiting = [key for key, line in self._lines.items() if line]
        for key in sorted(waiting, key=lambda key: (not key[1].kind, -key[0])):
            yield key[1], self._lines[key]


class NodeCapacity:
    """A node's accounts."""

    def __init__(self, machine: NodeResources) -> None:
        self.machine = machine
        self.is_alive = True
        self.shunned_until = 0.0
        self.booked: Counter[str] = Counter()
        self._used: dict[str, float] = {}
        self._turns: WaitQueue[asyncio.Future[Shares]] = WaitQueue()

    def load(self, demand: ResourceDemand) -> float:
        """What would be booked with this added, as a multiple of what the node can run at once."""
        machine = self.machine
        capacity = sum(map(demand.accepts, machine.devices)) if demand.kind else machine.cpu
        return (self.booked[demand.hardware] + _weight(demand)) / 1000 / capacity

    @asynccontextmanager
    async def turn(self, demand: ResourceDemand, rank: int) -> AsyncIterator[Shares]:
        granted: asyncio.Future[Shares] = asyncio.get_running_loop().create_future()
        if self._turns.join(demand, rank, granted):
            self._serve()
        try:
            yield await granted
        finally:
            if not granted.cancelled():
                self._use(granted.result(), -1)
                self._serve()

    def _serve(self) -> None:
        for demand, line in self._turns:
            while line and (shares := self._fit(demand)):
                if not (granted := line.popleft()).cancelled():
                    self._use(shares, 1)
                    granted.set_result(shares)

    def _fit(self, demand: ResourceDemand) -> Shares | None:
        machine = self.machine
        has_cores = self._has("cpu", demand.cpu, machine.cpu)
        if not (has_cores and self._has("memory", demand.memory, machine.memory)):
            return None
        free = [d for d in machine.devices if demand.accepts(d)]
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
class Booking(Generic[P]):
    warmth: Callable[[P], int]
    """How much of what the attempt needs a node has already."""
    place: asyncio.Future[P]


@dataclass
class NodePool(Generic[P]):
    places: Sequence[P]
    """It may grow, and its members may die. Call `serve` after either."""
    is_pinned: bool = False
    """Whether equal demands must all go to one node, as timings must."""
    _waiting: WaitQueue[Booking[P]] = field(default_factory=WaitQueue)
    _suited: dict[tuple[ResourceDemand, int], list[P]] = field(default_factory=dict)

    @asynccontextmanager
    async def book(
        self, demand: ResourceDemand, rank: int, warmth: Callable[[P], int]
    ) -> AsyncIterator[P]:
        booked: asyncio.Future[P] = asyncio.get_running_loop().create_future()
        if self._waiting.join(demand, rank, Booking(warmth, booked)):
            self.serve()
        try:
            yield await booked
        finally:
            if not (booked.cancelled() or booked.exception()):
                booked.result().booked[demand.hardware] -= _weight(demand)
                self.serve(booked.result())

    def shun(self, place: P) -> None:
        """After a fault, the node gets only what no other could run, for a while."""
        place.shunned_until = asyncio.get_running_loop().time() + SHUN_SECONDS

    def serve(self, freed: P | None = None) -> None:
        """`freed` is the only node that has gained room, and so the only one worth a look."""
        for demand, line in self._waiting:
            places = self._candidates(demand)
            while line and not places:
                if not (booked := line.popleft().place).cancelled():
                    booked.set_exception(NodesGone("every node that suits it is gone."))
            while line and (match := _match(demand, line, places, freed)):
                booking, place = match
                line.remove(booking)
                if not booking.place.cancelled():
                    place.booked[demand.hardware] += _weight(demand)
                    booking.place.set_result(place)

    def _candidates(self, demand: ResourceDemand) -> list[P]:
        key = (demand, len(self.places))
        if key not in self._suited:
            suited = [place for place in self.places if place.machine.suits(demand)]
            self._suited[key] = suited[:1] if self.is_pinned else suited
        alive = [place for place in self._suited[key] if place.is_alive]
        alive = [place for place in alive if place.machine.name in demand.nodes] or alive
        now = asyncio.get_running_loop().time()
        return [place for place in alive if place.shunned_until <= now] or alive


def _match(
    demand: ResourceDemand, line: deque[Booking[P]], places: Sequence[P], freed: P | None
) -> tuple[Booking[P], P] | None:
    """A node that can start at once comes first, then one that has the most of what is needed."""
    if len(places) == 1:
        return line[0], places[0]
    places = [freed] if freed and freed in places else places
    loads = {place: load for place in places if (load := place.load(demand)) <= OVERBOOKING}
    if len(loads) == 1:
        (place,) = loads
        return max(islice(line, LOOK_AHEAD), key=lambda booking: booking.warmth(place)), place
    best = max(loads, key=lambda p: (loads[p] <= 1, line[0].warmth(p), -loads[p]), default=None)
    return (line[0], best) if best else None


def _weight(demand: ResourceDemand) -> int:
    """In thousandths of a device, or else of a core."""
    return round(1000 * (demand.amount or demand.cpu))
