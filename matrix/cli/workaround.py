"""`matrix workaround`."""

from typing import Annotated

import typer

from matrix.cli.repro import CellId, FindingId, SandboxOption
from matrix.config.options import AUTO, DEFAULT_DB, DbOption, JsonFlag, VerboseFlag

commands = typer.Typer()


@commands.command()
def workaround(
    finding: FindingId = None,
    cell: CellId = None,
    tries: Annotated[
        list[str] | None,
        typer.Option("--try", metavar="NAME=VALUE", help="A variable of your own, tried too."),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="For each attempt. Default: the stage's own."),
    ] = None,
    sandbox: SandboxOption = AUTO,
    address: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="A Ray cluster.")] = None,
    json: JsonFlag = False,
    db: DbOption = DEFAULT_DB,
    verbose: VerboseFlag = 0,
) -> None:
    """Find the smallest set of switches with which the bad side of a finding works.

    matrix workaround 3

    matrix workaround --cell 31 --try MYLIB_FAST_PATH=0
    """
    import sys
    from json import dumps

    from matrix.db.database import open_database
    from matrix.diagnosis.workaround.run import WorkaroundOptions, find_workarounds
    from matrix.report import terminal
    from matrix.repro.case import load

    options = WorkaroundOptions(
        tries=tries or (), timeout=timeout, sandbox=sandbox, address=address
    )
    with open_database(db) as database:
        summary = find_workarounds(database, load(database, finding, cell), options)
    if json:
        print(*summary.lines(), sep="\n", file=sys.stderr)
        print(dumps(summary.document()))
    else:
        terminal.show(summary.lines())
    raise typer.Exit(0 if summary.found else 1)
