"""The commands and their help."""

from typing import Annotated, Any

import typer

from matrix.cli import (
    blame,
    compare,
    doctor,
    explain,
    init,
    nightly,
    reduce,
    repro,
    results,
    run,
    upgrade,
    workaround,
)
from matrix.config.options import VerboseFlag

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
    verbose: VerboseFlag = 0,
) -> None:
    """Only carries the flags."""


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


for module in (
    *(run, compare, upgrade, init, nightly, results, repro),
    *(reduce, workaround, explain, blame, doctor),
):
    app.add_typer(module.commands)
