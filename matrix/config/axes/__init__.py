"""The kinds of axis. Each is a subclass of `AxisSpec` with a line in `KINDS`."""

import re
from pathlib import Path

from matrix.config.axes.conda import CondaAxis
from matrix.config.axes.listed import FoldersAxis, ImagesAxis, ParameterAxis, RequirementsAxis
from matrix.config.axes.packages import GitAxis, PackageAxis
from matrix.config.axes.reserved import DateAxis, PythonAxis
from matrix.config.job import AxisSpec
from matrix.config.schema import AxisTable
from matrix.errors import InputError

KINDS = (
    PythonAxis.parse,
    DateAxis.parse,
    ImagesAxis.parse,
    CondaAxis.parse,
    PackageAxis.parse,
    GitAxis.parse,
    RequirementsAxis.parse,
    FoldersAxis.parse,
    ParameterAxis.parse,
)
"""The parsers of an axis's table, tried in this order. Each returns its axis, or None."""


def axis_spec(name: str, table: AxisTable, folder: Path, place: str) -> AxisSpec:
    """The axis that a table of a job describes. Paths start from `folder`."""
    place = f'{place}, axis "{name}"'
    if not (table.versions or table.revisions or re.fullmatch(r"\w[\w.-]*", name)):
        raise InputError(f"{place}: a name may hold letters, digits, and _ . - between them.")
    return next(axis for parse in KINDS if (axis := parse(name, table, folder, place)))
