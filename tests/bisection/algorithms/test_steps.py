from dataclasses import replace

import pytest

from benchmarks.metrics import MACHINES, searches
from matrix.bisection.algorithms.metric_steps import MetricRounds, Trend


def found_in(levels, floor=0):
    """The steps, or else the trend. A level of None cannot be tested."""
    seen = MetricRounds(ends=(0, len(levels) - 1), floor=floor)
    while positions := seen.next_round():
        if lacking := {at for at in positions if levels[at] is None}:
            seen = replace(seen, untestable=seen.untestable | lacking)
        else:
            seen = replace(seen, rounds=[*seen.rounds, {at: levels[at] for at in positions}])
    steps = [(s.before, s.after, s.change.baseline, s.change.value) for s in seen.steps()]
    return steps or seen.trend()


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([5, 5, 5, 2, 2], [(2, 3, 5, 2)]),
        ([1, 1, None, None, 3], [(1, 4, 1, 3)]),
        ([1, 1, 2, 2, 2, 3, 3], [(1, 2, 1, 2), (4, 5, 2, 3)]),
        ([0, 0, 0, -4], [(2, 3, 0, -4)]),
        (list(range(100, 132)), Trend.DRIFT),
        ([4] * 9, Trend.NOISE),
        ([None, 1, 2], Trend.NOISE),
    ],
)
def test_steps_are_found_and_a_drift_is_none(levels, expected):
    assert found_in(levels) == expected


def test_a_change_below_the_floor_is_no_step():
    assert found_in([100, 100, 102], floor=0.05) is Trend.SMALL


@pytest.mark.parametrize("machine", ["outliers", "long spells"])
@pytest.mark.parametrize("history", ["step", "drift"])
def test_noise_and_spells_neither_hide_a_step_nor_make_one_of_a_drift(machine, history):
    right, wrong, _ = searches(MACHINES[machine], history, histories=30)
    assert right >= 0.9 and not wrong


@pytest.mark.parametrize("machine", MACHINES)
def test_identical_releases_have_no_step_whatever_the_machine_does(machine):
    _, wrong, _ = searches(MACHINES[machine], "same", histories=200)
    assert not wrong
