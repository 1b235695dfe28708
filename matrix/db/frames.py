"""The database as pandas DataFrames."""

import os
from datetime import date
from pathlib import Path

import pandas as pd

from matrix.db import read
from matrix.db.schema import open_database
from matrix.errors import InputError
from matrix.spec.options import DEFAULT_DB

Location = str | os.PathLike[str] | None


def results(
    db: Location = None,
    run: int | str = "latest",
    *,
    job: str | None = None,
    since: str | date | None = None,
) -> pd.DataFrame:
    """A row for each cell, with a column for each axis and each metric.

    `run` is "latest", "all" or a run's number. Probes, whose locks were changed by hand to find
    a cause, are marked in `origin`. An axis named like a fixed column gets the prefix `axis.`.
    """
    frame = _frame("results", db, run, job, since)
    axes, metrics = (pd.DataFrame(frame.pop(name).tolist()) for name in ("axes", "metrics"))
    axes = axes.rename(columns=lambda name: f"axis.{name}" if name in frame else name)
    frame["reused"] = frame["reused"].astype(bool)
    return pd.concat([frame, axes, metrics], axis="columns")


def findings(
    db: Location = None,
    run: int | str = "latest",
    *,
    job: str | None = None,
    since: str | date | None = None,
) -> pd.DataFrame:
    """A row for each finding, with lists and dicts where the JSON has them."""
    return _frame("findings", db, run, job, since)


def _frame(
    view: str, db: Location, run: int | str, job: str | None, since: str | date | None
) -> pd.DataFrame:
    path = Path(db or os.environ.get("MATRIX_DB") or DEFAULT_DB)
    with open_database(path) as database:
        runs = read.choose_runs(database, run, job, _utc(since) if since else None)
        columns = [column.name for column in database.view(view).columns]
        frame = pd.DataFrame(read.of_runs(database, view, runs), columns=columns)
    for name in {"started_at", "measured_at", "first_seen"}.intersection(columns):
        frame[name] = pd.to_datetime(frame[name], utc=True, format="ISO8601")
    return frame


def _utc(since: str | date) -> str:
    try:
        return pd.to_datetime(str(since), utc=True).isoformat(timespec="milliseconds")
    except ValueError:
        raise InputError(f'since: "{since}" is no date. Write one such as 2024-06-16.') from None
