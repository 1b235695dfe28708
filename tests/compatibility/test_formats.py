"""A database of each format, as a real run wrote it. Never change one: add the next."""

import lzma
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

import matrix
from matrix.db.database import FORMAT, open_database


def contents(db, columns):
    return {
        name: Counter(db.execute(f"SELECT {', '.join(names)} FROM {name}"))
        for name, names in columns.items()
    }


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_database_of_each_format_opens_whole(tmp_path, version):
    path, dump = tmp_path / "old.db", Path(__file__).with_name(f"format-{version}.sql.xz")
    with closing(sqlite3.connect(path)) as old:
        old.executescript(lzma.decompress(dump.read_bytes()).decode())
        assert old.execute("PRAGMA user_version").fetchone() == (version,)
        names = old.execute("SELECT name FROM sqlite_master WHERE type IN ('table', 'view')")
        columns = {
            name: [f'"{column[1]}"' for column in old.execute(f"PRAGMA table_info({name})")]
            for (name,) in names.fetchall()
        }
        before = contents(old, columns)
    assert before["findings"] and before["logs"]

    written = path.read_bytes()
    assert len(matrix.results(path, "all")) == before["results"].total()
    assert len(matrix.findings(path, "all")) == before["findings"].total()
    assert path.read_bytes() == written
    with open_database(path, create=True) as new:
        assert new.execute("PRAGMA user_version").fetchone() == (FORMAT,)
        assert contents(new, columns) == before
        assert not new.execute("PRAGMA foreign_key_check").fetchall()
