"""The commands and their help."""

from typing import Annotated, Any

import typer

from matrix.cli import handing, machines, nightly, reading, reducing, reporting, starting
from matrix.cli.flags import with_options
from matrix.spec.options import HOW, WHAT, FailOn, Options

app = typer.Typer(
    help="Sweep the versions of an ML toolchain, and name the release that broke it.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"max_content_width": 120},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"matrix {version('matrix-bisect')}")
        raise typer.Exit


@app.callback()
def _main(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Only carries the flag."""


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
    from matrix.cli.running import carry_out, faults_as_json
    from matrix.inquiry.bridge import pythons_of_ends
    from matrix.releases.index import Index
    from matrix.releases.translation import translate
    from matrix.spec.ends import Freezes, load_bisection

    job, ends = load_bisection(options, good or [], bad or [])
    with faults_as_json(options):
        if not isinstance(ends, Freezes) and (pythons := pythons_of_ends(job, ends)):
            good, bad = (
                [*(good or []), f"python=={pythons[0]}"],
                [*(bad or []), f"python=={pythons[1]}"],
            )
            job, ends = load_bisection(options, good, bad)
    frozen: tuple[str, ...] = ()
    if isinstance(ends, Freezes):
        with faults_as_json(options):
            ends = translate(ends, Index(job.indexes))
        frozen = ends.good.requirements + ends.bad.requirements
        if options.dry_run and ends.notes:
            typer.echo("\n".join(ends.notes), err=True)
    carry_out(job, options, lambda run: run.bisect(ends), frozen)


def command() -> Any:
    """The command line, ready to call. Its help shows no Python type where Typer would."""

    def tidy(inner: Any) -> None:
        for parameter in inner.get_params(typer.Context(inner)):
            if parameter.param_type_name == "argument":
                parameter.hidden = True  # The line of usage and the examples say more.
            elif parameter.is_flag:
                parameter.metavar = ""
        for subcommand in getattr(inner, "commands", {}).values():
            tidy(subcommand)

    tidy(root := typer.main.get_command(app))
    return root


for module in (starting, nightly, reading, reporting, handing, reducing, machines):
    app.add_typer(module.commands)
