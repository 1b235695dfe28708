"""The commands that hand a finding or a cell on."""

from typing import Annotated

import typer

from matrix.errors import InputError
from matrix.spec.options import DEFAULT_DB, Database

commands = typer.Typer()


@commands.command()
def show(
    finding: Annotated[int | None, typer.Argument(help="A finding's id.")] = None,
    cell: Annotated[int | None, typer.Option(metavar="ID", help="A cell instead.")] = None,
    db: Database = DEFAULT_DB,
) -> None:
    """Print a finding with its evidence, or a cell with its locks and logs.

    matrix show 3

    matrix show --cell 31
    """
    from matrix.db.schema import open_database
    from matrix.report import terminal

    if (finding is None) == (cell is None):
        raise InputError("give a finding's id, or --cell ID. `matrix results` lists them.")
    with open_database(db) as database:
        report = terminal.finding_report if cell is None else terminal.cell_report
        terminal.show(report(database, finding or cell or 0))
