"""The reduced models that were made of findings and cells."""

import json
from dataclasses import dataclass

from matrix.db.database import Database, transaction


@dataclass(frozen=True, kw_only=True)
class StoredReduction:
    run: int
    subject: str
    bad_cell: int
    good_cell: int | None
    files: list[str]
    is_private: bool


def save(db: Database, reduced: StoredReduction) -> None:
    values = [reduced.run, reduced.subject, reduced.bad_cell, reduced.good_cell]
    values += [json.dumps(reduced.files), reduced.is_private]
    with transaction(db):
        db.execute("INSERT INTO reductions VALUES (?, ?, ?, ?, ?, ?)", values)


def latest(db: Database, subject: str) -> StoredReduction | None:
    query = "SELECT * FROM reductions WHERE subject = ? ORDER BY run DESC LIMIT 1"
    for run, _, bad, good, files, is_private in db.execute(query, [subject]).fetchall():
        return StoredReduction(
            run=run,
            subject=subject,
            bad_cell=bad,
            good_cell=good,
            files=json.loads(files),
            is_private=is_private,
        )
    return None
