"""What differs between the swept cells of two runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from rich.text import Text

from matrix.db.read import Row
from matrix.failures.status import Status
from matrix.formatting import count, describe, error_of, printable, tally
from matrix.report.tables import TextTable

SIDE = ("status", "stage", "signature")
SHOWN = 5
COLOURS = {"broke": "red", "fixed": "green", "changed": "yellow"}


class DifferenceKind(StrEnum):
    """How a cell differs between two runs."""

    BROKE = "broke"
    FIXED = "fixed"
    CHANGED = "changed"
    """From one failure to another, or to or from a status that is no evidence."""
    ADDED = "added"
    DROPPED = "dropped"


@dataclass(frozen=True)
class CellDifference:
    """A cell in two runs. One of them may lack it."""

    before: Row | None
    after: Row | None

    @property
    def cell(self) -> Row:
        """The later of the two."""
        return self.after or self.before or {}

    @property
    def kind(self) -> DifferenceKind:
        """How they differ, given that they do."""
        if not (self.before and self.after):
            return DifferenceKind.ADDED if self.after else DifferenceKind.DROPPED
        was, now = Status(self.before["status"]), Status(self.after["status"])
        if was is Status.PASS and now.is_failure:
            return DifferenceKind.BROKE
        is_fixed = was.is_failure and now is Status.PASS
        return DifferenceKind.FIXED if is_fixed else DifferenceKind.CHANGED

    @property
    def description(self) -> str:
        """Both outcomes in words."""
        return " -> ".join(_outcome(side) for side in (self.before, self.after) if side)


@dataclass(frozen=True)
class Comparison:
    """The differences between two runs, whose ids are `before` and `after`."""

    before: int
    after: int
    changes: list[CellDifference]
    unchanged: int

    @classmethod
    def of(cls, runs: tuple[int, int], cells: Sequence[Row], kept: Sequence[Row]) -> Self:
        """Compare the two runs' cells, but only those with a side among the `kept` ones."""
        old, new = (
            {_identity(c): c for c in cells if c["run"] == run and c["origin"] == "sweep"}
            for run in runs
        )
        wanted = set(map(_identity, kept))
        pairs = [CellDifference(old.get(key), new.get(key)) for key in new | old if key in wanted]
        changes = [pair for pair in pairs if _side(pair.before) != _side(pair.after)]
        changes.sort(key=lambda change: list(DifferenceKind).index(change.kind))
        return cls(*runs, changes, len(pairs) - len(changes))

    @property
    def groups(self) -> dict[tuple[DifferenceKind, str], list[Row]]:
        """The cells that changed alike."""
        groups: dict[tuple[DifferenceKind, str], list[Row]] = {}
        descriptions: dict[str, str] = {}
        for change in self.changes:
            outcomes = str([_side(change.before), _side(change.after)])
            description = descriptions.setdefault(outcomes, change.description)
            groups.setdefault((change.kind, description), []).append(change.cell)
        return groups

    @property
    def summary(self) -> str:
        """One line that counts each kind of change."""
        kinds = tally(change.kind for change in self.changes) or "nothing changed"
        return f"{kinds}; {count(self.unchanged, 'cell')} as before"

    def text(self) -> Iterator[Text]:
        """Yield the lines for the terminal."""
        for (kind, description), cells in self.groups.items():
            title = (f"{kind.upper():<8}", f"bold {COLOURS.get(kind, '')}")
            yield Text.assemble(title, f"{count(len(cells), 'cell')}: {printable(description)}")
            for cell in cells[:SHOWN]:
                place = printable(f"{cell['target']} {describe(cell['axes'])}")
                yield Text.assemble(f"{'':8}{place}", (f"  (cell {cell['cell']})", "dim"))
            if cells[SHOWN:]:
                yield Text(f"{'':8}and {len(cells) - SHOWN:,} more, which --csv lists")
            yield Text()
        yield Text(f"From run {self.before} to run {self.after}: {self.summary}.")

    def document(self) -> Row:
        """Return the JSON."""
        changes = [
            _head(change) | {"before": _shown(change.before), "after": _shown(change.after)}
            for change in self.changes
        ]
        runs = {"run": self.after, "compared_with": self.before}
        return runs | {"changes": changes, "unchanged": self.unchanged}

    def table(self) -> TextTable:
        """Return a row for each change, for CSV."""
        fields = {f"{s}.{name}": (s, name) for s in ("before", "after") for name in ("id", *SIDE)}
        rows = [
            row | {column: row[side] and row[side][name] for column, (side, name) in fields.items()}
            for row in self.document()["changes"]
        ]
        return TextTable.flattened(rows, ["change", "target", *fields])


def _identity(cell: Row) -> object:
    return cell["target"], frozenset(cell["axes"].items())


def _side(cell: Row | None) -> Row | None:
    return cell and {name: cell[name] for name in SIDE}


def _shown(cell: Row | None) -> Row | None:
    return cell and {"id": cell["cell"], **(_side(cell) or {})}


def _head(change: CellDifference) -> Row:
    return {"change": change.kind, "target": change.cell["target"], "axes": change.cell["axes"]}


def _outcome(cell: Row) -> str:
    if cell["signature"] is None:
        return str(cell["status"])
    return f"{cell['status']} at {cell['stage']} ({error_of(cell)})"
