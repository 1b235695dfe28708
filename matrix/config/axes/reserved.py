"""The axes whose names are reserved: `python` and `date`."""

from datetime import date, timedelta
from pathlib import Path
from typing import Self

from packaging.version import Version

from matrix.config.axes.values import selection_of
from matrix.config.job import Axis, AxisSpec
from matrix.config.schema import AxisTable
from matrix.envs import interpreters, versions
from matrix.envs.catalog import Catalog
from matrix.envs.lock import full_version
from matrix.errors import InputError

FIRST_DAY = date(2016, 12, 23)
"""The release of Python 3.6, before which there is nothing for matrix to run."""


class ReservedAxis(AxisSpec):
    """An axis that is named after its kind, and of which a flag gives one value."""

    flag = ""

    @classmethod
    def parse(cls, name: str, table: AxisTable, folder: Path, place: str) -> Self | None:
        if name.lower() != cls.kind:
            return None
        if not (given := table.versions or table.values):
            raise InputError(f"{place}: this name is reserved. Give it a list or a range.")
        return cls(name=cls.kind, selection=selection_of(given, place))

    def pin(self, value: str) -> str:
        return f"{self.flag} {value}"


class PythonAxis(ReservedAxis):
    """Interpreters: conda-forge's by version, or the user's by path."""

    kind, flag = "python", "--python"
    has_series = True

    def resolve(self, catalog: Catalog, place: str) -> Axis:
        def expand(term: str) -> dict[str, str]:
            if not versions.is_expression(term):
                return {term: catalog.python(term, place)}
            minors = [Version(minor) for minor in catalog.minors()]
            return {n: str(v) for n, v in versions.expand(term, minors, minors, place).items()}

        chosen = {n: v for term in self.swept_terms(place) for n, v in expand(term).items()}
        values = [*self.listed_beside_ends(lambda t: expand(t).values()), *chosen.values()]
        # Interpreters by path may be all that a machine without conda-forge has.
        if not all(map(interpreters.is_path, chosen.values())):
            swept = [Version(catalog.python_version(value)).minor for value in chosen.values()]
            between = [f"3.{minor}" for minor in range(min(swept) + 1, max(swept))]
            values += catalog.minors() if len(self.ends) == 1 else between
        order = {value: Version(full_version(catalog.python_version(value))) for value in values}
        return Axis(self, tuple(sorted(order, key=order.__getitem__)), chosen)


class DateAxis(ReservedAxis):
    """The days as of which environments are resolved."""

    kind, flag = "date", "--as-of"

    def resolve(self, catalog: Catalog, place: str) -> Axis:
        names = (name.strip() for term in self.ends or self.terms for name in term.split(".."))
        chosen = {name: _day(name, catalog.now.date(), place) for name in names}
        days = (catalog.now.date() - FIRST_DAY).days + 1
        return Axis(self, tuple(str(FIRST_DAY + timedelta(n)) for n in range(days)), chosen)


def _day(text: str, today: date, place: str) -> str:
    try:
        day = today if text in ("now", "today", "latest") else date.fromisoformat(text)
    except ValueError:
        raise InputError(f'{place}: "{text}" is no date. Write 2024-06-16, or now.') from None
    if not FIRST_DAY <= day <= today:
        raise InputError(f"{place}: give a date from {FIRST_DAY} to {today}, not {day}.")
    return str(day)
