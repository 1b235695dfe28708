"""`matrix blame`."""

from typing import Annotated

import typer

from matrix.cli.repro import SandboxOption
from matrix.config.options import AUTO, DEFAULT_DB, DbOption, JsonFlag, VerboseFlag

commands = typer.Typer()


@commands.command()
def blame(
    finding: Annotated[int | None, typer.Argument(metavar="ID", help="A finding's id.")] = None,
    repo: Annotated[
        str | None,
        typer.Option(metavar="URL|PATH", help="Default: the one in the package's metadata."),
    ] = None,
    no_build: Annotated[bool, typer.Option("--no-build", help="Only rank the commits.")] = False,
    package: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the finding's cause.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="For each attempt, and for each build."),
    ] = None,
    sandbox: SandboxOption = AUTO,
    address: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="A Ray cluster.")] = None,
    cell: Annotated[int | None, typer.Option(hidden=True)] = None,
    json: JsonFlag = False,
    db: DbOption = DEFAULT_DB,
    verbose: VerboseFlag = 0,
) -> None:
    """Find the commit between the two releases of a finding, or else rank the suspects.

    matrix blame 3

    matrix blame 3 --repo ~/src/onnxruntime --no-build
    """
    import sys
    from json import dumps

    from matrix.db.database import open_database
    from matrix.diagnosis.blame.run import BlameOptions, blame
    from matrix.errors import InputError
    from matrix.report import terminal
    from matrix.repro.case import load

    if finding is None or cell is not None:
        raise InputError(
            "blame needs two releases, so give a finding's id: `matrix results` lists them. "
            "`matrix bisect` makes one from a release that fails."
        )
    options = BlameOptions(
        repo=repo,
        package=package,
        build=not no_build,
        timeout=timeout,
        sandbox=sandbox,
        address=address,
    )
    with open_database(db) as database:
        summary = blame(database, load(database, finding, None), options)
    if json:
        print(*summary.lines(), sep="\n", file=sys.stderr)
        print(dumps(summary.document()))
    else:
        terminal.show(summary.lines())
    raise typer.Exit(0 if summary.is_answer else 1)
