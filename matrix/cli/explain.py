"""`matrix explain`."""

from typing import Annotated

import typer

from matrix.cli.repro import CellId, FindingId, SandboxOption
from matrix.config.options import AUTO, DEFAULT_DB, DbOption, JsonFlag, VerboseFlag

commands = typer.Typer()


@commands.command()
def explain(
    finding: FindingId = None,
    cell: CellId = None,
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
    """Name the operator, the function or the node at which the two sides of a finding differ.

    matrix explain 3

    matrix explain --cell 31
    """
    import sys
    from json import dumps

    from matrix.db.database import open_database
    from matrix.diagnosis.explain import run
    from matrix.report import terminal
    from matrix.repro.case import load

    options = run.ExplainOptions(timeout=timeout, sandbox=sandbox, address=address)
    with open_database(db) as database:
        case = load(database, finding, cell)
        document = run.explain(database, case, options)
    if json:
        print(*run.summary_lines(case, document), sep="\n", file=sys.stderr)
        print(dumps(document))
    else:
        terminal.show(run.summary_lines(case, document))
    raise typer.Exit(0 if document["suspects"] else 1)
