import asyncio

from matrix.executor.devices import Device, ResourceDemand
from matrix.executor.placement import NodeCapacity, NodePool
from matrix.executor.resources import NodeResources

GPU = Device(name="gpu-0", kinds=("gpu",), model="T4")
ON_GPU = ResourceDemand(kind="gpu", amount=1, hardware="T4")


def node_with(name, cpu=1, devices=()):
    return NodeCapacity(NodeResources(name=name, cpu=cpu, memory=8, devices=devices))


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


def waiting_beside(pool, demands):
    """Book each demand and hold it. Returns the nodes that were booked, and what still waits."""

    async def hold():
        booked = []

        async def attempt(demand):
            async with pool.book(demand, 0, lambda node: 0) as node:
                booked.append(node.name)
                await asyncio.Event().wait()

        attempts = [asyncio.create_task(attempt(demand)) for demand in demands]
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        assert not any(attempt.done() for attempt in attempts)
        return sorted(booked), pool.waiting()

    return asyncio.run(hold())


def test_what_a_node_cannot_start_stays_free_to_go_to_a_new_node():
    pool = NodePool([node_with("only", 2, (GPU,))], can_grow=True, overbooking=1)
    _, waiting = waiting_beside(pool, [ON_GPU] * 2 + [ResourceDemand()] * 5)
    assert waiting == {ResourceDemand(): 4, ON_GPU: 1}


def test_a_node_with_cores_to_spare_is_not_booked_past_its_memory():
    pool = NodePool([node_with("first", 16), node_with("second", 16)], can_grow=True, overbooking=1)
    half = ResourceDemand(memory=4)
    assert waiting_beside(pool, [half] * 5) == (["first"] * 2 + ["second"] * 2, {half: 1})


def test_timings_pass_over_a_node_that_left_idle_but_not_over_one_that_died():
    left, died, living = nodes = [node_with(name) for name in ("left", "died", "living")]
    left.is_alive, left.has_left = False, True
    pool = NodePool(nodes, is_pinned=True)
    assert starts(pool, [(0, ResourceDemand(), 0, "living")]) == [(0, "died")]
    assert pool.needs(died) and not pool.needs(living)
    died.is_alive = False
    assert pool.has_lost_pin(ResourceDemand())
