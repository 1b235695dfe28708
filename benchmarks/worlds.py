"""Simulated indexes of packages, with a small resolver and planted faults."""

import asyncio
import random
from dataclasses import dataclass, field

from matrix.bisection.algorithms.newest_set import newest_set
from matrix.bisection.algorithms.set_trials import SetTrials, StagePackage, Untestable, key_of
from matrix.failures.status import Failure


def numbers(versions):
    return {package.name: int(version[2:]) for package, version in versions.items()}


def version_set(named):
    return {StagePackage("check", name): f"1.{number}" for name, number in named.items()}


@dataclass
class World:
    """Releases are numbered from 0. A fault is a signature and a test of the installed numbers."""

    sizes: dict
    faults: list = field(default_factory=list)
    requires: dict = field(default_factory=dict)
    """For a name and a number, the numbers that it allows of each dependency."""
    indirect: set = field(default_factory=set)
    uninstallable: set = field(default_factory=set)
    noise: float = 0
    rate: float = 1
    seed: int = 0
    runs: dict = field(default_factory=dict)

    def is_direct(self, package):
        return package.name not in self.indirect

    def order(self, package):
        return not self.is_direct(package), package

    async def later(self, package, version):
        first = int(version[2:]) + 1 if version else 0
        return [f"1.{number}" for number in range(first, self.sizes[package.name])]

    async def resolve(self, base, request):
        low, high = numbers(request.at_least), numbers(request.at_most)
        stay = numbers({p: v for p, v in base.items() if p not in request.newest})

        def solve(chosen, wanted, limits):
            if not (left := [name for name in wanted if name not in chosen]):
                return chosen
            name = left[0]
            options = range(high.get(name, self.sizes[name] - 1), low.get(name, 0) - 1, -1)
            for number in sorted(options, key=lambda number: number != stay.get(name)):
                needs = self.requires.get((name, number), {})
                more, taken = [*limits, *needs.items()], chosen | {name: number}
                fits = all(taken[other] in allowed for other, allowed in more if other in taken)
                if fits and (found := solve(taken, [*left, *needs], more)):
                    return found
            return None

        found = solve({}, [name for name in self.sizes if name not in self.indirect], [])
        return found and version_set(found)

    async def force(self, base, pins):
        return {**base, **pins}

    def fault(self, named):
        installed = dict.fromkeys(self.sizes, -1) | named
        return next((signature for signature, shows in self.faults if shows(installed)), None)

    async def run(self, versions, number):
        if (key_of(versions), number) not in self.runs:
            named = numbers(versions)
            rng = random.Random(f"{self.seed} {sorted(named.items())} {number}")
            signature = self.fault(named) if rng.random() < self.rate else None
            signature = "flaky" if rng.random() < self.noise else signature
            outcome = signature and Failure("check", signature)
            is_broken = self.uninstallable & named.items()
            self.runs[key_of(versions), number] = Untestable("no") if is_broken else outcome
        return self.runs[key_of(versions), number]

    def upgrade(self, start=None):
        async def search():
            trials = SetTrials(self.run)
            assert await trials.can_start(first, 30)
            return await newest_set(self, trials, first)

        first = version_set(start or {n: 0 for n in self.sizes if n not in self.indirect})
        return asyncio.run(search())


def three_breaks(seed, *, alike=False, packages=60, releases=8):
    """Two packages that break alone and a pair. Returns the world and its exact answers."""
    rng = random.Random(seed)
    sizes = {f"p{number:02}": releases for number in range(packages)}
    first = {name: rng.randrange(1, releases) for name in rng.sample(sorted(sizes), 4)}
    a, b, c, d = first
    faults = [
        (
            "failed" if alike else " ".join(names),
            lambda v, ns=names: all(v[n] >= first[n] for n in ns),
        )
        for names in ([a], [b], [c, d])
    ]
    rng.shuffle(faults)
    newest = dict.fromkeys(sizes, releases - 1)
    best = [name for name in (c, d) if first[name] == max(first[c], first[d])]
    exact = [newest | {name: first[name] - 1 for name in (a, b, one)} for one in best]
    return World(sizes, faults, seed=seed), exact
