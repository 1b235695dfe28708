"""`matrix bundle`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from matrix.cli.flags import with_one_job
from matrix.cli.run import load_ends
from matrix.config.options import HOW, WHAT, FailOn, Options
from matrix.formatting import format_bytes

commands = typer.Typer()
BUNDLE = "The bundle"


def _option(panel: str, name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel=panel)


@commands.command()
@with_one_job(without=["offline", "bundle"])
def bundle(
    options: Options,
    *,
    output: Annotated[Path, _option(BUNDLE, "--output", "FOLDER", "A new folder, or a bundle.")],
    driver: Annotated[
        str, _option(BUNDLE, "--driver", "VERSION", "The other machine's NVIDIA driver.")
    ] = "",
    add: Annotated[
        list[str] | None, _option(BUNDLE, "--add", "REQUIREMENT", "Further releases to hold.")
    ] = None,
    with_matrix: Annotated[
        bool, _option(BUNDLE, "--with-matrix", None, "Add matrix itself, with its dependencies.")
    ] = False,
    good: Annotated[list[str] | None, _option(WHAT, "--good", "PIN|FILE", "As in bisect.")] = None,
    bad: Annotated[list[str] | None, _option(WHAT, "--bad", "PIN|FILE", "As in bisect.")] = None,
    no_bisect: Annotated[bool, _option(HOW, "--no-bisect", None, "For a sweep only.")] = False,
    _: Annotated[FailOn | None, typer.Option("--fail-on", hidden=True)] = None,
) -> None:
    """Gather what a run or a bisection can need, for a machine without a network.

    matrix bundle tf-onnx --output tf-onnx.bundle

    matrix bundle --output kit --good onnx==1.15.0 --bad onnx==1.17.0 -- python check.py
    """
    from matrix.bundle.run import BundleRequest, gather
    from matrix.cli.execute import faults_as_json
    from matrix.config.load import load
    from matrix.report import terminal

    is_bisection = good or bad
    job, ends, frozen = (
        load_ends(options, good or [], bad or []) if is_bisection else (load(options), None, ())
    )
    request = BundleRequest(
        output=output,
        ends=ends,
        frozen=frozen,
        search=not no_bisect,
        driver=driver,
        additions=add or (),
        with_matrix=with_matrix,
    )
    with faults_as_json(options):
        summary = gather(job, options, request)
    if options.json:
        print(json.dumps(asdict(summary)))
    elif not options.dry_run:
        size = format_bytes(summary.total_bytes)
        lines = [f"{output} holds {size}. Give `--bundle {output}` to the run."]
        terminal.show(lines + [f"To install matrix: {summary.install}"] * with_matrix)
