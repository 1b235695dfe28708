"""The reduced models that were made of findings and cells."""

import json
from dataclasses import astuple, dataclass

from matrix.db.connection import Database
from matrix.db.schema import transaction


@dataclass(frozen=True, kw_only=True)
class Reduced:
    run: int
    subject: str
    bad_cell: int
    good_cell: int | None
    files: list[str]
    is_private: bool


def save(db: Database, reduced: Reduced) -> None:
    values = [json.dumps(v) if isinstance(v, list) else v for v in astuple(reduced)]
    with transaction(db):
        db.execute("INSERT INTO reductions VALUES (?, ?, ?, ?, ?, ?)", values)


def latest(db: Database, subject: str) -> Reduced | None:
    query = "SELECT * FROM reductions WHERE subject = ? ORDER BY run DESC LIMIT 1"
    found = (row | {"files": json.loads(row["files"])} for row in db.query(query, [subject]))
    return next((Reduced(**row) for row in found), None)
