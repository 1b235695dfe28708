"""The order of an axis's values, which the database holds as plain text."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from packaging.version import InvalidVersion, Version

from matrix.db.database import Database
from matrix.db.read import Row

ABSENT = "absent"
"""The value of a package that one of two freeze files lacks."""


@lru_cache(maxsize=1 << 16)
def version_key(text: str) -> tuple[bool, Version | str]:
    """A sort key with 1.9 before 1.10. What is no version comes first, in the order of its text."""
    version, _, build = text.partition("=")
    try:
        if build:  # conda's builds of one version come in the order of their numbers.
            number = next(filter(str.isdecimal, reversed(build.split("_"))), "0")
            return True, Version(f"{version}+{number}.{build.replace('*', 'x')}")
        return True, Version(text)
    except InvalidVersion:
        return False, text


def is_version(text: str) -> bool:
    """Whether the text is a PEP 440 version."""
    return version_key(text)[0]


def is_number(text: str) -> bool:
    """Whether the text is a decimal number."""
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text))


def are_versions(values: Collection[str], *, parameter: bool) -> bool:
    """Whether the values order as versions. A parameter's do only if whole, since 0.25 < 0.5."""
    if parameter:
        return all(value.isdigit() for value in values)
    return any(map(is_version, values))


def parameters(db: Database, runs: Sequence[int]) -> set[str]:
    """The names of the parameter axes in these runs."""
    query = """
        SELECT DISTINCT axis.key FROM runs, json_each(spec, '$.axes') axis
        WHERE runs.id IN (SELECT value FROM json_each(?))
          AND json_extract(axis.value, '$.kind') = 'parameter'
    """
    return {name for (name,) in db.execute(query, [json.dumps(runs)])}


def has_own_order(values: Collection[str], *, parameter: bool) -> bool:
    """Whether the text alone tells the order, as it does for versions and dates."""
    are_dates = all(re.fullmatch(r"\d{4}-\d\d-\d\d", value) for value in values)
    return not parameter and (are_dates or all(is_version(v) or v == ABSENT for v in values))


def axis_values(db: Database, run: Row, cells: Iterable[Row]) -> dict[str, list[str]]:
    """Each axis with the values that were swept or that these cells have, in order.

    A run stores the order of its swept values only. Commits that a search added come after them.
    """
    seen = {name: dict.fromkeys(values) for name, values in run["axes"].items()}
    for cell in cells:
        for name, value in cell["axes"].items():
            seen.setdefault(name, {}).setdefault(value)
    listed = parameters(db, [run["id"]])
    ordered = {name for name in seen if has_own_order(seen[name], parameter=name in listed)}
    return {n: sorted(seen[n], key=version_key) if n in ordered else list(seen[n]) for n in seen}
