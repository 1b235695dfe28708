import asyncio

from matrix.devices.device import Demand, Device
from matrix.devices.machine import Machine
from matrix.scheduler.pool import Place, Pool

GPU = Device(name="gpu-0", kinds=("gpu",), model="T4")
ON_GPU = Demand(kind="gpu", amount=1, hardware="T4")


def place(name, cpu=1, devices=()):
    return Place(Machine(name=name, cpu=cpu, memory=1, devices=devices))


def starts(pool, attempts):
    """Where each began, in order. An attempt is a name, a demand, a rank and its warm node."""
    started = []

    async def attempt(name, demand, rank, warm):
        async with (
            pool.book(demand, rank, lambda place: place.machine.name == warm) as node,
            node.turn(demand, rank),
        ):
            started.append((name, node.machine.name))
            await asyncio.sleep(0.001)

    async def together():
        await asyncio.gather(*(attempt(*each) for each in attempts))

    asyncio.run(together())
    return started


def test_a_node_that_has_the_environment_is_preferred_until_it_is_busy():
    pool = Pool([place("cold", 2), place("warm", 2)])
    started = starts(pool, [(n, Demand(), 0, "warm") for n in range(3)])
    assert dict(started) == {0: "warm", 1: "warm", 2: "cold"}


def test_a_waiting_device_goes_first_and_then_the_longest_chain():
    attempts = [("running", Demand(), 1, ""), ("short", Demand(), 1, ""), ("long", Demand(), 3, "")]
    started = starts(Pool([place("only", devices=(GPU,))]), [*attempts, ("gpu", ON_GPU, 1, "")])
    assert [name for name, _ in started] == ["running", "gpu", "long", "short"]


def test_timings_all_go_to_one_node():
    pool = Pool([place("first"), place("second")], is_pinned=True)
    assert {node for _, node in starts(pool, [(n, Demand(), 0, "second") for n in range(6)])} == {
        "first"
    }
