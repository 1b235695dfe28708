"""An axis as it was written, turned into its kind and its selection of values."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from packaging.utils import canonicalize_name

from matrix.errors import InputError
from matrix.spec.job import AxisSpec, Kind
from matrix.spec.requirements import parse, path_from
from matrix.spec.schema import AxisTable

RESERVED = {"python": Kind.PYTHON, "date": Kind.DATE}
EDGETPU_COMPILER = "edgetpu-compiler"
LIBEDGETPU = "libedgetpu"
CORAL_IMAGES = {EDGETPU_COMPILER: "edgetpu", LIBEDGETPU: "libedgetpu"}
EXPRESSION = re.compile(r"[<>=!~].*|all|latest(:.*)?|[^/]+\.\.[^/].*")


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
        selection = _distinct(table.requirements)
        return AxisSpec(name=name, kind=Kind.REQUIREMENTS, selection=selection, packages=names)
    if table.folders:
        folders = {label: _folder(path, folder, place) for label, path in table.folders.items()}
        return AxisSpec(name=name, kind=Kind.FOLDERS, selection=tuple(folders), targets=folders)
    if table.images:
        images = table.images if isinstance(table.images, dict) else {i: i for i in table.images}
        return AxisSpec(name=name, kind=Kind.IMAGES, selection=tuple(images), targets=images)
    return AxisSpec(name=name, kind=Kind.PARAMETER, selection=_distinct(table.values or ()))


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
    if isinstance(selection, str):
        raise InputError(f'{place}: list its versions, such as "16.0", or give folders or images.')
    images = {version: f"{CORAL_IMAGES[name]}:{version}" for version in selection}
    return AxisSpec(name=name, kind=Kind.IMAGES, selection=selection, targets=images)


def _selection(given: str | list[str], place: str) -> str | tuple[str, ...]:
    if isinstance(given, str):
        if EXPRESSION.fullmatch(given.strip()):
            return given.strip()
        given = given.split(",")
    if values := _distinct(value.strip() for value in given if value.strip()):
        return values
    raise InputError(f"{place}: it has no values. Give a list, a range, latest:N or all.")


def _folder(path: str, base: Path, place: str) -> str:
    folder = path_from(base, path)
    if not (os.access(folder, os.F_OK) and folder.is_dir()):  # `is_dir` raises for a long name.
        raise InputError(f'{place}: there is no folder "{path}". Paths start from {base}.')
    return str(folder.resolve())


def _distinct(values: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(values))
