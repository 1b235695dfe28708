"""The parts of `matrix explain` that need no run: profiles, comparisons and the node search."""

import asyncio
import cProfile
import random

import numpy as np
import pytest

from matrix.diagnosis.explain.costs import CostComparison, Profile
from matrix.diagnosis.explain.named import node_named_in
from matrix.diagnosis.explain.nodes import NodeSearch
from matrix.diagnosis.explain.profiling import MOST_ROUNDS
from matrix.diagnosis.explain.question import NoExplanation
from matrix.steps._onnx_wire import OnnxGraph, OnnxNode
from matrix.steps.explaining.variants import error_of
from matrix.steps.instruments.functions import summarise


def settled(draw, sign=1):
    rounds = []
    while not rounds or not (CostComparison(rounds, sign).is_settled or len(rounds) == MOST_ROUNDS):
        rounds.append(draw())
    return CostComparison(rounds, sign)


def noisy(generator, planted):
    """Fifty functions, on a machine whose load changes from one attempt to the next."""

    def profile(extra):
        load = generator.lognormvariate(0, 0.3)
        costs = {f"f{n}": load * generator.lognormvariate(0, 0.3) / (n + 1) for n in range(50)}
        return Profile(costs=costs | {"f17": costs["f17"] + load * extra})

    return lambda: (profile(0), profile(planted))


def test_noise_alone_names_nothing_and_a_planted_cost_is_first():
    generator = random.Random(0)
    assert sum(bool(settled(noisy(generator, 0)).clear(1)) for _ in range(10)) == 0
    assert [settled(noisy(generator, 2)).clear(1)[:1] for _ in range(10)] == [["f17"]] * 10


def test_a_lost_fusion_shows_as_a_suspect_an_offset_and_other_kernels():
    fused = [["FusedConv", "CPU", 2.0], ["Add", "CPU", 1.0, "add", 4]]
    apart = [["Conv", "CPU", 4.0, "a", 0], ["Conv", "CPU", 0.1, "b", 2], fused[1]]
    both = tuple(Profile.of_operators([{"runs": 9, "kernels": k}]) for k in (fused, apart))
    found = settled(lambda: both)
    (conv,), (offset,) = found.operators(1), found.operators(-1)
    assert (conv["name"], conv["nodes"], conv["indexes"], conv["share"]) == ("Conv", ["a"], [0], 1)
    assert (offset["name"], offset["before"], offset["after"]) == ("FusedConv", 2, 0)
    changes = [(k["operator"], k["before"], k["after"]) for k in found.kernels()]
    assert changes == [("Conv", 0, 2), ("FusedConv", 1, 0)]


PROGRAM = """
import copy

def spin(count):
    for _ in range(count * SLOWNESS):
        ticks.append(0)

def one(): spin(10)
def two(): spin(TWO)
def three(): {three}
def main(): one(), two(), three()
"""


class Ticks(list):
    """A clock that moves only when a built-in is called, so that no real time is measured."""

    def profile(self, three="spin(10)", **constants):
        scope = {"SLOWNESS": 1, "TWO": 10, "ticks": self} | constants
        source = PROGRAM.format(three=three)
        exec(compile(source, "/lib/site-packages/mylib.py", "exec"), scope)
        profiler = cProfile.Profile(self.__len__, 1.0)
        profiler.runcall(scope["main"])
        summary = summarise(profiler.getstats())
        return Profile.of_functions([summary], with_imports=True)


@pytest.mark.parametrize(
    ("change", "name", "through"),
    [
        ({"SLOWNESS": 9}, "mylib.spin", []),
        ({"TWO": 90}, "mylib.two", ["mylib.spin"]),
        ({"three": "[spin(10) for _ in range(9)]"}, "mylib.three", ["mylib.spin"]),
        ({"three": "spin(10); copy._reconstruct(0, {}, list, (), None, iter(()))"}, None, None),
        (
            {"three": "spin(10); copy._reconstruct(0, None, lambda: ticks, (), None, range(90))"},
            "mylib.three",
            [],
        ),
    ],
)
def test_a_cost_goes_to_the_function_that_there_is_evidence_against(change, name, through):
    both = (Ticks().profile(), Ticks().profile(**change))
    found = [(row["name"], row["through"]) for row in settled(lambda: both).functions(1)]
    assert found == [(name, through)] * bool(name)


def test_a_wait_counts_only_if_the_work_was_not_seen():
    waiting = Profile(costs={"main<waiting>": 1, "work": 1})
    both = (waiting, Profile(costs={"main<waiting>": 3.1, "work": 3}))
    assert settled(lambda: both).clear(1) == ["work"]
    both = (waiting, Profile(costs={"main<waiting>": 3, "work": 1}))
    assert settled(lambda: both).clear(1) == ["main"]


def error(relative):
    return {"relative": relative, "absolute": relative, "problem": "", "is_reshaped": False}


def search(own, *, gains=None, fused=(), unrunnable=(), length=200, **facts):
    """A chain in which nodes add an error of their own, or multiply the one that they are given."""
    nodes = [OnnxNode(n, "Op", f"n{n}", [f"t{n}"], [f"t{n + 1}"]) for n in range(length)]
    asked = []

    def errors(first, end, exposed):
        level, found = 0, {}
        for n in range(first, end):
            is_hidden = n in fused and (f"t{n}" in exposed or n == first)
            level = min(1, level * (gains or {}).get(n, 1) + own.get(n, 0) * (not is_hidden))
            found[f"t{n + 1}"] = error(level)
        return {name: found[name] for name in found if name in {*exposed, f"t{end}"}}

    async def measure(variant):
        asked.append(variant)
        if variant.alone is not None:
            return errors(variant.alone, variant.alone + 1, ())
        if variant.end is None:
            return errors(0, length, {f"t{n}" for n in range(length)})
        return None if variant.end in unrunnable else errors(0, variant.end, variant.also)

    found = NodeSearch(
        nodes=nodes, whole=errors(0, length, ()), rounding=1e-4, measure=measure, **facts
    )
    return asyncio.run(found.run()), asked


def test_the_first_node_is_named_with_the_error_on_either_side_of_it():
    (found,), asked = search({3: 1e-6, 120: 0.2})
    assert (found["name"], found["index"], found["before"], found["after"]) == (
        "n120",
        120,
        1e-6,
        0.2,
    )
    assert len(asked) == 2


def test_a_node_that_only_enlarges_an_error_takes_no_blame_from_the_one_that_made_it():
    assert [s["name"] for s in search({50: 1e-3}, gains={150: 900})[0]] == ["n50"]
    assert [s["name"] for s in search({50: 1e-3, 150: 0.9})[0]] == ["n150", "n50"]


@pytest.mark.parametrize("fused", [(), [50]])
def test_where_rounding_is_only_enlarged_the_first_node_that_differs_at_all_is_named(fused):
    found, _ = search({50: 1e-6}, gains={150: 1e5}, fused=fused)
    assert [(s["name"], s["on_equal_inputs"]) for s in found] == [("n50", True), ("n150", False)]


@pytest.mark.parametrize("place", [1, 77, 100, 199])
def test_a_fault_that_exposure_hides_is_found_by_cutting(place):
    (found,), asked = search({place: 0.3}, fused=[place], unrunnable={50, 150})
    assert found["nodes"] == [f"n{place - 1}", f"n{place}"] and len(asked) <= 12


def test_no_node_is_named_for_a_gradual_error_in_noise_or_between_cuts_that_do_not_run():
    with pytest.raises(NoExplanation, match="little by little"):
        search({0: 1e-6}, gains=dict.fromkeys(range(200), 1.06), is_repeatable=False)
    with pytest.raises(NoExplanation, match="from n76 to n78"):
        search({77: 0.3}, fused=[77], unrunnable={77, 78})


def test_an_error_is_neither_hidden_by_a_mask_nor_blown_up_near_zero():
    want = np.float32([1, 2, 3, 1e-9, -3e38])
    assert error_of(want + np.float32([0, 0, 0, 1e-7, 0]), want)["relative"] < 1e-6
    assert error_of(want * np.float32([1, 2, 1, 1, 1]), want)["relative"] == 0.5
    assert "NaN" in error_of(want * np.float32([1, np.nan, 1, 1, 1]), want)["problem"]
    assert error_of(want * np.nan, want * np.nan)["relative"] == 0
    assert error_of(want[:2], want)["is_reshaped"]


@pytest.mark.parametrize("data", [b"", b"ORTM\xff\xff", b"\x3a\x05ab", b"\x38\x01"])
def test_bytes_that_are_no_model_are_refused(data):
    with pytest.raises(ValueError, match="not in ONNX's format"):
        OnnxGraph(data)


@pytest.mark.parametrize(
    "message",
    [
        "Non-zero status code returned while running Add node. Name:'/a/n_1' Status Message: no",
        "FAIL : Node (/a/n_1) Op (Add) [ShapeInferenceError] Incompatible dimensions",
        "Could not find an implementation for Add(13) node with name '/a/n_1'",
        "==> Context: Bad node spec for node. Name: /a/n_1 OpType: Add",
        "Inference error(s): (op_type:Add, node name: /a/n_1): [ShapeInferenceError]",
        'This is an invalid model. In Node, ("/a/n_1", Add, "", -1) : ("x": tensor(float),)',
    ],
)
def test_the_node_that_an_error_names_is_read(message):
    assert node_named_in(message) == ("/a/n_1", "Add")
    assert node_named_in(message.replace("/a/n_1", "")) == ("", "Add")
