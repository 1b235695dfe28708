"""A search as a strip: the cells on a finding's line, with the boundary among them."""

from dataclasses import dataclass

from matrix.db import order
from matrix.db.read import Row
from matrix.report.files.contents import Contents

REACH = 12
"""How many values are shown on each side of the boundary."""


@dataclass(frozen=True, kw_only=True)
class Strip:
    tiles: dict[str, Row]
    """The cell at each value."""
    turns: dict[int, int]
    """For each cell that the search added, its place in the order of probing."""
    held: dict[str, str] | None
    """The other axes. None where cells do not record this one, as with the dates of a nightly."""
    left_out: int
    is_ordered: bool
    """False where the axis's order is not stored, and the tiles are in the order of probing."""


def strip(contents: Contents, finding: Row) -> Strip:
    line, held = _line(contents, finding)
    if ordered := _in_order(contents, finding["axis"], list(line)):
        low, high = sorted(ordered.index(finding[side]) for side in ("before", "after"))
        values = ordered[max(low - REACH, 0) : high + REACH + 1]
    else:
        values = sorted(line, key=lambda value: line[value]["cell"])
    probed = sorted(cell["cell"] for cell in line.values() if cell["origin"] != "sweep")
    return Strip(
        tiles={value: line[value] for value in values},
        turns={cell: turn for turn, cell in enumerate(probed, 1)},
        held=held,
        left_out=len(line) - len(values),
        is_ordered=bool(ordered),
    )


def _in_order(contents: Contents, axis: str, values: list[str]) -> list[str] | None:
    """The values of a line, whose first two are the finding's sides."""
    if len(values) == 2:
        return values
    is_parameter = axis in order.parameters(contents.db, [contents.run["id"]])
    if order.has_own_order(values, parameter=is_parameter):
        return sorted(values, key=order.version_key)
    swept = contents.run["axes"].get(axis, [])
    return sorted(values, key=swept.index) if set(values) <= set(swept) else None


def _line(contents: Contents, finding: Row) -> tuple[dict[str, Row], dict[str, str] | None]:
    """The cells that differ from the finding's sides in its axis alone, and what they share."""
    axis, by_id = finding["axis"], {cell["cell"]: cell for cell in contents.cells}
    line = {finding[side]: by_id[finding[f"{side}_cell"]] for side in ("before", "after")}
    # Between freeze files the whole line is probes, and its ends are the files themselves.
    has_probes = any(cell["origin"] == "probe" for cell in line.values())
    model = max(line.values(), key=lambda cell: axis in cell["axes"])
    held = {name: value for name, value in model["axes"].items() if name != axis}
    for cell in contents.cells:
        value = cell["axes"].get(axis)
        is_beside = cell["target"] == model["target"] and cell["axes"] == held | {axis: value}
        if is_beside and (has_probes or cell["origin"] != "probe"):
            line.setdefault(value, cell)
    return line, held if axis in model["axes"] else None
