"""The values of an axis as they are typed: lists, ranges, and labels that may have an order."""

import operator
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from matrix.config.formats.file import file_name
from matrix.envs.conda_specs import CondaSpec, is_conda
from matrix.envs.lock import pinned_version
from matrix.errors import InputError

EXPRESSION = re.compile(r"[<>=!~].*|all|latest(:.*)?|[^/]+\.\.[^/].*")
OPERATORS = tuple("<>=!~")
NUMBER = re.compile(r"(\d{4}-\d\d-\d\d|\d+(?:\.\d+)*(?:\.?(?:a|b|rc|dev|post)\d+)*)")


def terms(text: str) -> list[str]:
    """The values and expressions between commas. Comparisons that follow each other are a range."""
    found: list[str] = []
    for term in filter(None, map(str.strip, text.split(","))):
        if found and term.startswith(OPERATORS) and found[-1].startswith(OPERATORS):
            found[-1] += f",{term}"
        else:
            found.append(term)
    return found


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Oldest first where the labels tell their order, and otherwise as they were typed."""
    typed = distinct(labels)
    return sorted_labels(typed) or typed


def sorted_labels(labels: Sequence[str]) -> tuple[str, ...]:
    """Oldest first, or nothing if the labels do not tell their order.

    They do if they are versions or pin one package, or if they differ only in numbers or dates
    that all rise together, as `cuda11.8-cudnn8` and `cuda12.4-cudnn9` do.
    """
    named = [named_version(label) for label in labels]
    if None not in named and len({pair[0] for pair in named if pair}) == 1:
        return tuple(sorted(labels, key=lambda label: named_version(label) or ()))
    parts = {label: NUMBER.split(label) for label in labels}
    if len({tuple(pieces[::2]) for pieces in parts.values()}) > 1:
        return ()
    try:
        numbers = {n: [Version(p.replace("-", ".")) for p in parts[n][1::2]] for n in labels}
    except InvalidVersion:
        return ()
    order = sorted(labels, key=numbers.__getitem__)
    agree = all(all(map(operator.le, numbers[a], numbers[b])) for a, b in pairwise(order))
    return tuple(order) if agree else ()


def named_version(label: str) -> tuple[str, Version] | None:
    """The package and version of a pin or a wheel's URL. A bare version has no package."""
    with suppress(ValueError):
        return "", Version(label)
    with suppress(ValueError):
        if is_conda(label):
            return (spec := CondaSpec.parse(label)).package, Version(spec.pinned or "")
        requirement = Requirement(label)
        if requirement.url:
            return parse_wheel_filename(file_name(requirement.url))[:2]
        return canonicalize_name(requirement.name), Version(pinned_version(requirement) or "")
    return None


def find_label(given: str, labels: Sequence[str]) -> str | None:
    """The label that is meant: itself, the only one of that version, or `latest` for the last."""
    if given in labels:
        return given
    if given == "latest":
        return next(reversed(sorted_labels(labels)), None)
    wanted = named_version(given)
    same = [
        label
        for label in labels
        if wanted and (found := named_version(label)) and wanted in (found, ("", found[1]))
    ]
    return same[0] if len(same) == 1 else None


def selection_of(given: str | list[str], place: str) -> str | tuple[str, ...]:
    """One expression, such as a range, or else the values and expressions of a list."""
    if isinstance(given, str):
        given = terms(given)
        if len(given) == 1 and EXPRESSION.fullmatch(given[0]):
            return given[0]
    if values := distinct(value.strip() for value in given if value.strip()):
        for low, high in pairwise(values):
            if re.fullmatch(">[^,]*", low) and re.fullmatch("<[^,]*", high):
                raise InputError(f'{place}: write a range as one text, "{low},{high}".')
        return values
    raise InputError(f"{place}: it has no values. Give a list, a range, latest:N or all.")


def distinct(values: Iterable[str]) -> tuple[str, ...]:
    """Each value once, in the order given."""
    return tuple(dict.fromkeys(values))
