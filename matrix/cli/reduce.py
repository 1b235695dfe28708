"""The command that cuts a failing model down."""

from pathlib import Path
from typing import Annotated

import typer

from matrix.cli.repro import CellId, FindingId, SandboxOption
from matrix.config.options import AUTO, DEFAULT_DB, DbOption, JsonFlag, VerboseFlag

commands = typer.Typer()


@commands.command()
def reduce(
    finding: FindingId = None,
    cell: CellId = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Ends in .onnx, .tflite, or .pb for a frozen graph."),
    ] = None,
    anonymize: Annotated[
        bool, typer.Option("--anonymize", help="Replace weights, inputs, names and metadata.")
    ] = False,
    max_candidates: Annotated[
        int, typer.Option(metavar="N", min=1, help="Stop cutting after this many.")
    ] = 200,
    sandbox: SandboxOption = AUTO,
    address: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="A Ray cluster.")] = None,
    json: JsonFlag = False,
    db: DbOption = DEFAULT_DB,
    verbose: VerboseFlag = 0,
) -> None:
    """Cut the model of a finding down to the few nodes that still show it.

    matrix reduce 3 --output small.onnx

    matrix reduce --cell 31 --anonymize
    """
    from json import dumps

    from matrix.db.database import open_database
    from matrix.diagnosis.reduce import run
    from matrix.report import terminal
    from matrix.repro.case import load

    request = run.ReduceOptions(
        output=output,
        anonymize=anonymize,
        most_candidates=max_candidates,
        sandbox=sandbox,
        address=address,
    )
    with open_database(db) as database:
        summary = run.reduce(database, load(database, finding, cell), request)
    if json:
        print(dumps(summary.document()))
    else:
        terminal.show(summary.lines())
