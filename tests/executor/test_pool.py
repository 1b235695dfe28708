import asyncio

from matrix.executor.devices import Device, ResourceDemand
from matrix.executor.placement import NodeCapacity, NodePool
from matrix.executor.resources import NodeResources

GPU = Device(name="gpu-0", kinds=("gpu",), model="T4")
ON_GPU = ResourceDemand(kind="gpu", amount=1, hardware="T4")


def node_with(name, cpu=1, devices=()):
    return NodeCapacity(NodeResources(name=name, cpu=cpu, memory=1, devices=devices))


def starts(pool, attempts):
    """Where each began, in order. An attempt is a name, a demand, a priority and a best node."""
    started = []

    async def attempt(name, demand, priority, best):
        async with (
            pool.book(demand, priority, lambda node: node.name == best) as node,
            node.acquire(demand, priority),
        ):
            started.append((name, node.name))
            await asyncio.sleep(0.001)

    async def together():
        await asyncio.gather(*(attempt(*each) for each in attempts))

    asyncio.run(together())
    return started


def test_a_node_that_has_the_environment_is_preferred_until_it_is_busy():
    pool = NodePool([node_with("cold", 2), node_with("warm", 2)])
    started = starts(pool, [(n, ResourceDemand(), 0, "warm") for n in range(3)])
    assert dict(started) == {0: "warm", 1: "warm", 2: "cold"}


def test_a_waiting_device_goes_first_and_then_the_longest_chain():
    attempts = [
        ("running", ResourceDemand(), 1, ""),
        ("short", ResourceDemand(), 1, ""),
        ("long", ResourceDemand(), 3, ""),
    ]
    started = starts(
        NodePool([node_with("only", devices=(GPU,))]), [*attempts, ("gpu", ON_GPU, 1, "")]
    )
    assert [name for name, _ in started] == ["running", "gpu", "long", "short"]


def test_timings_all_go_to_one_node():
    pool = NodePool([node_with("first"), node_with("second")], is_pinned=True)
    assert {
        node for _, node in starts(pool, [(n, ResourceDemand(), 0, "second") for n in range(6)])
    } == {"first"}
