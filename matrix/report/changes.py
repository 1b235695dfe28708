"""How the locks of a finding's two cells differ, and what is known of the releases in question."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date

from matrix.db.read import Row
from matrix.records import Difference
from matrix.words import short


@dataclass(frozen=True)
class News:
    dates: Mapping[tuple[str, str], date] = field(default_factory=dict)
    """When each package and version was released."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """The address of each package's release notes."""

    def dated(self, package: str, version: str | None) -> str:
        day = self.dates.get((package, version or ""))
        return short(version or "absent") + f" ({day})" * bool(day)


def differences(before: Row, after: Row) -> list[Difference]:
    """Between two cells, in the stages that both have. The interpreter is the package `python`."""
    found = []
    for stages in zip(before["stages"], after["stages"], strict=False):
        one, other = ({"python": stage["python"], **stage["packages"]} for stage in stages)
        found += [
            Difference(stages[0]["stage"], name, one.get(name), other.get(name))
            for name in sorted({*one, *other})
            if one.get(name) != other.get(name)
        ]
    return found


def is_cause(difference: Difference, finding: Row) -> bool:
    place = (difference.stage, difference.package)
    return any((item["stage"], item["package"]) == place for item in finding["cause"])
