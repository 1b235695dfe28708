import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from matrix.bisection.algorithms.delta_debugging import isolate, minimise


def minimised(size, matters):
    asked = []

    async def ask(changes):
        asked.append(changes)
        return matters(changes)

    return asyncio.run(minimise(range(size), ask)), len(set(asked))


def test_one_culprit_in_fifty_takes_a_dozen_tests_at_most():
    for culprit in range(50):
        found, tests = minimised(50, lambda changes, culprit=culprit: culprit in changes)
        assert found == [culprit]
        assert tests <= 12


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.frozensets(st.integers(0, 19), min_size=1, max_size=4), min_size=1, max_size=3))
def test_what_it_finds_matters_and_has_nothing_to_spare(faults):
    def matters(changes):
        return any(fault <= changes for fault in faults)

    found = frozenset(minimised(20, matters)[0])
    assert matters(found)
    assert not any(matters(found - {change}) for change in found)


def test_a_change_that_only_forces_the_culprit_along_gives_way_to_it():
    async def moved(changes):
        return changes | {"onnx", "protobuf"} if "tf2onnx" in changes else changes

    async def matters(changes):
        return "onnx" in await moved(changes)

    assert asyncio.run(isolate(["tf2onnx", "protobuf", "onnx"], matters, moved)) == ["onnx"]


def test_of_two_changes_that_force_each_other_the_one_that_ranks_first_is_named():
    async def moved(changes):
        return changes | {"library", "link"} if changes & {"library", "link"} else changes

    async def matters(changes):
        return "impossible" not in changes and "library" in await moved(changes)

    changes = ["library", "impossible", "link", "other"]
    assert asyncio.run(isolate(changes, matters, moved)) == ["link"]
    assert asyncio.run(isolate(changes, matters, moved, lambda _: True)) == ["library"]
