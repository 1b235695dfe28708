"""Tells the user what was written, so that they know what they are about to send."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from rich.filesize import decimal

from matrix.config.steps import PACKAGE
from matrix.executor.task import is_judge
from matrix.formatting import describe, printable
from matrix.repro.case import Side
from matrix.repro.packing import Packer, Withheld


def export_listing(side: Side, folder: Path) -> Iterator[str]:
    """Yield the lines that say what `matrix export` wrote."""
    cell = side.cell
    yield printable(f"Wrote cell {cell['cell']} ({describe(cell['axes'])}) to {folder}:")
    yield from _contents(folder)
    if side.was_refused and is_judge(side.failures[0]["stage"]):
        yield f"Its status is {cell['status']}: {cell['stage']} has the outputs that failed."
    elif cell["status"] != "pass":
        yield f"Its status is {cell['status']}: no outputs are kept from {cell['stage']} on."


def repro_listing(packer: Packer) -> Iterator[str]:
    """Yield the lines that say what `matrix repro` packed and left out."""
    yield printable(f"Packed into {packer.folder}:")
    yield from _contents(packer.folder)
    if packer.withheld:
        yield "Left out:"
        yield from (printable(f"  {path}: {why}") for path, why in packer.withheld.items())
    if Withheld.DATA in packer.withheld.values():
        yield "--with-model packs models and data too."
    for path in packer.with_local_paths:
        yield printable(f"{path} itself names a path of this machine. Edit it before you send it.")
    first = f"Add {', '.join(packer.missing)}, then try" if packer.missing else "Try"
    yield printable(f"{first} it: python3 {shlex.quote(str(packer.folder / 'repro.py'))}")


def _contents(folder: Path) -> Iterator[str]:
    """Every file with its size; but one line for the sources of the built-in steps."""
    sizes: dict[str, int] = {}
    for path in sorted(path for path in folder.rglob("*") if not path.is_dir()):
        name = "".join(str(path.relative_to(folder)).partition(f"{PACKAGE}/")[:2])
        sizes[name] = sizes.get(name, 0) + path.lstat().st_size
    for name, size in sizes.items():
        yield printable(f"  {decimal(size):>10}  {name}")
