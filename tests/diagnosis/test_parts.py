import asyncio
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matrix.bisection.algorithms.delta_debugging import neighbourhoods, shorten, shrink
from matrix.steps.reducing.anonymize import random_like
from matrix.steps.reducing.graph import Graph, GraphNode
from matrix.steps.reducing.resize import Resizer


def graph_of(text, outputs):
    """Lines such as `y = Add a b`."""
    lines = (line.replace("=", "").split() for line in text.strip().splitlines())
    return Graph(
        [GraphNode(kind, name, read, [name]) for name, kind, *read in lines], ["x"], outputs
    )


def part_of(graph, names, unrecorded=(), **more):
    places = [at for at, node in enumerate(graph.order) if graph.nodes[node].name in names.split()]
    recorded = {node.name for node in graph.nodes}.difference(unrecorded)
    return graph.part([(at, at + 1) for at in places], recorded, **more)


NET = """
    a = Conv x w
    s = Shape a
    v = Transpose w
    b = Relu a
    c = Reshape b s
    d = MatMul c v
    y = Add d a
"""


def test_a_cut_feeds_what_varies_and_keeps_shapes_and_weights_constant():
    part = part_of(graph_of(NET, ["y"]), "c d")
    assert (part.inputs, part.constants, part.outputs) == (["b"], ["s", "v"], ["d"])
    assert part_of(graph_of(NET, ["y"]), "a").weights == ["w"]


def test_a_tensor_is_an_output_only_if_the_rest_of_the_model_could_see_it():
    graph = graph_of(NET, ["y"])
    assert part_of(graph, "a b c").outputs == ["a", "c"]
    assert part_of(graph, "a b c", ends_only=True).outputs == ["c"]


def test_nodes_that_read_what_has_no_value_go_with_its_maker():
    graph = graph_of(NET, ["y"])
    part = part_of(graph, "b c d y", unrecorded="sc")
    assert [graph.nodes[at].name for at in part.nodes] == ["b", "y"]
    assert (part.inputs, part.outputs) == (["a", "d"], ["y", "b"])


def test_branches_that_a_file_interleaves_are_each_kept_together():
    graph = graph_of("a = A x\np = P x\nb = B a\nq = Q p\ndead = D x\ny = Add b q", ["y"])
    assert [graph.nodes[at].name for at in graph.order] == ["a", "b", "p", "q", "y", "dead"]
    assert part_of(graph, "dead").outputs == ["dead"]


def test_a_network_deeper_than_pythons_stack_is_ordered():
    nodes = [GraphNode("Relu", "", [str(n)], [str(n + 1)]) for n in range(5000)]
    assert Graph(nodes[::-1], ["0"], ["5000"]).order == list(range(5000))[::-1]


def shrunk(size, culprits):
    asked = set()

    async def matters(items):
        asked.add(items)
        return culprits <= items

    return set(asyncio.run(shrink(range(size), matters))), len(asked)


@pytest.mark.parametrize(("together", "budget"), [(1, 20), (2, 36), (3, 40), (5, 48)])
def test_neighbours_anywhere_among_400_nodes_are_found_within_a_budget(together, budget):
    for first in range(400 - together):
        culprits = set(range(first, first + together))
        found, asked = shrunk(400, culprits)
        assert found == culprits
        assert asked <= budget


def test_nodes_that_fail_only_together_are_found_however_far_apart():
    for pair in combinations(range(0, 400, 21), 2):
        found, asked = shrunk(400, set(pair))
        assert found == set(pair)
        assert asked <= 40


def test_the_part_with_most_of_a_difference_wins_over_an_earlier_one_with_a_little():
    async def weigh(items):
        return sum({3: 0.1, 201: 0.1, 202: 0.8}.get(item, 0) for item in items)

    assert asyncio.run(shrink(range(400), weigh)) == [202]


def test_the_search_from_a_named_node_takes_its_feeders_before_its_readers():
    feeders = [[], [0], [], [1, 2], [3], [4], [5]]
    assert list(map(sorted, neighbourhoods(3, feeders))) == [
        *([3], [1, 2, 3], [1, 2, 3, 4], [0, 1, 2, 3, 4, 5], list(range(7)))
    ]


def test_each_length_is_halved_as_far_as_the_fault_allows():
    async def matters(shorter):
        return shorter.get(1000, 1000) >= 100 and 384 not in shorter

    assert asyncio.run(shorten([56, 384, 1000], matters)) == {1000: 125, 56: 7}


def test_weights_shapes_and_indices_follow_their_lengths():
    resizer = Resizer([(1000, 7), (56, 14)])
    assert resizer.constant(np.zeros((1000, 3, 56))).shape == (7, 3, 14)
    assert list(resizer.constant(np.array([1, 56, -1]))) == [1, 14, -1]
    tokens = resizer.inputs({"x": np.arange(900, 956)})["x"]
    assert (tokens.shape, tokens.max()) == ((14,), 6)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.floats(-6e4, 6e4, width=16), min_size=1, max_size=9),
    st.sampled_from(["float16", "float32", "float64"]),
)
def test_an_anonymized_weight_keeps_its_type_and_a_common_sign_and_stays_finite(values, dtype):
    weight = np.array(values, dtype)
    other = random_like(weight, np.random.RandomState(0))
    assert (other.dtype, other.shape) == (weight.dtype, weight.shape)
    assert np.isfinite(other).all() and not np.array_equal(other, weight)
    assert (other > 0).all() or not (weight >= 0).all()


def test_anonymized_indices_stay_within_their_table():
    tokens = np.arange(100, 164).reshape(2, 32)
    other = random_like(tokens, np.random.RandomState(0))
    assert (other != tokens).any() and other.min() >= 100 and other.max() < 164
