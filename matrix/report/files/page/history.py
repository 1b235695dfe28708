"""How many swept cells ended in each way, in this run and those before it."""

import json
from dataclasses import dataclass

from matrix.db import read
from matrix.db.read import Row
from matrix.report.files.contents import Contents
from matrix.words import error_of

MOST_OUTCOMES = 20


@dataclass(frozen=True)
class History:
    runs: list[Row]
    outcomes: list[Row]
    """Each with `status`, `stage`, `signature`, `error` and `counts` by run. Passes come first."""
    left_out: int


def history(contents: Contents) -> History | None:
    if not contents.earlier:
        return None
    runs = [*contents.earlier, contents.run]
    query = """
        SELECT run, status, iif(signature IS NULL, NULL, stage) AS stage, signature, message,
               count(*) AS n
        FROM results WHERE origin = 'sweep' AND run IN (SELECT value FROM json_each(?))
        GROUP BY 1, 2, 3, 4 ORDER BY status != 'pass', run DESC, n DESC
    """
    outcomes: dict[object, Row] = {}
    for row in read.rows(contents.db, query, [json.dumps([run["id"] for run in runs])]):
        key = (row["status"], row["stage"], row["signature"])
        error = row["signature"] and error_of(row)
        outcomes.setdefault(key, row | {"counts": {}, "error": error})["counts"][row["run"]] = row[
            "n"
        ]
    shown = list(outcomes.values())[:MOST_OUTCOMES]
    return History(runs, shown, len(outcomes) - len(shown))
