import pytest

from benchmarks.search import search_metric, simulate
from matrix.bisection.algorithms.metric_steps import next_samples, steps


def found_in(levels, floor=0):
    samples, probes = {}, [0, len(levels) - 1]
    while probes:
        for position in probes:
            value = levels[position]
            samples[position] = [] if value is None else [*samples.get(position, []), value]
        probes = next_samples(samples, floor=floor)
    return [(step.before, step.after, step.was, step.now) for step in steps(samples, floor=floor)]


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([5, 5, 5, 2, 2], [(2, 3, 5, 2)]),
        ([1, 1, None, None, 3], [(1, 4, 1, 3)]),
        ([1, 1, 2, 2, 2, 3, 3], [(1, 2, 1, 2), (4, 5, 2, 3)]),
        (list(range(100, 132)), []),
        ([4] * 9, []),
    ],
)
def test_steps_are_found_and_a_drift_is_none(levels, expected):
    assert found_in(levels) == expected


def test_a_change_below_the_floor_is_no_step():
    assert found_in([100, 100, 102], floor=0.05) == []


@pytest.mark.parametrize("step", [0, 0.2])
def test_noise_and_outliers_neither_hide_a_step_nor_make_one(step):
    results = simulate(search_metric, step, planted=step > 0, histories=100)
    assert sum([s.after for s in found] == truth for truth, found, _ in results) >= 96
