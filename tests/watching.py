"""Looks at a run from outside, while it goes on and afterwards."""

import os
import sqlite3
import time
from contextlib import closing

import pytest


def wait_until(condition, process=None):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.05)


def rows(folder, query):
    """From the database that a run in this folder makes; none before it has its tables."""
    path = folder / "results/matrix.db"
    if not path.exists():
        return []
    with closing(sqlite3.connect(path, timeout=60)) as db:
        db.row_factory = sqlite3.Row
        has_tables = db.execute("PRAGMA user_version").fetchone()[0]
        return list(map(dict, db.execute(query))) if has_tables else []


def require(condition, what):
    if not condition:
        (pytest.fail if os.getenv("CI") else pytest.skip)(f"needs {what}")
