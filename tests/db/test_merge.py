"""`matrix merge` and `matrix results --search`, on databases that real runs wrote."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

import matrix
from matrix.db import merge as merging
from matrix.db.database import FORMAT, open_database
from matrix.db.merge import merge
from matrix.db.search import search
from tests.conftest import Command
from tests.db.planted import Planted, real, sql

NUMBERS = ["id", "run", "cell", "before_cell", "after_cell", "first_seen"]


def dump(path):
    with closing(sqlite3.connect(path)) as db:
        return list(db.iterdump())


def unnumbered(frame):
    return (
        frame.drop(columns=NUMBERS, errors="ignore")
        .dropna(axis=1, how="all")
        .to_json(orient="records", date_format="iso")
    )


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_any_format_is_taken_in_whole_and_twice_is_once(tmp_path, version):
    home = real(tmp_path / "home.db", 3 if version == FORMAT else FORMAT)
    other = real(tmp_path / "other.db", version)
    written, before = other.read_bytes(), len(matrix.results(home, "all"))
    merged = merge(home, other)
    assert other.read_bytes() == written
    assert len(matrix.results(home, "all")) == before + len(matrix.results(other, "all"))
    for run in merged.runs:
        assert run["id"] > run["was"]
        for read in (matrix.results, matrix.findings):
            assert unnumbered(read(home, run["id"])) == unnumbered(read(other, run["was"]))
    command = Command(tmp_path, [], {})
    (finding, *_) = merged.findings
    query = "SELECT axes, status FROM findings JOIN results ON cell = after_cell WHERE id = {}"
    assert sql(home, query.format(finding["id"])) == sql(other, query.format(finding["was"]))
    assert not sql(home, "PRAGMA foreign_key_check")
    once = dump(home)
    again = command.plain("merge", other, "--db", home, "--json")
    assert (again.runs, again.attempts, again.known) == ([], 0, len(merged.runs))
    assert dump(home) == once


def test_every_table_is_merged_or_left_out_on_purpose(tmp_path):
    other = real(tmp_path / "other.db", FORMAT)
    merge(new := tmp_path / "new.db", other)
    for (table,) in sql(new, "SELECT name FROM sqlite_master WHERE type = 'table'"):
        counts = [sql(path, f"SELECT count(*) FROM {table}") for path in (new, other)]
        assert counts[0] == ([(0,)] if table in merging.LEFT_OUT else counts[1]), table
    named = {*merging.BY_CONTENT, *merging.OF_RUNS, *merging.LEFT_OUT}
    tables = {name for (name,) in sql(new, "SELECT name FROM sqlite_master WHERE type = 'table'")}
    assert tables - named == {"runs", "attempts", "cells", "boundaries", "comparison_rounds"}


def test_a_run_that_was_merged_unfinished_is_completed_and_never_set_back(tmp_path):
    whole, early, home = real(tmp_path / "whole.db", 3), tmp_path / "early.db", tmp_path / "home.db"
    shutil.copy(whole, early)
    ((run, cell),) = sql(whole, "SELECT run, max(id) FROM cells")
    for statement in (
        f"UPDATE runs SET finished_at = NULL WHERE id = {run}",
        f"DELETE FROM boundaries WHERE run = {run}",
        f"DELETE FROM reductions WHERE run = {run}",
        f"DELETE FROM cell_stages WHERE cell = {cell}",
        f"DELETE FROM cells WHERE id = {cell}",
    ):
        sql(early, statement)
    merge(home, early)
    assert merge(home, whole).runs == [{"was": run, "id": run}]
    assert not merge(home, early).runs
    for table in ("results", "findings", "cell_stages"):
        assert sql(home, f"SELECT * FROM {table}") == sql(whole, f"SELECT * FROM {table}")


def test_attempts_of_one_key_are_ordered_by_time_and_stay_forgotten(tmp_path):
    home, other = (real(tmp_path / name, FORMAT) for name in ("home.db", "other.db"))
    spans = "SELECT key, min(started_at), max(started_at) FROM attempts GROUP BY key"
    (key, first, last), *_ = sql(home, spans + " ORDER BY count(*) DESC")
    sql(home, f"DELETE FROM attempts WHERE started_at = '{first}'")
    sql(other, f"UPDATE attempts SET forgotten_at = 'then' WHERE started_at = '{last}'")
    assert merge(home, other).attempts == 1
    query = (
        f"SELECT uid, number, forgotten_at FROM attempts WHERE key = '{key}' ORDER BY started_at"
    )
    assert sql(home, query) == sql(other, query)


def test_what_is_no_database_is_refused_and_nothing_changes(tmp_path):
    command, home = Command(tmp_path, [], {}), real(tmp_path / "home.db", FORMAT)
    (tmp_path / "cut.db").write_bytes(home.read_bytes()[: home.stat().st_size // 2])
    (tmp_path / "text.db").write_text("no database, but long enough to be read as one\n" * 9)
    before = home.read_bytes()
    for name in ("absent.db", "cut.db", "text.db", "home.db"):
        refused = command.plain("merge", name, "--db", home)
        assert refused.code == 2 and name in refused.stderr
    assert home.read_bytes() == before


def test_words_are_found_in_the_logs_of_any_run_and_are_never_syntax(tmp_path):
    world = Planted(tmp_path / "a.db")
    logs = ["took 3 nanoseconds", "\x1b[31mError\x1b[0m: got NaN in pool_3", "Größe NOT (found)"]
    for number, log in enumerate(logs):
        world.begin({"lib": [f"1.{number}"]})
        world.cell({"lib": f"1.{number}"}, "fail", "it failed")
        last = "SELECT max(rowid) FROM logs"
        world.db.execute(f"UPDATE logs SET text = ? WHERE rowid = ({last})", [log])
    world.done()

    def found(text):
        with open_database(tmp_path / "a.db") as db:
            return [cell["run"] for cell in search(db, [1, 2, 3], text)]

    assert found("nan") == found("pool_3 ERROR") == found('"got nan') == [2]
    assert found("GRÖßE") == found("NOT (found") == found("found* ->") == [3]
    assert (found("failed"), found("nan OR took"), found("%nan%s")) == ([1, 2, 3], [], [])
    command = Command(tmp_path, [], {"MATRIX_DB": "a.db"})
    (cell,) = json.loads(command.plain("results", "--search", "nan", "--json").stdout)["cells"]
    assert (cell["axes"], cell["run"]) == ({"lib": "1.1"}, 2) and "NaN in pool_3" in cell["excerpt"]
    assert "1 cell." in command.plain("results", "--search", "failed", "--where", "lib=1.2").stdout
    assert command.plain("results", "--search", " * ").code == 2
