"""The commands for unattended runs."""

import sys
from typing import Annotated

import typer

from matrix.cli.flags import typed_flags, with_jobs
from matrix.config.options import Options

commands = typer.Typer()
PANEL = "Nights"


def _flag(name: str, metavar: str | None, text: str) -> object:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel=PANEL)


BudgetOption = Annotated[
    str | None,
    _flag("--budget", "TIME", "Such as 2h: the newest releases first, and the rest tomorrow."),
]
Notify = Annotated[
    str | None, _flag("--notify", "URL|VARIABLE", "Post the summary to this Slack-style webhook.")
]


@commands.command()
@with_jobs(without=["metric"])
def nightly(jobs: list[Options], *, budget: BudgetOption = None, notify: Notify = None) -> None:
    """Run what is new since the last night, bisect it, and exit 1 once for a new failure.

    matrix nightly jobs/mine.toml jobs/other.toml --budget 2h --notify SLACK_WEBHOOK
    """
    from matrix.cli.execute import execute_nights, print_plan
    from matrix.nightly.command import budget_seconds
    from matrix.nightly.jobs import load_nightly
    from matrix.nightly.webhook import Webhook

    limit = None if budget is None else budget_seconds(budget)
    webhook = None if notify is None else Webhook.of(notify)
    if jobs[0].dry_run:
        for options in jobs:
            print_plan(load_nightly(options), options)
    else:
        execute_nights(jobs, limit, webhook)


@commands.command()
@with_jobs(without=["metric", "dry_run", "json", "verbose"])
def schedule(
    jobs: list[Options],
    *,
    context: typer.Context,
    at: Annotated[str, _flag("--at", "HH:MM", "Local time for cron, UTC for GitHub.")] = "02:00",
    github: Annotated[
        bool, _flag("--github", None, "A GitHub Actions workflow, not a crontab line.")
    ] = False,
    install: Annotated[
        bool, _flag("--install", None, "Put it in your crontab, or in .github/workflows.")
    ] = False,
    budget: BudgetOption = None,
    notify: Notify = None,
) -> None:
    """Print a crontab line or a workflow that runs `matrix nightly` with these jobs and flags.

    matrix schedule jobs/mine.toml --at 02:00 --notify SLACK_WEBHOOK --install
    """
    from matrix.nightly.command import ScheduledCommand, budget_seconds
    from matrix.nightly.crontab import Crontab
    from matrix.nightly.jobs import load_nightly
    from matrix.nightly.workflow import Workflow

    if budget is not None:
        budget_seconds(budget)
    command = ScheduledCommand.of(
        {options.job or "": load_nightly(options) for options in jobs},
        typed_flags(context, without=["at", "github", "install", "notify", "db"]),
        jobs[0].command,
        at=at,
        notify=notify,
    )
    written = Workflow(command) if github else Crontab(command, jobs[0].db)
    print(written.text(), end="")
    outcome = written.install() if install else "Nothing was installed; --install does that."
    print(outcome, *written.advice(), sep="\n", file=sys.stderr)
