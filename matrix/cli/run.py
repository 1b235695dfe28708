"""`matrix run` and `matrix bisect`."""

from typing import Annotated

import typer

from matrix.cli.flags import with_options
from matrix.config.options import HOW, WHAT, FailOn, Options

commands = typer.Typer()


def _end(text: str) -> object:
    return typer.Option(metavar="PIN|FILE", help=text, rich_help_panel=WHAT)


@commands.command()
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
    from matrix.cli.execute import execute_job
    from matrix.config.load import load

    job = load(options)
    execute_job(job, options, lambda run: run.sweep(search=not no_bisect, fail_on=fail_on))


@commands.command()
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
    from matrix.bisection.python_ends import pythons_of_ends
    from matrix.cli.execute import execute_job, faults_as_json
    from matrix.config.conda_files import installable_ends
    from matrix.config.ends import FileEnds, load_bisection
    from matrix.envs.releases import ReleaseIndex

    job, ends = load_bisection(options, good or [], bad or [])
    with faults_as_json(options):
        if not isinstance(ends, FileEnds) and (pythons := pythons_of_ends(job, ends)):
            good = [*(good or []), f"python=={pythons[0]}"]
            bad = [*(bad or []), f"python=={pythons[1]}"]
            job, ends = load_bisection(options, good, bad)
    frozen: tuple[str, ...] = ()
    if isinstance(ends, FileEnds):
        with faults_as_json(options):
            ends = installable_ends(ends, job, ReleaseIndex(job.indexes))
        frozen = ends.good.requirements + ends.bad.requirements
        if options.dry_run and ends.notes:
            typer.echo("\n".join(ends.notes), err=True)
    execute_job(job, options, lambda run: run.bisect(ends), frozen)
