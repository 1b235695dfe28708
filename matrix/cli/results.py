"""The commands on stored results: `results`, `query`, `merge`, `forget` and `report`."""

from pathlib import Path
from typing import Annotated

import typer

from matrix.config.options import DEFAULT_DB, DbOption, JsonFlag
from matrix.errors import InputError

commands = typer.Typer()
JobOption = Annotated[str | None, typer.Option(metavar="NAME", help="Among this job's runs.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]


@commands.command()
def results(
    *,
    run: Annotated[
        str | None,
        typer.Option(metavar="N|latest|all", help="Default: latest. all goes with --csv."),
    ] = None,
    job: JobOption = None,
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="Among the runs from this day on.")
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CONDITION",
            help="Only cells with this status, stage, target, origin, axis or metric. Repeatable.",
        ),
    ] = None,
    compare: Annotated[
        str | None, typer.Option(metavar="N|previous", help="Only what changed since this run.")
    ] = None,
    search: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="The cells of any run with these words in their log."),
    ] = None,
    json: JsonFlag = False,
    csv: Csv = False,
    db: DbOption = DEFAULT_DB,
) -> None:
    """Print the grid and the findings of a run, some of its cells, or what changed.

    matrix results --where status=fail,crash --where "onnx>=1.15"

    matrix results --job tf-onnx --compare previous

    matrix results --search "undefined symbol"

    matrix results --run all --csv > cells.csv
    """
    from matrix.db import read
    from matrix.db.database import read_database
    from matrix.db.filters import select
    from matrix.report import results
    from matrix.report.tables import OutputFormat

    form, where = OutputFormat.chosen(json=json, csv=csv), where or []
    if search is not None and compare:
        raise InputError("give --search or --compare, not both.")
    if search is None and run == "all" and (compare or not csv):
        raise InputError("--run all goes with --csv, and without --compare. Or give one run.")
    with read_database(db) as database:
        runs = read.require_runs(
            database, run or ("latest" if search is None else "all"), job, since
        )
        if search is not None:
            from matrix.db import search as texts  # sqlite-utils imports pandas.

            results.print_matches(select(texts.search(database, runs, search), where), form)
        elif compare:
            results.print_comparison(database, runs[0], compare, where, form)
        elif csv:
            results.print_csv(database, runs, where)
        else:
            results.print_run(database, runs[0], where, form)


# A query may start with a comment, which looks like an option.
@commands.command(context_settings={"ignore_unknown_options": True})
def query(
    sql: Annotated[str, typer.Argument(metavar="SQL", help="One statement that only reads.")],
    *,
    json: JsonFlag = False,
    csv: Csv = False,
    db: DbOption = DEFAULT_DB,
) -> None:
    """Ask the views results, findings, metrics and packages. COLLATE version orders as versions do.

    matrix query "SELECT status, count(*) FROM results GROUP BY 1"

    matrix query "SELECT * FROM results WHERE axes ->> 'onnx' >= '1.9' COLLATE version"
    """
    from matrix.db.database import read_database
    from matrix.db.query import run_query
    from matrix.report.tables import OutputFormat, TextTable

    form = OutputFormat.chosen(json=json, csv=csv)
    with read_database(db) as database:
        print(TextTable(*run_query(database, sql)).written(form))


@commands.command()
def merge(
    other: Annotated[Path, typer.Argument(metavar="OTHER.db", help="It is only read.")],
    *,
    json: JsonFlag = False,
    db: DbOption = DEFAULT_DB,
) -> None:
    """Take in the runs of another database. Merging twice gives the same as once.

    matrix merge from-the-lab.db
    """
    from json import dumps

    from matrix.db.merge import merge
    from matrix.formatting import count

    merged = merge(db, other)
    if json:
        print(
            dumps(
                {name: getattr(merged, name) for name in ("runs", "findings", "attempts", "known")}
            )
        )
        return
    counts = (count(len(merged.runs), "run"), count(len(merged.findings), "finding"))
    known = f" {count(merged.known, 'run')} had been merged before." * bool(merged.known)
    print(f"Merged {', '.join(counts)} and {count(merged.attempts, 'attempt')}.{known}")
    for run in merged.runs[-1:]:
        print(f"Its run {run['was']} is run {run['id']} here: matrix results --run {run['id']}")
    for finding in merged.findings[-10:]:
        print(f"Its finding {finding['was']} is finding {finding['id']} here.")


@commands.command()
def forget(
    *,
    cell: Annotated[int | None, typer.Option(metavar="ID", help="A cell's attempts.")] = None,
    run: Annotated[
        int | None, typer.Option(metavar="ID", help="Those that a run executed.")
    ] = None,
    job: Annotated[str | None, typer.Option(metavar="NAME", help="All that a job used.")] = None,
    json: JsonFlag = False,
    db: DbOption = DEFAULT_DB,
) -> None:
    """Stop reusing and counting some attempts, such as those of an outage. They stay in history.

    matrix forget --cell 31

    matrix forget --run 7
    """
    from json import dumps

    from matrix.db import forget
    from matrix.db.database import open_database
    from matrix.formatting import count

    if [cell, run, job].count(None) != 2:
        raise InputError("give one of --cell ID, --run ID and --job NAME.")
    with open_database(db) as database:
        if cell is not None:
            forgotten = forget.forget_cell(database, cell)
        elif run is not None:
            forgotten = forget.forget_run(database, run)
        else:
            forgotten = forget.forget_job(database, job or "")
    if json:
        print(dumps({"forgotten": forgotten}))
    elif forgotten or run is None:
        print(f"Forgot {count(forgotten, 'attempt')}. The next run executes what it needs again.")
    else:
        print(f"Run {run} has no attempts of its own left. For those that it reused, give --cell.")


@commands.command()
def report(
    *,
    output: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="By its suffix: .html, .md for Markdown, .xml for JUnit."
        ),
    ] = Path("report.html"),
    run: Annotated[str, typer.Option(metavar="N|latest", help="Which run.")] = "latest",
    job: JobOption = None,
    db: DbOption = DEFAULT_DB,
) -> None:
    """Write a run as one page that works offline, as Markdown, or as JUnit XML.

    matrix report

    matrix report --job tf-onnx --output summary.md
    """
    from matrix.db.database import read_database
    from matrix.db.read import require_runs
    from matrix.report.formats import write_report

    if run == "all":
        raise InputError("--run all: a report is of one run. Give latest or a number.")
    with read_database(db) as database:
        (number,) = require_runs(database, run, job)
        write_report(database, number, output)
    print(f"Wrote run {number} to {output}.")
