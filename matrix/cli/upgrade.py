"""`matrix upgrade` and `matrix bounds`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from matrix.cli.flags import with_one_job
from matrix.config.options import HOW, WHAT, Options

commands = typer.Typer()
UNUSED_FLAGS = ("metric", "sample", "dry_run")
MarkdownFlag = Annotated[
    bool, typer.Option("--markdown", help="Print the text of a pull request.", rich_help_panel=HOW)
]


class FailOnBound(StrEnum):
    """The values of `matrix bounds --fail-on`."""

    ANY = "any"


@commands.command()
@with_one_job(without=UNUSED_FLAGS)
def upgrade(
    options: Options,
    *,
    sources: Annotated[
        list[str] | None,
        typer.Option(
            "--from",
            metavar="FILE",
            help="The freeze or lock that passes. Default: this folder's.",
            rich_help_panel=WHAT,
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write requirements, a pylock.toml or, for conda, a .yml.",
            rich_help_panel=HOW,
        ),
    ] = None,
    markdown: MarkdownFlag = False,
) -> None:
    """Find the newest set of versions that passes, and why each other is held back.

    matrix upgrade --from requirements.txt --output new.txt -- pytest

    matrix upgrade tf-onnx
    """
    from matrix.cli.execute import execute_job, faults_as_json
    from matrix.diagnosis.upgrade.output import output_paths
    from matrix.diagnosis.upgrade.run import upgrade
    from matrix.diagnosis.upgrade.subject import load_subject

    with faults_as_json(options):
        subject = load_subject(options, sources or [])
    paths = output_paths(output, subject) if output else {}
    execute_job(
        subject.job,
        options,
        lambda run: upgrade(run, subject, paths),
        subject.listed,
        as_markdown=markdown,
    )


@commands.command()
@with_one_job(without=UNUSED_FLAGS)
def bounds(
    options: Options,
    *,
    fail_on: Annotated[
        FailOnBound | None,
        typer.Option(help="Exit 1 if a declared bound is too low.", rich_help_panel=HOW),
    ] = None,
    markdown: MarkdownFlag = False,
) -> None:
    """Find the oldest release of each direct dependency with which the tests pass.

    matrix bounds --with ".[test]" --fail-on any -- pytest
    """
    from matrix.cli.execute import execute_job, faults_as_json
    from matrix.diagnosis.upgrade.run import bounds
    from matrix.diagnosis.upgrade.subject import load_subject

    with faults_as_json(options):
        subject = load_subject(options, [], for_bounds=True)
    execute_job(
        subject.job,
        options,
        lambda run: bounds(run, subject, fails_if_too_low=bool(fail_on)),
        subject.listed,
        as_markdown=markdown,
    )
