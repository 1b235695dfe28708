"""The commands and their help."""

from typing import Annotated

import typer

from matrix.cli.flags import with_options
from matrix.errors import InputError
from matrix.spec.options import DEFAULT_DB, HOW, WHAT, Database, FailOn, Json, Options

app = typer.Typer(
    help="Sweep the versions of an ML toolchain, and name the release that broke it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
images = typer.Typer(help="The base images of the containers.", no_args_is_help=True)
app.add_typer(images, name="images")


def _end(text: str) -> object:
    return typer.Option(metavar="PIN|FILE", help=text, rich_help_panel=WHAT)


@app.command()
@with_options
def run(
    options: Options,
    *,
    no_bisect: Annotated[
        bool, typer.Option("--no-bisect", help="Sweep only.", rich_help_panel=HOW)
    ] = False,
    fail_on: Annotated[
        FailOn | None,
        typer.Option(help="Exit 1 on any failing cell, or on a new one.", rich_help_panel=HOW),
    ] = None,
) -> None:
    """Sweep a job, then search wherever neighbouring cells disagree.

    matrix run tf-onnx

    matrix run model.keras --axis tf2onnx=latest:3

    matrix run --axis onnx=">=1.14,<1.18" --with numpy -- python check.py
    """
    from matrix.cli.running import carry_out
    from matrix.spec.load import load

    carry_out(load(options), options, lambda run: run.sweep(search=not no_bisect, fail_on=fail_on))


@app.command()
@with_options
def bisect(
    options: Options,
    *,
    good: Annotated[list[str] | None, _end("An end that works. Repeatable.")] = None,
    bad: Annotated[
        list[str] | None, _end("An end that fails. Alone, it is searched outwards.")
    ] = None,
) -> None:
    """Find the release, day or commit between a good end and a bad one.

    matrix bisect --good onnxruntime==1.15.1 --bad onnxruntime==1.18.0 -- python check.py

    matrix bisect --good works.txt --bad broken.txt -- python check.py

    matrix bisect --good date==2024-06-01 --bad date==2024-07-01 --with onnx -- pytest
    """
    from matrix.cli.running import carry_out
    from matrix.spec.ends import Freezes, load_bisection

    job, ends = load_bisection(options, good or [], bad or [])
    frozen = ends.good.requirements + ends.bad.requirements if isinstance(ends, Freezes) else ()
    carry_out(job, options, lambda run: run.bisect(ends), frozen)


@app.command()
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


@app.command()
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


@images.command()
def build(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="cpu, compilers, vulkan, cuda or edgetpu. Default: all but edgetpu."),
    ] = None,
) -> None:
    """Build base images now, rather than on first use.

    matrix images build cpu compilers
    """
    from matrix.cache.layout import Cache
    from matrix.errors import way_out
    from matrix.sandbox.choice import open_sandbox
    from matrix.sandbox.images import BASES, is_ours, tag

    wanted = names or [name for name in BASES if name != "edgetpu"]
    for name in wanted:
        if not is_ours(name):
            raise InputError(f'there is no base image "{name}". {way_out(name, BASES)}')
    with open_sandbox("docker", Cache.default().folder("runs"), print) as sandbox:
        for name in wanted:
            sandbox.provide(name)
            print(f"{name}: {tag(name)}", flush=True)
