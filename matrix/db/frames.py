"""The database as pandas frames: `results`, `findings`, `attempts` and `pivot`."""

import json
import os
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic_core import from_json

from matrix.config.options import DEFAULT_DB
from matrix.db import order, read
from matrix.db.database import Database, read_database
from matrix.db.version_array import VersionArray, VersionDtype
from matrix.errors import InputError, suggestion
from matrix.formatting import tally

Names = tuple[str, ...]
Location = str | os.PathLike[str] | None
CHOSEN = "(SELECT value FROM json_each(:ids))"
OWN = [
    *(("cell", int), ("rate", float), ("seconds", float)),
    *((name, object) for name in ("measured_at", "axes", "metrics")),
]
"""The columns of `results` in which cells mostly differ. In the others, most of a run is alike."""
RUNS = f"SELECT id, job, started_at FROM runs WHERE id IN {CHOSEN}"
ATTEMPTS = f"""
    WITH firsts AS (
        SELECT a.key, c.run, min(c.id) AS cell, c.origin, c.axes
        FROM cells c JOIN cell_stages s ON s.cell = c.id JOIN attempts a ON a.uid = s.attempt
        WHERE c.run IN {CHOSEN} GROUP BY a.key, c.run
    )
    SELECT a.run, r.job, f.cell, f.origin, a.stage, a.key, a.number, a.status, a.exit_code,
           a.signal, a.signature, a.message, a.started_at, a.finished_at, a.alone, a.node,
           a.device, a.held, coalesce(f.axes, '{{}}') AS axes, a.metrics,
           a.forgotten_at NOT NULL AS forgotten, a.outdated_by NOT NULL AS outdated
    FROM attempts a JOIN runs r ON r.id = a.run LEFT JOIN firsts f USING (key, run)
    WHERE a.run IN {CHOSEN} ORDER BY a.started_at
"""
TYPES: dict[str, Any] = {
    **dict.fromkeys(["reused", "alone", "forgotten", "outdated"], bool),
    **dict.fromkeys(["rate", "seconds", "confidence"], float),
    **dict.fromkeys(["exit_code", "signal"], "Int64"),
    **dict.fromkeys(["before", "after"], VersionDtype()),
}
TIMES = {"started_at", "finished_at", "measured_at", "first_seen"}


def results(
    db: Location = None,
    run: int | str = "latest",
    *,
    job: str | None = None,
    since: str | date | None = None,
) -> pd.DataFrame:
    """A row for each cell, with a column for each axis and each metric.

    `run` is "latest", "all" or a run's number. Probes, whose locks were overridden to find a
    cause, are marked in `origin`. An axis named like a fixed column gets the prefix `axis.`.

    A row is no measurement of its own: where `reused` is true, its metrics are those taken at
    `measured_at` by an earlier run. `attempts` has each measurement once.
    """
    with _chosen(db, run, job, since) as (database, runs):
        frame = _results(database, runs)
        axes = _axes(frame.pop("axes"), order.parameters(database, runs))
    return _widened(frame, axes)


def findings(
    db: Location = None,
    run: int | str = "latest",
    *,
    job: str | None = None,
    since: str | date | None = None,
) -> pd.DataFrame:
    """A row for each finding, with lists and dicts where the JSON has them."""
    with _chosen(db, run, job, since) as (database, runs):
        frame = _frame(database, f"SELECT * FROM findings WHERE run IN {CHOSEN} ORDER BY id", runs)
    return _decoded(frame, read.JSON_COLUMNS.intersection(frame.columns))


def attempts(
    db: Location = None,
    run: int | str = "all",
    *,
    job: str | None = None,
    since: str | date | None = None,
) -> pd.DataFrame:
    """A row for each execution of a stage, under the run that executed it.

    It has a column for each metric, and for each axis that the stage or its ancestors use.
    """
    with _chosen(db, run, job, since) as (database, runs):
        frame = _decoded(_frame(database, ATTEMPTS, runs), ["held"])
        axes = _axes(frame.pop("axes"), order.parameters(database, runs))
        # The cell that gives the values has those of later stages too.
        places = pd.MultiIndex.from_frame(frame[["run", "stage"]])
        for name, unreached in _unreached(database, runs).items():
            if name in axes:
                axes[name] = axes[name].mask(places.isin(unreached))
    return _widened(frame.astype({"cell": "Int64"}), axes)


def pivot(
    cells: pd.DataFrame | Location, rows: str, columns: str, values: str = "status"
) -> pd.DataFrame:
    """One axis against another, for the swept cells of `results()` or of a database's latest run.

    Where several cells meet, a metric is the median of their distinct measurements, and text
    that differs is tallied: "3 pass, 1 fail".
    """
    frame = cells if isinstance(cells, pd.DataFrame) else results(cells)
    for name in (rows, columns, values):
        if name not in frame:
            raise InputError(
                f'pivot: there is no column "{name}". {suggestion(name, frame.columns)}'
            )
    if len({rows, columns, values}) < 3:
        raise InputError(f"pivot: give three different columns, not {rows}, {columns}, {values}.")
    frame = frame[frame["origin"] == "sweep"] if "origin" in frame else frame
    if not pd.api.types.is_numeric_dtype(frame[values]):
        texts = frame[values].astype(object).groupby([frame[rows], frame[columns]])
        return texts.agg(_summary).unstack()
    if "measured_at" in frame:
        frame = frame.drop_duplicates([rows, columns, values, "measured_at"])
    return frame.groupby([rows, columns])[values].median().unstack()


def planned(cells: Sequence[read.Row]) -> pd.DataFrame:
    """The cells of a dry run, with a column for each axis."""
    frame = pd.DataFrame({"target": [cell["target"] for cell in cells], "metrics": "{}"})
    return _widened(frame, _axes(pd.Series([json.dumps(cell["axes"]) for cell in cells]), ()))


def compared(comparisons: Sequence[read.Row]) -> pd.DataFrame:
    """The comparisons of `--json`, with a row for each metric and a column for each axis.

    A cell that has no metrics, such as one that failed, has one row without them.
    """
    own = ["cell", "target", "status", "rounds", "outputs", "summary"]
    rows = [
        {name: one[name] for name in own}
        | {"axes": json.dumps(one["axes"]), "metric": metric, **found}
        | dict(zip(("low", "high"), found.get("interval") or (), strict=False))
        for one in comparisons
        for metric, found in (one["metrics"] or {None: {}}).items()
    ]
    figures = ["metric", "baseline", "value", "ratio", "low", "high", "verdict"]
    frame = pd.DataFrame(rows, columns=[*own[:4], *figures, *own[4:], "axes"]).assign(metrics="{}")
    return _widened(frame, _axes(frame.pop("axes"), ()))


@contextmanager
def _chosen(
    db: Location, run: int | str, job: str | None, since: str | date | None
) -> Iterator[tuple[Database, list[int]]]:
    path = Path(db or os.environ.get("MATRIX_DB") or DEFAULT_DB).expanduser()
    with read_database(path) as database:
        yield database, read.choose_runs(database, run, job, since)


def _results(db: Database, runs: Sequence[int]) -> pd.DataFrame:
    """The view `results`. Python objects are most of the cost, so repeats come as one text."""
    names, own = db.columns("results"), dict(OWN)
    alike = [name for name in names if name not in (*own, "job", "started_at")]
    query = f"SELECT {', '.join(own)}, json_array({', '.join(alike)}) FROM results"
    cursor = db.execute(f"{query} WHERE run IN {CHOSEN}", {"ids": json.dumps(runs)})
    rows = np.fromiter(cursor, [*OWN, ("alike", object)])
    codes, texts = pd.factorize(rows["alike"])
    kinds = pd.DataFrame(list(map(json.loads, texts)), columns=alike)
    kinds = _typed(kinds).join(_frame(db, RUNS, runs).set_index("id"), "run")
    cells = _typed(pd.DataFrame({name: rows[name] for name in own}))
    return cells.join(_rows_at(kinds, codes).astype({"run": int}))[names]


def _rows_at(frame: pd.DataFrame, places: np.ndarray) -> pd.DataFrame:
    return frame.take(places).reset_index(drop=True)


def _frame(db: Database, query: str, ids: Sequence[int]) -> pd.DataFrame:
    cursor = db.execute(query, {"ids": json.dumps(ids)})
    names = [column[0] for column in cursor.description]
    return _typed(pd.DataFrame(cursor.fetchall(), columns=names))


def _typed(frame: pd.DataFrame) -> pd.DataFrame:
    for name in TIMES.intersection(frame.columns):
        codes, texts = frame[name].factorize(use_na_sentinel=False)
        frame[name] = pd.to_datetime(texts, utc=True, format="ISO8601").take(codes)
    return frame.astype({name: kind for name, kind in TYPES.items() if name in frame})


def _decoded(frame: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    return frame.assign(**{name: frame[name].map(json.loads, "ignore") for name in names})


def _axes(objects: "pd.Series[str]", parameters: Collection[str]) -> pd.DataFrame:
    codes, texts = objects.factorize()
    axes = pd.DataFrame(list(map(json.loads, texts)))
    for name in axes.columns:
        if order.are_versions(axes[name].dropna().unique(), parameter=name in parameters):
            axes[name] = VersionArray.of(axes[name])
    return _rows_at(axes, codes)


def _widened(frame: pd.DataFrame, axes: pd.DataFrame) -> pd.DataFrame:
    """The frame with its axes and its metrics as further columns."""
    codes, texts = frame.pop("metrics").factorize()
    numbers = _rows_at(_metric_columns(np.asarray(texts)), codes)
    for prefix, more in (("axis", axes), ("metric", numbers)):
        names = {name: f"{prefix}.{name}" for name in more.columns if name in frame}
        frame = pd.concat([frame, more.rename(columns=names)], axis="columns")
    return frame


def _metric_columns(objects: Iterable[str]) -> pd.DataFrame:
    """A row for each JSON object of numbers, and a column for each name. Made for millions."""
    rows: defaultdict[Names, list[int]] = defaultdict(list)
    values: defaultdict[Names, array[float]] = defaultdict(lambda: array("d"))
    for at, metrics in enumerate(map(_loads, objects)):
        rows[names := tuple(metrics)].append(at)
        values[names].fromlist([*metrics.values()])
    parts = [
        pd.DataFrame(np.reshape(values[names], (len(places), len(names))), places, list(names))
        for names, places in rows.items()
    ]
    return pd.concat(parts).sort_index() if parts else pd.DataFrame()


def _loads(text: str) -> Any:
    """pydantic's parser is twice as fast, but refuses a name that is not sound Unicode."""
    try:
        return from_json(text)
    except ValueError:
        return json.loads(text)


def _unreached(db: Database, runs: Sequence[int]) -> dict[str, list[tuple[int, str]]]:
    """For each axis, the runs and stages that it does not reach."""
    found: dict[str, list[tuple[int, str]]] = {}
    query = f"SELECT id, spec FROM runs WHERE id IN {CHOSEN}"
    for run, text in db.execute(query, {"ids": json.dumps(runs)}):
        spec = json.loads(text)
        for name, stage in spec["stages"].items():
            used = {a for s in (name, *stage["ancestors"]) for a in spec["stages"][s]["axes"]}
            for axis in spec["axes"].keys() - used:
                found.setdefault(axis, []).append((run, name))
    return found


def _summary(texts: "pd.Series[Any]") -> object:
    return tally(texts.dropna()) if texts.nunique() > 1 else next(iter(texts.dropna()), None)
