"""The interpreter of a job that names none."""

from collections.abc import Iterable, Sequence
from datetime import date

from packaging.requirements import Requirement

from matrix.releases.index import Index, Release


def default_python(minors: Sequence[str], requirements: Iterable[str], index: Index) -> str:
    """The newest of the Pythons that can meet the most of these requirements."""
    offers = _offers(requirements, index)
    return max(reversed(minors), key=lambda python: sum(_can_meet(python, o) for o in offers))


def established(minors: Sequence[str], day: date) -> Sequence[str]:
    """Those that had wheels by then. Python 3.N comes in October of 2011 + N, and they by April."""
    return [m for m in minors if date(2012 + int(m.split(".")[1]), 4, 1) <= day] or minors[:1]


def meets_all(python: str, requirements: Iterable[str], index: Index) -> bool:
    return all(_can_meet(python, offer) for offer in _offers(requirements, index))


def _offers(requirements: Iterable[str], index: Index) -> list[list[Release]]:
    """For each requirement, the releases that fit it, newest first."""
    wanted = [r for r in map(Requirement, set(requirements)) if not r.url]
    return [
        [releases[version] for version in reversed(list(r.specifier.filter(releases)))]
        for r in wanted
        for releases in [index.releases(r.name)]
    ]


def _can_meet(python: str, offer: Iterable[Release]) -> bool:
    return any(release.file_for(python) for release in offer)
