import random

import pytest

from benchmarks.metrics import MACHINES, comparisons
from matrix.bisection.algorithms.ratios import (
    MARGIN,
    MAX_ROUNDS,
    RISK,
    compare_exact,
    compare_pairs,
    fewest_rounds,
    sequential_interval,
)


def test_an_interval_holds_through_all_its_rounds_together():
    def ever_misses(rng):
        values = [rng.expovariate(1) - 0.6931 for _ in range(MAX_ROUNDS)]
        intervals = (sequential_interval(values[:n]) for n in range(1, MAX_ROUNDS + 1))
        return any(not low <= 0 <= high for low, high in filter(None, intervals))

    missed = sum(ever_misses(random.Random(seed)) for seed in range(2000)) / 2000
    assert missed == pytest.approx(RISK, abs=0.012)


@pytest.mark.parametrize("machine", ["quiet", "long spells", "short spells", "slowing down"])
def test_identical_sides_are_the_same_and_a_tenth_more_is_slower(machine):
    covered, verdicts, _ = comparisons(MACHINES[machine], 1, histories=200)
    assert covered >= 1 - RISK and verdicts["same"] >= 0.95
    covered, verdicts, _ = comparisons(MACHINES[machine], 1.1, histories=200)
    assert covered >= 1 - RISK and verdicts["higher"] >= 0.98 and not verdicts["same"]


def test_a_load_that_keeps_step_with_the_rounds_gives_no_verdict():
    _, verdicts, _ = comparisons(MACHINES["alternating"], 1, histories=60)
    assert verdicts["unclear"] >= 0.9


@pytest.mark.parametrize(
    ("pair", "floor", "verdict", "ratio"),
    [
        ((10, 10.2), MARGIN, "same", 1.02),
        ((10, 10.2), 0, "higher", 1.02),
        ((10, 0), 0, "lower", 0),
        ((0, 0), 0, "same", None),
        ((0, 3), MARGIN, "higher", None),
        ((-1, -3), 0, "lower", None),
    ],
)
def test_a_verdict_needs_enough_rounds_and_no_ratio(pair, floor, verdict, ratio):
    early, found = (compare_pairs([pair] * n, floor=floor) for n in (7, fewest_rounds()))
    assert (early.verdict, early.interval, early.is_settled) == ("unclear", None, False)
    assert (found.verdict, found.ratio, found.is_settled) == (verdict, ratio, True)


def test_one_byte_is_a_difference_in_size():
    assert [compare_exact(1000, size).verdict for size in (1000, 1001)] == ["same", "higher"]
