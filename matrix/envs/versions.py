"""Which releases a selection means: a list, a range, `latest:N` or `all`."""

import re
from bisect import bisect
from collections.abc import Sequence

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from matrix.errors import InputError


def named(text: str, regular: Sequence[Version], every: Sequence[Version], place: str) -> Version:
    """The release of this name or, where there is none, the newest of this series."""
    try:
        version = Version(text.removesuffix(".*"))
    except InvalidVersion:
        raise InputError(
            f'{place}: "{text}" is no version. Give a list, a range, latest:N or all.'
        ) from None
    exact = [v for v in every if str(v) == text]
    is_series = str(version) == version.base_version and len(version.release) < 3
    prefix = version.release
    series = [v for v in regular if is_series and v.release[: len(prefix)] == prefix]
    if found := exact or series or [v for v in every if v == version]:
        return found[-1]
    raise no_release(str(version), regular or every, place)


def no_release(version: str, releases: Sequence[Version], place: str) -> InputError:
    """The error for a version that does not exist, with the nearest that do."""
    at = bisect(releases, Version(version))
    nearest = ", ".join(map(str, releases[max(at - 1, 0) : at + 1]))
    return InputError(f"{place}: there is no release {version}. Nearest: {nearest}.")


def select(
    expression: str, regular: Sequence[Version], every: Sequence[Version], place: str
) -> list[Version]:
    """The releases that a range, `latest:N` or `all` means. `regular` ones count by default."""
    if expression == "all":
        chosen = list(regular)
    elif expression.startswith("latest"):
        if not (count := re.fullmatch(r"latest(?::([1-9]\d*))?", expression)):
            raise InputError(f'{place}: in "{expression}", write a count, such as latest:3.')
        chosen = _newest_of_each_series(regular)[-int(count[1] or 1) :]
    else:
        wanted = _range(expression, place)
        pins = {s.version for s in wanted if s.operator in ("==", "===")}
        candidates = sorted({*regular, *(v for v in every if str(v) in pins)})
        inside = [v for v in candidates if wanted.contains(v, prereleases=True)]
        chosen = sorted({*inside[:1], *_newest_of_each_series(inside)})
    if chosen:
        return chosen
    hint = " Pre-releases and yanked ones count with --pre." * (len(every) > len(regular))
    raise InputError(
        f'{place}: no release is in "{expression}". They run from {every[0]} to {every[-1]}.{hint}'
    )


def expand(
    term: str, regular: Sequence[Version], every: Sequence[Version], place: str
) -> dict[str, Version]:
    """The releases that one term of a list means. One alone keeps the term as its name."""
    if not is_expression(term):
        return {term: named(term, regular, every, place)}
    found = select(term, regular, every, place)
    return {term: found[0]} if len(found) == 1 else {str(version): version for version in found}


def is_expression(term: str) -> bool:
    """Whether a term is a range, `latest`, `latest:N` or `all`, and not a value's own name."""
    return bool(re.fullmatch(r"[<>=!~].*|all|latest(:.*)?", term))


def _range(expression: str, place: str) -> SpecifierSet:
    try:
        return SpecifierSet(expression)
    except InvalidSpecifier:
        raise InputError(f'{place}: "{expression}" is no range. Write one like ">=1,<2".') from None


def _newest_of_each_series(versions: Sequence[Version]) -> list[Version]:
    return list({(v.epoch, v.major, v.minor): v for v in versions}.values())
