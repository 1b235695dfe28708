import asyncio

from matrix.executor.devices import Device, ResourceDemand
from matrix.executor.placement import NodeCapacity, NodePool
from matrix.executor.resources import NodeResources

GPU = Device(name="gpu-0", kinds=("gpu",), model="T4")
ON_GPU = ResourceDemand(kind="gpu", amount=1, hardware="T4")


def place(name, cpu=1, devices=()):
    return NodeCapacity(NodeResources(name=name, cpu=cpu, memory=1, devices=devices))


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
    pool = NodePool([place("cold", 2), place("warm", 2)])
    started = starts(pool, [(n, ResourceDemand(), 0, "warm") for n in range(3)])
    assert dict(started) == {0: "warm", 1: "warm", 2: "cold"}


def test_a_waiting_device_goes_first_and_then_the_longest_chain():
    attempts = [
        ("running", ResourceDemand(), 1, ""),
        ("short", ResourceDemand(), 1, ""),
        ("long", ResourceDemand(), 3, ""),
    ]
    started = starts(NodePool([place("only", devices=(GPU,))]), [*attempts, ("gpu", ON_GPU, 1, "")])
    assert [name for name, _ in started] == ["running", "gpu", "long", "short"]


def test_timings_all_go_to_one_node():
    pool = NodePool([place("first"), place("second")], is_pinned=True)
    assert {
        node for _, node in starts(pool, [(n, ResourceDemand(), 0, "second") for n in range(6)])
    } == {"first"}
