import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from matrix.db import read
from matrix.db.database import open_database, read_database, transaction
from matrix.errors import InputError
from tests.conftest import EXECUTABLE
from tests.db.planted import nights, printed, sql

COUNT = "SELECT count(*) AS n FROM results"
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] * (os.getuid() == 0)
"""Root may write whatever a file's mode says."""


@pytest.fixture
def db(tmp_path):
    path = nights(tmp_path / "nights #1?.db")
    with open_database(path):
        return path


def answer(db, statement):
    return json.loads(printed(db, "query", statement, "--json"))


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_sql_compares_and_orders_versions(db):
    rows = answer(
        db,
        """SELECT DISTINCT axes ->> 'onnx' AS onnx FROM results
           WHERE axes ->> 'onnx' < '1.15' COLLATE version ORDER BY onnx COLLATE version""",
    )
    assert rows == [{"onnx": "1.9.0"}, {"onnx": "1.10.0"}, {"onnx": "1.14.1"}]


def test_every_kind_of_value_can_be_printed(db):
    statement = "SELECT 1 AS a, x'00ff' AS a, 1e999 AS b, NULL AS c, char(27, 65, 10, 66) AS d"
    assert list(answer(db, statement)[0].values()) == [1, "00ff", "inf", None, "\x1bA\nB"]
    assert printed(db, "query", statement).splitlines()[2].split() == ["1", "00ff", "inf", "A\\nB"]
    assert answer(db, "SELECT 1 WHERE 0") == []
    assert "signature" in printed(db, "query", "PRAGMA table_info(results)")


def test_no_statement_changes_any_file(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = snapshot(tmp_path)
    for statement in (
        "DELETE FROM cells",
        "DELETE FROM results",
        "WITH x AS (SELECT 1) UPDATE runs SET job = 'x' RETURNING id",
        "INSERT INTO locks VALUES ('a', 'b', 'c')",
        "DROP VIEW results",
        "CREATE TEMP TABLE mine (x)",
        "UPDATE sqlite_master SET sql = ''",
        "ATTACH 'other.db' AS other",
        "VACUUM",
        "VACUUM INTO 'copy.db'",
        "PRAGMA user_version = 77",
        "PRAGMA journal_mode(delete)",
        "PRAGMA query_only = OFF",
        "PRAGMA wal_checkpoint",
        "ANALYZE",
        "REINDEX",
        "COMMIT",
    ):
        with pytest.raises(InputError, match="only reads"):
            answer(db, statement)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("SELECT nothing_such FROM results", "no such column: nothing_such"),
        ("SELECT 1; DELETE FROM cells", "one statement"),
        ("SELECT '\udcff'", "not UTF-8"),
        (" ", "Give a SELECT"),
    ],
)
def test_a_mistaken_query_is_bad_input(db, statement, message):
    with pytest.raises(InputError, match=message):
        answer(db, statement)


def test_a_reader_neither_waits_for_a_run_nor_sees_half_of_its_writing(db):
    with open_database(db) as writer, read_database(db) as reader:
        before = read.of_runs(reader, "results", [3])
        with transaction(writer):
            writer.execute("DELETE FROM cells WHERE run = 3")
            assert answer(db, COUNT) == [{"n": 22}]
        assert answer(db, COUNT) == [{"n": 12}]
        assert read.of_runs(reader, "results", [3]) == before


def test_reading_an_earlier_format_leaves_the_file_as_it_was(tmp_path):
    path = nights(tmp_path / "old.db")
    before = snapshot(tmp_path)
    assert answer(path, "SELECT DISTINCT held FROM attempts") == [{"held": "{}"}]
    assert snapshot(tmp_path) == before
    assert sql(path, "PRAGMA user_version") == [(1,)]


@pytest.mark.parametrize("folder_mode", [0o555, 0o755])
def test_a_read_only_file_can_be_read_and_a_write_exits_2(db, tmp_path, folder_mode):
    def command(*words):
        words = [*UNPRIVILEGED, EXECUTABLE, *words, "--db", db]
        return subprocess.run(words, capture_output=True, text=True)

    db.chmod(0o444)
    tmp_path.chmod(folder_mode)
    assert subprocess.run([*UNPRIVILEGED, "test", "-w", db]).returncode == 1
    assert json.loads(command("query", COUNT, "--json").stdout) == [{"n": 22}]
    assert command("query", "DELETE FROM cells").returncode == 2
    assert list(tmp_path.iterdir()) == [db]


def test_ctrl_c_ends_an_endless_query(db):
    endless = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x FROM n) SELECT max(x) FROM n"
    with psutil.Popen([EXECUTABLE, "query", endless, "--db", db]) as process:
        try:
            while not Path(f"{db}-wal").exists():
                assert process.poll() is None
            opened = process.cpu_times().user
            while process.cpu_times().user < opened + 0.1:
                assert process.poll() is None
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            if process.poll() is None:
                process.kill()
