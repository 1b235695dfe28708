"""The reduced models that were made of findings and cells."""

import json
from dataclasses import dataclass

from matrix.db.database import Database, transaction


@dataclass(frozen=True)
class StoredReduction:
    """A row of `reductions`: the reduced model of a finding or a cell."""

    run: int
    subject: str
    bad_cell: int
    good_cell: int | None
    files: list[str]
    is_private: bool
    operators: list[str]


def save(db: Database, reduced: StoredReduction) -> None:
    """Store a reduction."""
    values = [reduced.run, reduced.subject, reduced.bad_cell, reduced.good_cell]
    values += [json.dumps(reduced.files), reduced.is_private, json.dumps(reduced.operators)]
    with transaction(db):
        db.execute("INSERT INTO reductions VALUES (?, ?, ?, ?, ?, ?, ?)", values)


def latest(db: Database, subject: str) -> StoredReduction | None:
    """The latest reduction of a finding or a cell, if it has one."""
    query = "SELECT * FROM reductions WHERE subject = ? ORDER BY run DESC LIMIT 1"
    for run, _, bad, good, files, is_private, operators in db.execute(query, [subject]).fetchall():
        files, operators = json.loads(files), json.loads(operators)
        return StoredReduction(run, subject, bad, good, files, is_private, operators)
    return None
