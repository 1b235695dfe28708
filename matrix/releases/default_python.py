"""The interpreter of a job that names none."""

from collections.abc import Iterable, Sequence

from packaging.requirements import Requirement

from matrix.releases.index import Index


def default_python(minors: Sequence[str], requirements: Iterable[str], index: Index) -> str:
    """The newest of the Pythons that can meet the most of these requirements."""
    wanted = [r for r in map(Requirement, set(requirements)) if not r.url]
    offers = [
        [releases[version] for version in reversed(list(r.specifier.filter(releases)))]
        for r in wanted
        for releases in [index.releases(r.name)]
    ]

    def met(python: str) -> int:
        return sum(any(release.file_for(python) for release in offer) for offer in offers)

    return max(reversed(minors), key=met)
