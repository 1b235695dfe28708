"""`matrix compare`."""

from typing import Annotated

import typer

from matrix.cli.flags import with_options
from matrix.config.options import HOW, Options

commands = typer.Typer()
BudgetFlag = Annotated[
    str | None,
    typer.Option(
        metavar="TIME",
        help="For the timed rounds, such as 90s. Default: 2m for each value that is compared.",
        rich_help_panel=HOW,
    ),
]


@commands.command()
@with_options
def compare(options: Options, *, budget: BudgetFlag = None) -> None:
    """Compare each value with the first: time, memory, size and outputs.

    matrix compare model.onnx --axis onnxruntime=1.17,latest --inputs inputs.npz

    matrix compare --axis numpy=1.26,2.2 -- python work.py
    """
    from matrix.cli.execute import execute_job
    from matrix.config.load import load
    from matrix.diagnosis.compare import compare
    from matrix.nightly.command import budget_seconds

    seconds = None if budget is None else budget_seconds(budget)
    execute_job(load(options), options, lambda run: compare(run, seconds))
