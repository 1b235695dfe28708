"""The search for cures, in planted worlds."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from matrix.bisection.algorithms.cures import CureSearch, Effect, first_cured


def search(tiers, effect, *, unknown=(), confirm=lambda _: True):
    """The cures, and each set that was tested. `a=1` and `a=2` exclude each other."""
    asked = []

    def setting(switch):
        return str(switch).partition("=")[0]

    async def test(switches):
        assert len(set(map(setting, switches))) == len(switches)
        asked.append(switches)
        return effect(switches)

    async def confirmed(switches):
        return confirm(switches)

    cures = asyncio.run(
        CureSearch(test=test, confirm=confirmed, setting=setting).run(tiers, unknown)
    )
    assert len(asked) == len(set(asked))
    return [set(cure) for cure in cures], asked


def world(*cures, harmful=(), masking=()):
    def effect(switches):
        if not switches.isdisjoint(harmful):
            return Effect.OTHER_FAILURE
        is_cured = any(cure <= switches for cure in cures) and switches.isdisjoint(masking)
        return Effect.CURES if is_cured else Effect.NONE

    return effect


@pytest.mark.parametrize("cure", [{0}, {137}, {299}, {3, 250}, {140, 141}])
def test_a_few_hundred_switches_take_a_few_dozen_tests(cure):
    cures, asked = search([[range(300)]], world(cure))
    assert cures == [cure]
    assert len(asked) <= 20 * len(cure)


def test_no_cure_takes_few_tests_and_leaves_no_switch_out():
    cures, asked = search([[range(200), range(200, 300)]], world())
    assert cures == [] and len(asked) <= 20
    assert set().union(*asked) == set(range(300))


@given(st.sets(st.integers(0, 39), min_size=1, max_size=3), st.sets(st.integers(0, 39), max_size=6))
def test_a_cure_is_found_across_groups_and_among_harmful_switches(cure, harmful):
    tiers = [[range(20), range(20, 30)], [range(30, 40)]]
    assert search(tiers, world(cure, harmful=harmful - cure))[0] == [cure]


@given(st.randoms(use_true_random=False))
def test_whatever_the_world_a_reported_cure_cures_and_has_nothing_to_drop(random):
    effects = {frozenset(): Effect.NONE}

    def effect(switches):
        return effects.setdefault(frozenset(switches), random.choice(list(Effect)))

    for cure in search([[range(6)], [range(6, 9)]], effect)[0]:
        assert effect(cure) is Effect.CURES
        assert all(effect(cure - {switch}) is not Effect.CURES for switch in cure)


def test_each_of_several_cures_is_reported_and_a_setting_stops_at_its_first():
    levels = ["level=2", "level=1", "level=0"]
    cures, _ = search([[range(30)], [levels]], world({4}, {20}, {"level=1"}, {"level=0"}))
    assert cures == [{4}, {20}, {"level=1"}]


def test_a_switch_that_only_uncovers_the_next_fault_is_kept():
    def effect(switches):
        if 9 in switches or (2 in switches and 12 not in switches):
            return Effect.OTHER_FAILURE
        return Effect.CURES if 2 in switches else Effect.NONE

    assert search([[range(16)]], effect)[0] == [{2, 12}]


def test_a_switch_that_brings_the_same_failure_about_does_not_hide_a_cure():
    assert search([[range(40)]], world({3}, masking={30}))[0] == [{3}]
    own = ["a=1", "a=2", "b=1", "b=2", "c=1"]
    assert search([[own]], world({"a=1", "b=2"}, masking={"c=1"}), unknown=own)[0] == [
        {"a=1", "b=2"}
    ]


def test_a_lucky_pass_is_dropped_and_the_search_goes_on():
    cures, _ = search([[range(16)]], world({1}, {9}), confirm=lambda cure: cure == {9})
    assert cures == [{9}]


@given(st.integers(0, 40), st.sets(st.integers(0, 39), max_size=8))
def test_the_first_cured_release_is_found_past_those_that_cannot_be_tested(fix, untestable):
    asked = []

    async def is_cured(release):
        asked.append(release)
        return None if release in untestable else release >= fix

    found = asyncio.run(first_cured(range(40), is_cured))
    assert found == min(set(range(fix, 40)) - untestable, default=None)
    assert len(set(asked) - untestable) <= 12
