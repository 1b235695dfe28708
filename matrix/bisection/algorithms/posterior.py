"""How likely each tested position is to have one fault, given how often the fault showed there.

The model: along a line, a position either has the fault or not, and this flips rarely. Where it
has the fault, a run shows it at one unknown rate. The posterior is exact: forward-backward over
the tested positions for each rate of a grid, so it costs positions times rates.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from math import exp, log
from typing import NamedTuple

RATES = {0.999: 0.6, 0.85: 0.09, 0.65: 0.14, 0.45: 0.08, 0.27: 0.08, 0.1: 0.01}
"""The prior over how often a faulty position shows it."""
STRAY = 0.001
"""How often a sound position shows it all the same."""
FLIPS = 0.1
"""Flips expected along a line: few, so that one boundary is a likelier story than several."""
CAUTION = 8
"""A line with no flip at all is discounted by span / (span + CAUTION), since a search starts from
a disagreement. On a short line it stays likely: there a few lucky runs must not prove a flip."""


class Tally(NamedTuple):
    """How many runs at a position showed the fault, and how many did not."""

    position: int
    hits: int
    misses: int


@dataclass(frozen=True)
class Posterior:
    """The probabilities of where a fault is, and its expected rate."""

    faulty: tuple[float, ...]
    """For each tally."""
    flips: tuple[float, ...]
    """For each gap between two tallies: that the faulty side is the one believed, and it alone."""
    uniform: float
    """That there is no flip at all."""
    rate: float


@lru_cache(maxsize=1 << 16)
def posterior_of(tallies: tuple[Tally, ...]) -> Posterior:
    """The posterior for two or more tallies, in order of position."""
    span = tallies[-1].position - tallies[0].position
    chances = [FLIPS * (b.position - a.position) / span for a, b in pairwise(tallies)]
    discount = span / (span + CAUTION)
    fits = {rate: _fit(tallies, chances, rate, discount) for rate in RATES}
    best = max(fit.evidence for fit in fits.values())
    weights = {rate: RATES[rate] * exp(fit.evidence - best) for rate, fit in fits.items()}
    total = sum(weights.values())
    mixture = [(weights[rate] / total, fit) for rate, fit in fits.items()]
    faulty = tuple(sum(w * fit.faulty[i] for w, fit in mixture) for i in range(len(tallies)))
    return Posterior(
        faulty=faulty,
        flips=tuple(
            sum(w * fit.flips[i][faulty[i + 1] > faulty[i]] for w, fit in mixture)
            for i in range(len(chances))
        ),
        uniform=sum(w * fit.uniform for w, fit in mixture),
        rate=sum(rate * weight for rate, weight in weights.items()) / total,
    )


class _Fit(NamedTuple):
    """The posterior under one rate, with the log likelihood of that rate as `evidence`."""

    evidence: float
    faulty: list[float]
    flips: list[tuple[float, float]]
    """Falling and rising."""
    uniform: float


def _fit(tallies: tuple[Tally, ...], chances: list[float], rate: float, discount: float) -> _Fit:
    logs = [[t.hits * log(p) + t.misses * log(1 - p) for p in (STRAY, rate)] for t in tallies]
    shows = [(exp(pair[0] - max(pair)), exp(pair[1] - max(pair))) for pair in logs]
    evidence = sum(map(max, logs))
    forward, scales = [], []
    sound = faulty = 0.5
    for (if_sound, if_faulty), chance in zip(shows, [0.0, *chances], strict=True):
        moved = chance * (sound - faulty)
        sound, faulty = (sound - moved) * if_sound, (faulty + moved) * if_faulty
        scale = sound + faulty
        sound, faulty, evidence = sound / scale, faulty / scale, evidence + log(scale)
        forward.append((sound, faulty))
        scales.append(scale)
    marginals, flips = [faulty], []
    sound = faulty = 1.0
    for i in reversed(range(len(chances))):
        sound = sound * shows[i + 1][0] / scales[i + 1]
        faulty = faulty * shows[i + 1][1] / scales[i + 1]
        flips.append((forward[i][1] * chances[i] * sound, forward[i][0] * chances[i] * faulty))
        moved = chances[i] * (sound - faulty)
        sound, faulty = sound - moved, faulty + moved
        marginals.append(forward[i][1] * faulty)
    steady = log(0.5) + sum(log(1 - chance) for chance in chances) - evidence
    all_sound, all_faulty = (exp(steady + sum(pair[state] for pair in logs)) for state in (0, 1))
    kept = 1 - discount * (all_sound + all_faulty)
    return _Fit(
        evidence=evidence + log(kept),
        faulty=[(chance - discount * all_faulty) / kept for chance in reversed(marginals)],
        flips=[(falling / kept, rising / kept) for falling, rising in reversed(flips)],
        uniform=(1 - discount) * (all_sound + all_faulty) / kept,
    )
