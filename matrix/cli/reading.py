"""The commands that read the database as tables."""

from typing import Annotated

import typer

from matrix.errors import InputError
from matrix.spec.options import DEFAULT_DB, Database, Json

commands = typer.Typer()


@commands.command()
def results(
    run: Annotated[str, typer.Option(metavar="N|latest", help="Which run.")] = "latest",
    job: Annotated[str | None, typer.Option(metavar="NAME", help="Among this job's runs.")] = None,
    db: Database = DEFAULT_DB,
    json: Json = False,
) -> None:
    """Print the grid and the findings of a run.

    matrix results --job tf-onnx
    """
    from json import dumps

    from matrix.db.read import choose_runs
    from matrix.db.schema import open_database
    from matrix.report.document import run_document
    from matrix.report.terminal import run_report, show

    with open_database(db) as database:
        runs = choose_runs(database, run, job)
        if len(runs) != 1:
            raise InputError(f"{db} has {len(runs)} such runs. Choose one with --run and --job.")
        if json:
            print(dumps(run_document(database, runs[0])))
        else:
            show(run_report(database, runs[0]))
