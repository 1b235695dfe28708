"""`--search`: the cells whose log or message has some words."""

import json
import re
from collections.abc import Sequence
from contextlib import closing

import sqlite_utils

from matrix.db.database import Database
from matrix.db.read import Row, rows
from matrix.errors import InputError
from matrix.formatting import printable

MOST_WORDS = 100
CELLS = """
    WITH found (name, excerpt) AS MATERIALIZED (SELECT key, value FROM json_each(?1))
    SELECT results.*, min(excerpt) AS excerpt FROM results JOIN (
        SELECT cell, excerpt FROM cell_stages JOIN found ON name = attempt
        UNION ALL SELECT id, excerpt FROM cells JOIN found ON name = attempt
        UNION ALL SELECT id, excerpt FROM cells JOIN found ON name = 'cell ' || id
    ) USING (cell) WHERE run IN (SELECT value FROM json_each(?2)) GROUP BY cell ORDER BY cell
"""
TEXTS = """
    SELECT uid AS name, coalesce(message, '') || char(10) || text AS text
    FROM attempts JOIN logs ON attempt = uid
    UNION ALL SELECT 'cell ' || id, message FROM cells WHERE message NOT NULL
"""


def search(db: Database, runs: Sequence[int], text: str) -> list[Row]:
    """The rows of `results` with all the words in one log or message, each with an `excerpt`.

    The index is temporary, so that reading changes no file. It takes only what a scan lets through.
    """
    words = [
        word
        for word in printable(text).encode(errors="ignore").decode().split()
        if re.search(r"[^\W_]", word)
    ]
    if not 0 < len(words) <= MOST_WORDS:
        raise InputError(f"--search: give from 1 to {MOST_WORDS} words, with letters or digits.")
    # LIKE ignores the case of ASCII alone.
    parts = sorted(set(re.findall("[A-Za-z0-9]+", " ".join(words))), key=len)[-4:]
    scan = f"SELECT * FROM ({TEXTS}) WHERE 1" + " AND text LIKE ?" * len(parts)
    likely = db.query(scan, [f"%{part}%" for part in parts])
    with closing(sqlite_utils.Database("", execute_plugins=False)) as index:
        texts = index.create_table("texts", {"name": str, "text": str})
        texts.insert_all(row | {"text": printable(row["text"])} for row in likely)
        texts.enable_fts(["text"])
        query = """
            SELECT name, snippet(texts_fts, 0, '', '', '…', 12) FROM texts_fts
            JOIN texts ON texts.rowid = texts_fts.rowid WHERE texts_fts MATCH ?
        """
        found = index.execute(query, [index.quote_fts(" ".join(words))])
        excerpts = {name: " ".join(excerpt.split()) for name, excerpt in found}
    return list(rows(db, CELLS, [json.dumps(excerpts), json.dumps(runs)]))
