"""Axes whose values the job lists itself: requirements, folders, images and parameters."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from packaging.utils import canonicalize_name

from matrix.config.axes.values import EXPRESSION, distinct, find_label, in_order, selection_of
from matrix.config.job import Axis, AxisSpec
from matrix.config.requirements import parse, parse_conda, path_from
from matrix.config.schema import AxisTable
from matrix.envs.catalog import Catalog
from matrix.envs.conda_specs import is_conda
from matrix.errors import InputError, suggestion

EDGETPU_COMPILER = "edgetpu-compiler"
LIBEDGETPU = "libedgetpu"
CORAL_IMAGES = {EDGETPU_COMPILER: "edgetpu", LIBEDGETPU: "libedgetpu"}


class ListedAxis(AxisSpec):
    """An axis that has no values but those that were written."""

    def resolve(self, catalog: Catalog, place: str) -> Axis:
        # An end may be any value of a parameter.
        values = distinct([*self.selection, *(() if self.is_ordered else self.ends)])
        chosen = {}
        for name in self.ends or values:
            if (value := find_label(name, values)) is None:
                raise InputError(f'{place}: it has no value "{name}". {suggestion(name, values)}')
            chosen[name] = value
        return Axis(self, values, chosen)


class RequirementsAxis(ListedAxis):
    """Alternative requirements, which may be of different packages."""

    kind = "requirements"
    installs = True

    @classmethod
    def parse(cls, name: str, table: AxisTable, folder: Path, place: str) -> Self | None:
        if not table.requirements:
            return None
        names = distinct(
            parse_conda(line, place).package if is_conda(line) else parse(line, place).name
            for line in table.requirements
        )
        return cls(name=name, selection=in_order(table.requirements), packages=names)

    def requirement(self, value: str, extras: Sequence[str] = ()) -> str:
        return value


class FoldersAxis(ListedAxis):
    """Folders of tools, each of which is put on PATH."""

    kind = "folders"

    @classmethod
    def parse(cls, name: str, table: AxisTable, folder: Path, place: str) -> Self | None:
        if not table.folders:
            return None
        folders = {label: _folder(path, folder, place) for label, path in table.folders.items()}
        return cls(name=name, selection=in_order(folders), targets=folders)


class ImagesAxis(ListedAxis):
    """Container images: the user's own, or one for each version of Coral's tools."""

    kind = "images"

    @classmethod
    def parse(cls, name: str, table: AxisTable, folder: Path, place: str) -> Self | None:
        if table.versions and (tool := canonicalize_name(name)) in CORAL_IMAGES:
            listed = selection_of(table.versions, place)
            if isinstance(listed, str) or any(map(EXPRESSION.fullmatch, listed)):
                raise InputError(
                    f'{place}: list its versions, such as "16.0", or give folders or images.'
                )
            images = {version: f"{CORAL_IMAGES[tool]}:{version}" for version in listed}
            return cls(name=tool, selection=in_order(images), targets=images)
        if not table.images:
            return None
        images = table.images if isinstance(table.images, dict) else {i: i for i in table.images}
        return cls(name=name, selection=in_order(images), targets=images)


class ParameterAxis(ListedAxis):
    """Values for a stage's `{name}`."""

    kind = "parameter"
    is_ordered = False

    @classmethod
    def parse(cls, name: str, table: AxisTable, folder: Path, place: str) -> Self | None:
        return cls(name=name, selection=distinct(table.values)) if table.values else None


def _folder(path: str, base: Path, place: str) -> str:
    folder = path_from(base, path)
    if not (os.access(folder, os.F_OK) and folder.is_dir()):  # `is_dir` raises for a long name.
        raise InputError(f'{place}: there is no folder "{path}". Paths start from {base}.')
    return str(folder.resolve())
