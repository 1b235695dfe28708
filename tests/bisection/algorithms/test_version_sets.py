"""The searches for the newest and the oldest set that passes, on simulated indexes."""

import asyncio
import random
from itertools import product

import pytest

from benchmarks.worlds import World, numbers, three_breaks, version_set
from matrix.bisection.algorithms.lowest_set import lowest_set
from matrix.bisection.algorithms.newest_set import VersionRequest
from matrix.bisection.algorithms.set_trials import SetTrials, StagePackage, key_of


def held(answer):
    return {hold.package.name: hold for hold in answer.holds}


def reasons(answer):
    return {name: (hold.reason, [p.name for p in hold.by]) for name, hold in held(answer).items()}


def assert_true(world, answer):
    """The answer was run and passed, each proof failed, and no package can be raised alone."""
    found = numbers(answer.versions)
    assert world.fault(found) is None and world.runs[key_of(answer.versions), 2] is None
    assert held(answer).keys() == {name for name in found if found[name] < world.sizes[name] - 1}
    for name, hold in held(answer).items():
        assert hold.next == f"1.{found[name] + 1}"
        for number in range(found[name] + 1, world.sizes[name]):
            exact = version_set(found | {name: number})
            request = VersionRequest(at_least=exact, at_most=exact)
            if raised := asyncio.run(world.resolve(exact, request)):
                is_untried = number not in (found[name] + 1, world.sizes[name] - 1)
                is_broken = world.uninstallable & numbers(raised).items()
                assert is_untried or is_broken or world.fault(numbers(raised)), (name, number)
        if hold.reason == "fails":
            assert numbers(hold.proof.versions)[name] == found[name] + 1
            assert world.fault(numbers(hold.proof.versions)) == hold.proof.failure.signature


def test_with_no_break_four_runs_are_enough():
    world = World({f"p{number}": 8 for number in range(60)})
    assert set(numbers(world.upgrade().versions).values()) == {7}
    assert len(world.runs) == 4


@pytest.mark.parametrize("alike", [False, True])
def test_three_breaks_among_60_packages_take_at_most_80_runs(alike):
    for seed in range(5):
        world, exact = three_breaks(seed, alike=alike)
        answer = world.upgrade()
        assert numbers(answer.versions) in exact and len(world.runs) <= 80
        assert sum(bool(hold.proof.partner) for hold in answer.holds) == 1


def test_every_pattern_of_broken_releases_gives_the_newest_that_is_fine():
    for pattern in product([False, True], repeat=7):
        broken = {number for number, is_broken in enumerate(pattern, 1) if is_broken}
        world = World({"a": 8, "b": 3}, [("a", lambda v, broken=broken: v["a"] in broken)])
        assert numbers(world.upgrade().versions) == {"a": max({*range(8)} - broken), "b": 2}


def test_every_world_of_two_packages_has_a_true_answer():
    places = list(product(range(3), repeat=2))[1:]
    for pattern in product([False, True], repeat=len(places)):
        failing = {place for place, fails in zip(places, pattern, strict=True) if fails}
        world = World({"a": 3, "b": 3}, [("x", lambda v, f=failing: (v["a"], v["b"]) in f)])
        assert_true(world, world.upgrade())


def test_of_every_pair_the_package_that_loses_less_is_held():
    for a, b in product(range(1, 6), repeat=2):
        fault = ("pair", lambda v, a=a, b=b: v["a"] >= a and v["b"] >= b)
        answer = World({"a": 6, "b": 6, "c": 6}, [fault]).upgrade()
        (hold,) = answer.holds
        assert sum(numbers(answer.versions).values()) == 10 + max(a, b) - 1
        assert {hold.package.name, hold.proof.partner.name} == {"a", "b"}


@pytest.mark.parametrize("hub", ["a", "z"])
def test_one_package_is_held_in_place_of_three_that_fail_with_it(hub):
    faults = [(n, lambda v, n=n: v[hub] >= 2 and v[n] >= 4) for n in "klm"]
    answer = World(dict.fromkeys([hub, *"klm"], 6), faults).upgrade()
    assert numbers(answer.versions) == {hub: 1, "k": 5, "l": 5, "m": 5}


def test_a_late_fine_release_is_found_among_a_hundred():
    world = World({"a": 100}, [("a", lambda v: v["a"] >= 37)])
    assert numbers(world.upgrade().versions) == {"a": 36} and len(world.runs) < 25
    world = World({"a": 100}, [("a", lambda v: v["a"] >= 2)])
    assert numbers(world.upgrade().versions) == {"a": 1}
    world = World({"a": 100}, [("a", lambda v: 37 <= v["a"] != 97)])
    assert numbers(world.upgrade().versions) == {"a": 97}


@pytest.mark.parametrize(("broken", "other"), ["ab", "ba"])
def test_of_packages_that_require_each_other_only_the_broken_one_is_blamed(broken, other):
    requires = {("a", number): {"b": [number]} for number in range(8)}
    world = World({"a": 8, "b": 8}, [("x", lambda v: v[broken] >= 5)], requires)
    answer = world.upgrade()
    assert numbers(answer.versions) == {"a": 4, "b": 4}
    assert reasons(answer) == {broken: ("fails", []), other: ("conflict", [broken])}


def test_a_package_is_not_blamed_for_what_arrives_only_when_it_is_forced_in():
    class Forcing(World):
        async def force(self, base, pins):
            return {**base, **pins, **version_set({"nightly": 0} if "b" in numbers(pins) else {})}

    requires = {("a", number): {"b": [number]} for number in range(4)}
    faults = [("x", lambda v: v["a"] >= 2 or v.get("nightly") == 0)]
    answer = Forcing({"a": 4, "b": 4}, faults, requires).upgrade()
    assert reasons(answer) == {"a": ("fails", []), "b": ("conflict", ["a"])}


@pytest.mark.parametrize("alike", [False, True])
@pytest.mark.parametrize("last", [7, 4])
def test_packages_that_move_only_together_without_saying_so_are_raised_together(alike, last):
    faults = [
        ("apart", lambda v: v["a"] != v["b"]),
        ("c", lambda v: v["c"] >= 3),
        ("a", lambda v: v["a"] > last),
    ]
    faults = [("x" if alike else signature, shows) for signature, shows in faults]
    answer = World(dict.fromkeys("abcd", 8), faults).upgrade()
    assert numbers(answer.versions) == {"a": last, "b": last, "c": 2, "d": 7}


def test_a_package_that_needs_a_held_one_to_rise_is_a_conflict():
    requires = {("a", number): {"base": range(number - 2, 8)} for number in range(8)}
    answer = World({"a": 8, "base": 8}, [("x", lambda v: v["base"] >= 3)], requires).upgrade()
    assert numbers(answer.versions) == {"a": 4, "base": 2}
    assert reasons(answer) == {"a": ("conflict", ["base"]), "base": ("fails", [])}


def with_dependencies(fault):
    """A package with five dependencies, whose later releases all need it at 3 or above."""
    names = [f"dep{number}" for number in range(5)]
    requires = {
        ("a", n): {
            name: range(3) if n < 3 else range(2 + at % 2, min(24, 2 * n + 4))
            for at, name in enumerate(names)
        }
        for n in range(12)
    }
    return World({"a": 12} | dict.fromkeys(names, 24), [("x", fault)], requires, set(names))


def test_dependencies_that_take_a_broken_package_along_are_neither_searched_nor_blamed():
    world = with_dependencies(lambda v: v["a"] >= 3)
    answer = world.upgrade(dict.fromkeys(world.sizes, 0))
    assert numbers(answer.versions) == dict.fromkeys(world.sizes, 2)
    conflicts = dict.fromkeys(world.indirect, ("conflict", ["a"]))
    assert reasons(answer) == {"a": ("fails", [])} | conflicts
    assert len(world.runs) <= 35


def test_a_release_that_fails_only_beside_an_old_dependency_is_still_reached():
    world = with_dependencies(lambda v: v["a"] >= 8 or (v["a"] >= 3 and v["dep0"] < 5))
    answer = world.upgrade(dict.fromkeys(world.sizes, 0))
    assert numbers(answer.versions) == dict.fromkeys(world.sizes, 17) | {"a": 7}


def test_a_dependency_that_goes_is_dropped_and_one_that_comes_broken_is_held():
    requires = {("a", n): {"old" if n < 3 else "new": range(8)} for n in range(8)}
    faults = [("old", lambda v: v["old"] > 0), ("new", lambda v: v["new"] >= 4)]
    world = World({"a": 8, "old": 8, "new": 8}, faults, requires, indirect={"old", "new"})
    answer = world.upgrade({"a": 0, "old": 0})
    assert numbers(answer.versions) == {"a": 7, "new": 3}
    assert reasons(answer) == {"new": ("fails", [])}


def test_an_indirect_package_falls_for_a_direct_one_and_a_direct_one_never():
    requires = {("a", 0): {"dep": range(8)}, ("a", 1): {"dep": range(3)}}
    for indirect, expected in (({"dep"}, {"a": 1, "dep": 2}), (set(), {"a": 0, "dep": 7})):
        world = World({"a": 2, "dep": 8}, [], requires, indirect=indirect)
        assert numbers(world.upgrade({"a": 0, "dep": 5}).versions) == expected


def test_a_release_that_will_not_install_is_passed_over_and_never_blamed():
    broken = {("a", 3), ("b", 7), ("c", 4)}
    world = World(dict.fromkeys("abc", 8), [("c", lambda v: v["c"] >= 5)], uninstallable=broken)
    answer = world.upgrade()
    assert numbers(answer.versions) == {"a": 7, "b": 6, "c": 3}
    assert reasons(answer) == {"b": ("untestable", []), "c": ("untestable", [])}
    assert not held(answer)["b"].proof
    assert (held(answer)["c"].proof.release, held(answer)["c"].proof.skipped) == ("1.5", ["1.4"])


@pytest.mark.parametrize(("noise", "rate", "least"), [(0.3, 1, 20), (0.1, 1, 19), (0, 0.6, 19)])
def test_flaky_tests_seldom_change_the_answer(noise, rate, least):
    right = 0
    for seed in range(20):
        world, exact = three_breaks(seed, packages=8, releases=5)
        world.noise, world.rate = noise, rate
        right += numbers(world.upgrade().versions) in exact
    assert right >= least


def test_a_test_that_is_only_flaky_holds_nothing():
    for seed in range(100):
        world = World(dict.fromkeys("abcde", 4), noise=0.3, seed=seed)
        assert not world.upgrade().holds


def test_a_start_that_does_not_pass_is_given_up():
    world = World({"a": 2}, [("always", lambda _: True)])
    assert not asyncio.run(SetTrials(world.run).can_start(version_set({"a": 0}), 4))
    assert len(world.runs) == 4


def random_world(seed):
    rng = random.Random(seed)
    sizes = {name: rng.randint(2, 6) for name in "abcdef"}
    requires = {}
    for name, other in (sorted(rng.sample(sorted(sizes), 2)) for _ in range(rng.randint(0, 4))):
        for number in range(rng.randint(0, 2), sizes[name]):
            low = rng.randrange(sizes[other]) * bool(number) * rng.randint(0, 1)
            requires.setdefault((name, number), {})[other] = range(low, low + rng.randint(1, 6))
    faults = []
    for number in range(rng.randint(0, 4)):
        spans = {
            name: range(first := rng.randrange(not at, sizes[name]), first + rng.randint(1, 6))
            for at, name in enumerate(rng.sample(sorted(sizes), rng.randint(1, 3)))
        }
        signature = rng.choice(["failed", f"fault {number}"])
        faults.append((signature, lambda v, spans=spans: all(v[n] in spans[n] for n in spans)))
    indirect = {name for name in "def" if rng.random() < 0.4}
    return World(sizes, faults, requires, indirect, {(rng.choice("abc"), rng.randint(1, 8))})


def test_random_worlds_have_true_answers_and_a_second_search_runs_nothing():
    for seed in range(150):
        world = random_world(seed)
        oldest = version_set(dict.fromkeys(world.sizes, 0))
        start = numbers(asyncio.run(world.resolve(oldest, VersionRequest())))
        answer = world.upgrade(start)
        assert_true(world, answer)
        runs = len(world.runs)
        assert world.upgrade(start) == answer and len(world.runs) == runs


class OlderWorld(World):
    async def earlier(self, package, version):
        return [f"1.{number}" for number in range(int(version[2:]))]

    async def lower(self, base, pins):
        return await self.resolve(base, VersionRequest(at_least=pins, at_most={**base, **pins}))

    def bounds(self, **declared):
        start = version_set({name: size - 1 for name, size in self.sizes.items()})
        bounds = {StagePackage("check", name): declared.get(name) for name in self.sizes}
        return asyncio.run(lowest_set(self, SetTrials(self.run), start, bounds))


def test_every_lower_bound_is_found_whatever_is_declared():
    for a, b, declared in product(range(6), range(6), [None, "1.0", "1.3", "1.5"]):
        faults = [("a", lambda v, a=a: v["a"] < a), ("b", lambda v, b=b: v["b"] < b)]
        answer = OlderWorld({"a": 6, "b": 6}, faults).bounds(a=declared)
        assert numbers(answer.versions) == {"a": a, "b": b}
        proofs = {name: hold.proof.release for name, hold in held(answer).items()}
        assert proofs == {name: f"1.{n - 1}" for name, n in (("a", a), ("b", b)) if n}


def test_bounds_do_not_search_between_two_failures():
    world = OlderWorld({"a": 64}, [(str(n), lambda v, n=n: v["a"] == n) for n in range(50)])
    assert (
        numbers(world.bounds().versions) == {"a": 50} and len({key for key, _ in world.runs}) <= 7
    )


def test_bounds_that_pass_alone_and_fail_together_are_raised():
    world = OlderWorld({"a": 6, "b": 6}, [("pair", lambda v: v["a"] < 2 and v["b"] < 3)])
    assert numbers(world.bounds(a="1.0", b="1.0").versions) == {"a": 0, "b": 3}


def test_an_old_release_that_needs_old_company_is_reached():
    faults = [("abi", lambda v: v["a"] < 4 <= v["b"]), ("a", lambda v: v["a"] < 1)]
    assert numbers(OlderWorld({"a": 6, "b": 6}, faults).bounds().versions) == {"a": 1, "b": 0}


def test_a_bound_goes_past_what_will_not_install_and_stops_at_a_conflict():
    requires = {("a", number): {"b": range(number, 8)} for number in range(8)}
    faults = [("a", lambda v: v["a"] < 2)]
    answer = OlderWorld({"a": 8, "b": 8}, faults, requires, uninstallable={("a", 3)}).bounds()
    assert numbers(answer.versions) == {"a": 2, "b": 2}
    assert reasons(answer) == {"a": ("fails", []), "b": ("conflict", ["a"])}
