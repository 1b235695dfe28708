"""The command that writes a run as a file."""

from pathlib import Path
from typing import Annotated

import typer

from matrix.cli.reading import Job
from matrix.errors import InputError
from matrix.spec.options import DEFAULT_DB, Database

commands = typer.Typer()


@commands.command()
def report(
    *,
    output: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="By its suffix: .html, .md for Markdown, .xml for JUnit."
        ),
    ] = Path("report.html"),
    run: Annotated[str, typer.Option(metavar="N|latest", help="Which run.")] = "latest",
    job: Job = None,
    db: Database = DEFAULT_DB,
) -> None:
    """Write a run as one page that works offline, as Markdown, or as JUnit XML.

    matrix report

    matrix report --job tf-onnx --output summary.md
    """
    from matrix.db.read import some_runs
    from matrix.db.schema import read_database
    from matrix.report.files import write_report

    if run == "all":
        raise InputError("--run all: a report is of one run. Give latest or a number.")
    with read_database(db) as database:
        (number,) = some_runs(database, run, job)
        write_report(database, number, output)
    print(f"Wrote run {number} to {output}.")
