"""The commands that hand a finding or a cell on: `show`, `shell`, `export` and `repro`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from matrix.config.options import AUTO, DEFAULT_DB, DbOption, SandboxKind, VerboseFlag

if TYPE_CHECKING:
    from matrix.repro.replay import Replay

commands = typer.Typer()

FindingId = Annotated[int | None, typer.Argument(metavar="ID", help="A finding's id.")]
CellId = Annotated[int | None, typer.Option("--cell", metavar="ID", help="A cell instead.")]
Folder = Annotated[
    Path | None,
    typer.Option("--output", metavar="PATH", help="A new folder. Default: named by the id."),
]
SandboxOption = Annotated[
    SandboxKind, typer.Option("--sandbox", help="auto is the one in which the cell ran.")
]


@commands.command()
def show(
    finding: FindingId = None,
    cell: CellId = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="A bug report, ready to paste.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Write the bug report to this file.")
    ] = None,
    db: DbOption = DEFAULT_DB,
) -> None:
    """Print a finding with its evidence and release notes, or a cell with its locks and logs.

    matrix show 3

    matrix show 3 --markdown

    matrix show --cell 31
    """
    from matrix.cache.directory import Cache
    from matrix.db.database import open_database
    from matrix.report import terminal
    from matrix.repro.bug_report import bug_report
    from matrix.repro.case import load
    from matrix.repro.output import new_file
    from matrix.repro.release_notes import release_notes_of

    with open_database(db) as database:
        case, cache = load(database, finding, cell), Cache.default()
        release_notes = release_notes_of(case, cache, _notice)
        if output:
            new_file(cache, output, bug_report(database, case, release_notes, cache, _notice))
        elif markdown:
            print(bug_report(database, case, release_notes, cache, _notice), end="")
        elif finding is not None:
            terminal.show(terminal.finding_report(database, finding, release_notes))
        elif cell is not None:
            terminal.show(terminal.cell_report(database, cell))


@commands.command()
def shell(
    context: typer.Context,
    finding: FindingId = None,
    cell: CellId = None,
    stage: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the stage that decided the cell.")
    ] = None,
    sandbox: SandboxOption = AUTO,
    db: DbOption = DEFAULT_DB,
    verbose: VerboseFlag = 0,
) -> None:
    """Open a shell where a cell ran, with its files and inputs. Of a finding: the failing cell.

    matrix shell 3

    matrix shell --cell 31 -- python -m pdb check.py
    """
    from matrix.repro.shell import shell

    with _replay(db, finding, cell, sandbox) as replay:
        code = shell(replay, replay.case.bad, stage, context.obj)
    raise typer.Exit(code)


@commands.command()
def export(
    finding: FindingId = None,
    cell: CellId = None,
    output: Folder = None,
    sandbox: SandboxOption = AUTO,
    db: DbOption = DEFAULT_DB,
    verbose: VerboseFlag = 0,
) -> None:
    """Write a cell's artefacts and locks: the model to ship. Of a finding: the cell that works.

    matrix export --cell 31 --output ship
    """
    from matrix.report import terminal
    from matrix.repro.export import export
    from matrix.repro.listing import export_listing

    with _replay(db, finding, cell, sandbox) as replay:
        folder = output or Path(f"export-{replay.case.name}")
        export(replay, replay.case.good, folder)
        terminal.show(export_listing(replay.case.good, folder))


@commands.command()
def repro(
    finding: FindingId = None,
    cell: CellId = None,
    output: Folder = None,
    with_model: Annotated[
        bool, typer.Option("--with-model", help="Pack your models and data too.")
    ] = False,
    db: DbOption = DEFAULT_DB,
) -> None:
    """Write a folder in which a maintainer, without matrix, sees one side pass and one fail.

    matrix repro 3

    matrix repro 3 --with-model --output bug
    """
    from matrix.cache.directory import Cache
    from matrix.db.database import open_database
    from matrix.report import terminal
    from matrix.repro.case import load
    from matrix.repro.folder import write_repro
    from matrix.repro.listing import repro_listing
    from matrix.repro.reduced import reduced_case

    with open_database(db) as database:
        case, cache = load(database, finding, cell), Cache.default()
        small = reduced_case(database, cache, case, _notice)
    folder = output or Path(f"repro-{case.name}")
    packer = write_repro(case, small, cache, folder, _notice, with_model=with_model)
    terminal.show(repro_listing(packer))


@contextmanager
def _replay(
    db: Path, finding: int | None, cell: int | None, sandbox: SandboxKind
) -> Iterator["Replay"]:
    from matrix.cache.directory import Cache
    from matrix.db.database import open_database
    from matrix.repro.case import load
    from matrix.repro.old_steps import with_runnable_steps
    from matrix.repro.replay import Replay

    with open_database(db) as database:
        yield Replay(
            db=database,
            cache=Cache.default(),
            case=with_runnable_steps(load(database, finding, cell), Cache.default(), _notice),
            sandbox=None if sandbox == AUTO else sandbox,
            notice=_notice,
        )


def _notice(text: str) -> None:
    from matrix.formatting import printable

    print(printable(text), file=sys.stderr, flush=True)
