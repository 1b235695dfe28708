"""The search on planted histories. P passes, A and B are two failures, U cannot be tested."""

import random
from itertools import pairwise, product
from statistics import mean

import pytest

from benchmarks.search import search_failure, simulate
from matrix.bisection.algorithms.observations import Observation
from matrix.bisection.algorithms.transitions import next_probes, outward_probes, transitions
from matrix.failures.status import Failure

OUTCOMES = {"P": None, "A": Failure("check", "A"), "B": Failure("check", "B")}


def add(seen, position, outcome, key=None):
    earlier = seen.get(position, Observation()).outcomes
    return {**seen, position: Observation((*earlier, outcome), key=key)}


def observe(seen, position, letter):
    return (
        {**seen, position: Observation()}
        if letter == "U"
        else add(seen, position, OUTCOMES[letter])
    )


def search(run, start, *, count=1):
    """`run(seen, position)` gives what has been seen after one more run there."""
    seen, probes = {}, start
    while probes:
        for position in probes:
            seen = run(seen, position)
        probes = next_probes(seen, count=count)
    return seen


def found_in(history, count=1):
    seen = search(lambda s, p: observe(s, p, history[p]), [0, len(history) - 1], count=count)
    return [(found.before, found.after) for found in transitions(seen)]


def every_search(size, letters, seen):
    """Each way in which a search can end. A position that it never runs may hold any letter."""
    while probes := [p for p in (0, size - 1) if p not in seen] or next_probes(seen):
        position = probes[0]
        if position not in letters:
            for letter in "PABU":
                chosen = {**letters, position: letter}
                yield from every_search(size, chosen, observe(seen, position, letter))
            return
        seen = observe(seen, position, letters[position])
    yield letters, transitions(seen)


@pytest.mark.parametrize(
    "size", [*range(2, 7), *(pytest.param(n, marks=pytest.mark.slow) for n in (7, 8))]
)
def test_on_every_history_it_names_the_boundaries_that_it_met_and_no_other(size):
    covered = 0
    for letters, found in every_search(size, {}, {}):
        covered += 4 ** (size - len(letters))
        tested = sorted(position for position in letters if letters[position] != "U")
        met = [(a, b) for a, b in pairwise(tested) if letters[a] != letters[b]]
        assert [(transition.before, transition.after) for transition in found] == met, letters
        for transition in found:
            assert all(
                letters.get(p) == "U" for p in range(transition.before + 1, transition.after)
            )
            assert transition.was == OUTCOMES[letters[transition.before]]
            assert transition.now == OUTCOMES[letters[transition.after]]
            assert transition.confidence >= 0.98
    assert covered == 4**size


def test_probing_several_points_at_once_names_only_true_boundaries():
    for middle in product("PABU", repeat=4):
        history = f"P{''.join(middle)}A"
        testable = [position for position, letter in enumerate(history) if letter != "U"]
        true = [(a, b) for a, b in pairwise(testable) if history[a] != history[b]]
        assert found_in(history, count=4) == true


def test_idle_workers_cut_the_range_into_equal_parts():
    assert next_probes(observe(observe({}, 0, "P"), 64, "A"), count=3) == [16, 32, 48]


def test_one_stray_failure_is_no_finding():
    def run(seen, position):
        return observe(seen, position, "A" if position == 9 and position not in seen else "P")

    assert transitions(search(run, [0, 9])) == []


def test_a_failure_whose_text_never_repeats_is_followed_as_one():
    texts = iter(range(1000))

    def run(seen, position):
        return add(seen, position, Failure("check", f"id {next(texts)}") if position > 40 else None)

    seen = search(run, [0, 63])
    assert [(found.before, found.after) for found in transitions(seen)] == [(40, 41)]
    assert sum(len(point.outcomes) for point in seen.values()) < 30


def test_positions_that_share_an_attempt_count_it_once():
    shared = {p: Observation((None,), key="one lock") for p in range(30)} | {
        30: Observation((OUTCOMES["A"],) * 2)
    }
    apart = {p: Observation(point.outcomes) for p, point in shared.items()}
    alone = {0: shared[0], 30: shared[30]} | dict.fromkeys(range(1, 30), Observation())
    confidence = [[b.confidence for b in transitions(seen)] for seen in (shared, alone, apart)]
    assert confidence[0] == confidence[1] != confidence[2]


@pytest.mark.parametrize(
    ("history", "start", "expected"),
    [
        ("PPPPPAAAAAAAPPPP", 7, [(4, 5), (11, 12)]),
        ("UUUUUUUUPPAAAAAAAAAAAA", 20, [(9, 10)]),
        ("AAAAAAAA", 3, []),
    ],
)
def test_from_a_bad_end_alone_it_looks_both_ways(history, start, expected):
    seen = observe({}, start, history[start])
    while probes := outward_probes(seen, start, len(history)) or next_probes(seen):
        seen = observe(seen, probes[0], history[probes[0]])
    assert [(found.before, found.after) for found in transitions(seen)] == expected


@pytest.mark.parametrize(("rate", "least", "budget"), [(1, 1, 14), (0.7, 0.93, 32), (0.3, 0.9, 80)])
def test_an_intermittent_failure_is_placed_within_a_budget(rate, least, budget):
    results = list(simulate(search_failure, rate, planted=True, histories=40))
    assert mean([b.after for b in found] == truth for truth, found, _ in results) >= least
    assert mean(attempts for *_, attempts in results) <= budget


def test_a_failure_that_comes_and_goes_on_every_release_blames_none():
    for seed in range(30):
        rng = random.Random(seed)
        seen = {0: Observation((None,)), 15: Observation((OUTCOMES["A"],))}
        while probes := next_probes(seen):
            seen = observe(seen, probes[0], rng.choice("PA"))
        assert transitions(seen) == [], seed
