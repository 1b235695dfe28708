"""`[[exclude]]` and `[[expect]]`: which cells an entry means."""

import re
from collections.abc import Mapping
from functools import cache

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from matrix.config.axes.values import OPERATORS
from matrix.config.job import AxisSpec, Pattern, find_axis
from matrix.envs.conda_specs import without_build
from matrix.errors import InputError, suggestion


def pattern(
    table: Mapping[str, list[str]],
    axes: Mapping[str, AxisSpec],
    place: str,
    *,
    expects: bool = False,
) -> Pattern:
    """Validate one `[[exclude]]` table, or with `expects` one `[[expect]]` table."""
    keys = dict(table)
    signature = "|".join(keys.pop("signature", ())) if expects else ""
    reason = "|".join(keys.pop("reason", ())) if expects else ""
    try:
        re.compile(signature)
    except re.error as error:
        raise InputError(f'{place}: "{signature}" is not a regular expression: {error}.') from None
    if not (keys or signature):
        raise InputError(f"{place}: it names no axis, and so would match every cell. Name one.")
    chosen = {}
    for key, values in keys.items():
        if not (axis := find_axis(key, axes)):
            raise InputError(f'{place}: there is no axis "{key}". {suggestion(key, axes)}')
        chosen[axis] = tuple(_term(value.strip(), axes[axis], place) for value in values)
    return Pattern(chosen, signature, reason)


def matches(entry: Pattern, values: Mapping[str, str]) -> bool:
    """Whether a cell's axis values fit the pattern."""
    return all(
        axis in values and any(_fits(values[axis], term) for term in terms)
        for axis, terms in entry.axes.items()
    )


def _term(value: str, axis: AxisSpec, place: str) -> str:
    """Validate a value or range of a pattern. A release such as `2.15` becomes its whole series."""
    if axis.has_series and re.fullmatch(r"\d+(\.\d+)?(\.\*)?", value):
        return f"=={value.removesuffix('.*')}.*"
    if value.startswith(OPERATORS):
        try:
            SpecifierSet(_dotted(value))
        except InvalidSpecifier:
            raise InputError(f'{place}: "{value}" is no range. Write one like ">=1,<2".') from None
    return value


@cache
def _fits(value: str, term: str) -> bool:
    if not term.startswith(OPERATORS):
        return term in (value, without_build(value)) if value[:1].isdigit() else value == term
    try:
        return SpecifierSet(_dotted(term)).contains(
            Version(_dotted(without_build(value))), prereleases=True
        )
    except InvalidVersion:
        return False


def _dotted(text: str) -> str:
    """Write dates with dots, so that they compare as versions do."""
    return re.sub(r"(\d{4})-(\d\d)-(\d\d)", r"\1.\2.\3", text)
