"""An axis as it was written, turned into its kind and its selection of values."""

import operator
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from matrix.config.formats.file import file_name
from matrix.config.job import AxisSpec, Kind
from matrix.config.requirements import parse, path_from
from matrix.config.schema import AxisTable
from matrix.envs.lock import pinned_version
from matrix.errors import InputError

RESERVED = {"python": Kind.PYTHON, "date": Kind.DATE}
EDGETPU_COMPILER = "edgetpu-compiler"
LIBEDGETPU = "libedgetpu"
CORAL_IMAGES = {EDGETPU_COMPILER: "edgetpu", LIBEDGETPU: "libedgetpu"}
EXPRESSION = re.compile(r"[<>=!~].*|all|latest(:.*)?|[^/]+\.\.[^/].*")
OPERATORS = tuple("<>=!~")
NUMBER = re.compile(r"(\d{4}-\d\d-\d\d|\d+(?:\.\d+)*(?:\.?(?:a|b|rc|dev|post)\d+)*)")


def axis_spec(name: str, table: AxisTable, folder: Path, place: str) -> AxisSpec:
    place = f'{place}, axis "{name}"'
    if kind := RESERVED.get(name.lower()):
        if not (given := table.versions or table.values):
            raise InputError(f"{place}: this name is reserved. Give it a list or a range.")
        return AxisSpec(name=name.lower(), kind=kind, selection=_selection(given, place))
    if table.versions and canonicalize_name(name) in CORAL_IMAGES:
        return _coral(canonicalize_name(name), _selection(table.versions, place), place)
    if table.versions or table.revisions:
        return _package(name, table, folder, place)
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f"{place}: a name may hold letters, digits, and _ . - between them.")
    if table.requirements:
        names = _distinct(canonicalize_name(parse(r, place).name) for r in table.requirements)
        selection = in_order(table.requirements)
        return AxisSpec(name=name, kind=Kind.REQUIREMENTS, selection=selection, packages=names)
    if table.folders:
        folders = {label: _folder(path, folder, place) for label, path in table.folders.items()}
        return AxisSpec(name=name, kind=Kind.FOLDERS, selection=in_order(folders), targets=folders)
    if table.images:
        images = table.images if isinstance(table.images, dict) else {i: i for i in table.images}
        return AxisSpec(name=name, kind=Kind.IMAGES, selection=in_order(images), targets=images)
    return AxisSpec(name=name, kind=Kind.PARAMETER, selection=_distinct(table.values or ()))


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
    typed = _distinct(labels)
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


def _package(name: str, table: AxisTable, folder: Path, place: str) -> AxisSpec:
    requirement = parse(table.package or name, place)
    if requirement.specifier or requirement.url:
        raise InputError(f'{place}: "{requirement}" is no package name. Give versions apart.')
    package = canonicalize_name(requirement.name)
    url = (table.git or "").removeprefix("git+")
    if url and "://" not in url:
        scp = re.fullmatch(r"([\w.-]+@[\w.-]+):(.*)", url)
        url = f"ssh://{scp[1]}/{scp[2]}" if scp else (folder / url).resolve().as_uri()
    return AxisSpec(
        name=name if table.package else package,
        kind=Kind.GIT if url else Kind.PACKAGE,
        selection=_selection(table.versions or table.revisions or [], place),
        packages=(package,),
        extras=tuple(sorted(requirement.extras)),
        url=url,
    )


def _coral(name: str, selection: str | tuple[str, ...], place: str) -> AxisSpec:
    """It is no Python package: each version is an image built from Google's apt repository."""
    if isinstance(selection, str) or any(map(EXPRESSION.fullmatch, selection)):
        raise InputError(f'{place}: list its versions, such as "16.0", or give folders or images.')
    images = {version: f"{CORAL_IMAGES[name]}:{version}" for version in selection}
    return AxisSpec(name=name, kind=Kind.IMAGES, selection=in_order(selection), targets=images)


def _selection(given: str | list[str], place: str) -> str | tuple[str, ...]:
    if isinstance(given, str):
        given = terms(given)
        if len(given) == 1 and EXPRESSION.fullmatch(given[0]):
            return given[0]
    if values := _distinct(value.strip() for value in given if value.strip()):
        for low, high in pairwise(values):
            if re.fullmatch(">[^,]*", low) and re.fullmatch("<[^,]*", high):
                raise InputError(f'{place}: write a range as one text, "{low},{high}".')
        return values
    raise InputError(f"{place}: it has no values. Give a list, a range, latest:N or all.")


def _folder(path: str, base: Path, place: str) -> str:
    folder = path_from(base, path)
    if not (os.access(folder, os.F_OK) and folder.is_dir()):  # `is_dir` raises for a long name.
        raise InputError(f'{place}: there is no folder "{path}". Paths start from {base}.')
    return str(folder.resolve())


def _distinct(values: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(values))
