"""Which operators or functions differ in cost between two sides, clear of the noise. Pure."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import Self, TypeVar

from matrix.bisection.algorithms.ratios import MARGIN, MetricRatio, MetricVerdict, compare_pairs
from matrix.db.read import Row
from matrix.steps.instruments.names import WAITING

RISK = 0.01
"""For each operator or function. It is below a metric's, since several are looked at."""
LEAST_SHARE = 0.1
MOST_SUSPECTS, MOST_NODES = 8, 20
MOSTLY = 0.7
"""The part of a function's growth that must come from one caller, for that caller to be named."""
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What one attempt spent, by operator type or by function."""

    costs: Mapping[str, float]
    runs: int = 1
    """How often its models ran. An operator's cost is for one run."""
    nodes: Mapping[tuple[str, str, int], float] = field(default_factory=dict)
    """The cost of each source node, by its operator, name and position."""
    kernels: Mapping[tuple[str, str], int] = field(default_factory=dict)
    """How many kernels ran, by operator and provider."""
    calls: Mapping[tuple[str, str], float] = field(default_factory=dict)
    """The whole cost of the calls from one function to another."""
    counts: Mapping[tuple[str, str], float] = field(default_factory=dict)
    code: Mapping[str, int] = field(default_factory=dict)
    """A checksum of each function."""

    @classmethod
    def of_operators(cls, sessions: Sequence[Row]) -> Self:
        """From what the profilers of models recorded. Each model counts by its number of runs."""
        runs = sum(session["runs"] for session in sessions)
        costs, nodes = (
            defaultdict[str, float](float),
            defaultdict[tuple[str, str, int], float](float),
        )
        kernels = Counter[tuple[str, str]]()
        for session in sessions:
            kernels |= Counter((kernel[0], kernel[1]) for kernel in session["kernels"])
            for operator, _, ms, *source in session["kernels"]:
                costs[operator] += ms * session["runs"] / runs
                if source:
                    nodes[operator, source[0], source[1]] += ms * session["runs"] / runs
        return cls(costs=dict(costs), runs=runs, nodes=dict(nodes), kernels=dict(kernels))

    @classmethod
    def of_functions(cls, threads: Sequence[Row], *, with_imports: bool) -> Self:
        """From what the profiler of functions recorded in each thread and process."""
        costs, calls = defaultdict[str, float](float), defaultdict[tuple[str, str], float](float)
        counts = defaultdict[tuple[str, str], float](float)
        for thread in threads:
            for name, cost in thread["own"].items():
                if with_imports or name not in thread["imported"]:
                    costs[name] += cost
            for caller, function, number, cost in thread["calls"]:
                calls[caller, function] += cost
                counts[caller, function] += number
        code = {name: checksum for thread in threads for name, checksum in thread["code"].items()}
        return cls(costs=dict(costs), calls=dict(calls), counts=dict(counts), code=code)


Round = tuple[Profile, Profile]


@dataclass(frozen=True)
class CostComparison:
    """The rounds so far, in each of which both sides were profiled once."""

    rounds: Sequence[Round]
    sign: int
    """1 to look for what costs more on the second side, and -1 for what costs less."""
    least: float = 0
    """A smaller difference explains too little of the finding."""

    @cached_property
    def total(self) -> MetricRatio:
        """Of all operators or functions together."""
        return _ratio([(sum(a.values()), sum(b.values())) for a, b in self._costs])

    @property
    def is_settled(self) -> bool:
        """Whether more rounds would hardly change what stands out."""
        large = self._large(self.sign)
        if any(self._ratios[name].verdict is MetricVerdict.UNCLEAR for name in large):
            return False
        return bool(large) or self.total.interval is not None

    def clear(self, sign: int) -> list[str]:
        """The names whose cost went this way, by much and beyond doubt, the largest first."""
        wanted = MetricVerdict.HIGHER if sign > 0 else MetricVerdict.LOWER
        return [name for name in self._large(sign) if self._ratios[name].verdict is wanted]

    def difference(self, names: Iterable[str]) -> float:
        """By how much these cost more on the second side."""
        return sum(self._ratios[name].value - self._ratios[name].baseline for name in names)

    def operators(self, sign: int) -> list[Row]:
        """The operators that are `clear`, each with the nodes that account for it."""
        rows = []
        for name in self.clear(sign):
            nodes = self._medians(lambda profile: profile.nodes)
            moved = {key: sign * (b - a) for key, (a, b) in nodes.items() if key[0] == name}
            largest = sorted(moved, key=lambda key: -moved[key])[:MOST_NODES]
            kept = [key for key in largest if moved[key] > LEAST_SHARE * moved[largest[0]]]
            ratio = self._ratios[name]
            rows.append(
                self._row("operator", name, (ratio.baseline, ratio.value), [name])
                | {"nodes": [key[1] for key in kept], "indexes": [key[2] for key in kept]}
            )
        return rows

    def functions(self, sign: int) -> list[Row]:
        """The functions that are `clear`. A helper gives way to a caller that is at fault."""
        charged = defaultdict(list)
        for name in self.clear(sign):
            charged[self._responsible(name, sign)].append(name)
        rows = []
        for name, spenders in charged.items():
            own = self._ratios.get(name)
            sides = (own.baseline, own.value) if own else (0, 0)
            if spenders != [name]:
                called = [pair for key, pair in self._calls.items() if key[0] == name]
                sides = (sides[0] + sum(a for a, _ in called), sides[1] + sum(b for _, b in called))
            through = [spender for spender in spenders if spender != name]
            rows.append(self._row("function", name, sides, spenders) | {"through": through})
        return sorted(rows, key=lambda row: -abs(row["share"]))

    def kernels(self) -> list[Row]:
        """The operators of which the two sides run other numbers, or on other providers."""
        counts = self._medians(lambda profile: profile.kernels)
        return [
            {"operator": operator, "provider": provider or None, "before": int(a), "after": int(b)}
            for (operator, provider), (a, b) in sorted(counts.items())
            if a != b
        ]

    @cached_property
    def _costs(self) -> list[tuple[Mapping[str, float], Mapping[str, float]]]:
        """A wait is left out if the work that was waited for is among the costs."""
        moved = {n: self.sign * (b - a) for n, (a, b) in self._medians(lambda p: p.costs).items()}
        waits = [difference for name, difference in moved.items() if name.endswith(WAITING)]
        work = sum(max(0, d) for name, d in moved.items() if not name.endswith(WAITING))
        has_waits = max(waits, default=0) > 2 * work

        def merged(profile: Profile) -> Mapping[str, float]:
            costs = defaultdict[str, float](float)
            for name, cost in profile.costs.items():
                if has_waits or not name.endswith(WAITING):
                    costs[name.removesuffix(WAITING)] += cost
            return costs

        return [(merged(a), merged(b)) for a, b in self.rounds]

    @cached_property
    def _ratios(self) -> dict[str, MetricRatio]:
        names = sorted({name for both in self._costs for costs in both for name in costs})
        return {n: _ratio([(a.get(n, 0), b.get(n, 0)) for a, b in self._costs]) for n in names}

    @cached_property
    def _whole(self) -> float:
        """All that went the way in question. What went the other way does not shrink it."""
        return sum(max(0, self.sign * self.difference([name])) for name in self._ratios)

    def _large(self, sign: int) -> list[str]:
        level = max(abs(self.total.baseline), abs(self.total.value))
        least = max(LEAST_SHARE * self._whole, LEAST_SHARE * MARGIN * level, self.least)
        moved = {name: sign * self.difference([name]) for name in self._ratios}
        large = sorted((name for name in moved if moved[name] > least), key=lambda n: -moved[n])
        return large[:MOST_SUSPECTS]

    def _row(self, kind: str, name: str, sides: tuple[float, float], spenders: list[str]) -> Row:
        share = self.sign * self.difference(spenders) / (self._whole or 1)
        before, after = (float(f"{cost:.4g}") for cost in sides)
        facts = {"before": before, "after": after, "share": round(share, 3)}
        return {"kind": kind, "name": name, "nodes": [], **facts}

    def _medians(
        self, read: Callable[[Profile], Mapping[Key, float]]
    ) -> dict[Key, tuple[float, float]]:
        first, second = ([read(both[side]) for both in self.rounds] for side in (0, 1))
        keys = dict.fromkeys(key for one in (*first, *second) for key in one)
        return {
            key: (median(a.get(key, 0) for a in first), median(b.get(key, 0) for b in second))
            for key in keys
        }

    @cached_property
    def _calls(self) -> dict[tuple[str, str], tuple[float, float]]:
        return self._medians(lambda profile: profile.calls)

    def _responsible(self, name: str, sign: int) -> str:
        """The function, or the nearest caller that there is evidence against.

        A function whose code is unchanged is cleared if nearly all of its growth comes from one
        caller, and that caller has changed, or calls it more often, or is one of several.
        """
        counts = self._medians(lambda profile: profile.counts)
        path, found = [name], name
        while self._is_unchanged(name):
            calls = {key[0]: pair for key, pair in self._calls.items() if key[1] == name}
            growth = {caller: sign * (b - a) for caller, (a, b) in calls.items()}
            caller = max(growth, key=growth.__getitem__, default=name)
            if caller in path or growth[caller] < MOSTLY * sum(max(0, g) for g in growth.values()):
                break
            fewer, more = counts[caller, name][::sign]
            was, now = ({c: pair[::sign][side] for c, pair in calls.items()} for side in (0, 1))
            others = [sum(costs.values()) - costs[caller] for costs in (was, now)]
            is_singled_out = 0 < others[1] * was[caller] * 2 < others[0] * now[caller]
            if more >= 1.5 * fewer or is_singled_out or not self._is_unchanged(caller):
                found = caller
            path.append(name := caller)
        return found

    def _is_unchanged(self, name: str) -> bool:
        first, second = (profile.code.get(name) for profile in self.rounds[0])
        return first == second


def _ratio(pairs: Sequence[tuple[float, float]]) -> MetricRatio:
    return compare_pairs(pairs, floor=MARGIN, risk=RISK)
