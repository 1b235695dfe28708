import json
import pickle
import sqlite3
from contextlib import closing
from datetime import date

import pandas as pd
import pytest

import matrix
from matrix.db.database import open_database
from matrix.db.version_array import VersionArray
from tests.db import planted

RELEASES = ["1.9.0", "1.10.0", "1.14.1", "1.16.0"]


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    return planted.nights(tmp_path_factory.mktemp("frames") / "nights.db")


@pytest.fixture
def cells(db):
    return matrix.results(db).query("origin == 'sweep'").sample(frac=1, random_state=1)


def test_the_frame_says_what_the_view_says(db):
    frame = matrix.results(db, "all")
    with closing(sqlite3.connect(db)) as connection:
        view = pd.read_sql("SELECT * FROM results", connection)
    for name in ("started_at", "measured_at"):
        view[name] = pd.to_datetime(view[name])
    for name in ("axes", "metrics"):
        view = view.join(pd.DataFrame(map(json.loads, view.pop(name))))
    assert list(frame) == list(view)
    for name in view:
        assert frame[name].dropna().to_dict() == view[name].dropna().to_dict(), name
    assert frame["check.latency_ms"].dtype == float


def test_runs_are_chosen_by_number_job_and_day(db):
    assert set(matrix.results(db).run) == {3}
    assert set(matrix.results(db, 2).run) == {2}
    assert set(matrix.results(db, "all", since=date(2026, 3, 2)).run) == {2, 3}
    assert set(matrix.results(db, "all", since="2026-03-02T03:30+01:00").run) == {3}
    for reader in (matrix.results, matrix.findings, matrix.attempts):
        assert reader(db, since="2030-01-01").empty
        with pytest.raises(matrix.MatrixError, match='no run of the job "another"'):
            reader(db, job="another")
    with pytest.raises(matrix.MatrixError, match='there is no run "9"'):
        matrix.results(db, 9)
    with pytest.raises(matrix.MatrixError, match='"soon" is no date'):
        matrix.results(db, since="soon")


def test_a_version_column_compares_with_any_version_and_equals_plain_strings(db, cells):
    assert set(cells.onnx[cells.onnx >= "1.15"]) == {"1.16.0"}
    assert set(cells.onnx[cells.onnx < "1.10"]) == {"1.9.0"}
    assert set(cells.query("'1.9' < onnx <= '1.14.1'").onnx) == {"1.10.0", "1.14.1"}
    assert set(cells.opset[cells.opset > "9"]) == {"13"}
    assert (cells.onnx == "1.10.0").sum() == cells.onnx.isin(["1.10.0", "7"]).sum() == 2
    assert (cells.onnx.min(), cells.onnx.max()) == ("1.9.0", "1.16.0")
    assert cells.apply(lambda row: row.onnx > "1.9.5", axis="columns").sum() == 6
    found = matrix.findings(db)
    assert (found.before < found.after).all()
    for wrong in (1.15, "new"):
        with pytest.raises(matrix.MatrixError, match="is no version"):
            cells[cells.onnx >= wrong]


def test_a_version_column_sorts_groups_and_pivots_in_version_order(cells):
    assert cells.sort_values("onnx").onnx.unique().tolist() == RELEASES
    assert cells.sort_values(["opset", "onnx"]).onnx.tolist() == RELEASES * 2
    assert cells.groupby("onnx").size().index.tolist() == RELEASES
    assert cells.groupby("opset").onnx.max().tolist() == ["1.16.0"] * 2
    assert cells.onnx.value_counts().sort_index().index.tolist() == RELEASES
    as_text = cells.iloc[cells.onnx.astype(str).argsort()]
    assert as_text.set_index("onnx").sort_index().index.unique().tolist() == RELEASES
    for table in (
        cells.pivot(index="opset", columns="onnx", values="status"),
        cells.pivot_table("seconds", "opset", "onnx"),
        pd.crosstab(cells.opset, cells.onnx),
    ):
        assert (table.index.tolist(), table.columns.tolist()) == (["9", "13"], RELEASES)
        assert pd.notna(table.loc["13", "1.10.0"])


def test_a_version_column_is_otherwise_a_column_of_strings(cells):
    assert cells.onnx.str.startswith("1.1").sum() == 6
    assert ("v" + cells.onnx + "!").max() == "v1.9.0!"
    assert cells.onnx.map({"1.9.0": 1}).sum() == 2
    assert len(cells.merge(pd.DataFrame({"onnx": ["1.9.0"], "old": [True]}))) == 2
    assert pd.concat([cells, cells]).onnx.max() == "1.16.0"
    assert pickle.loads(pickle.dumps(cells)).onnx.equals(cells.onnx)
    assert set(json.loads(cells.onnx.to_json()).values()) == set(RELEASES)
    assert "1.10.0,9," in cells.to_csv()
    assert cells.onnx.describe()["unique"] == 4


def test_a_missing_version_meets_no_bound_and_an_absent_package_comes_first():
    column = pd.Series(VersionArray.of(["2.0", None, "absent", "2.0rc1", "1!0.1"]))
    assert (column >= "2.0").tolist() == [True, False, False, False, True]
    assert (column < "2.0").tolist() == [False, False, True, True, False]
    assert column.sort_values().fillna("0").tolist() == ["absent", "2.0rc1", "2.0", "1!0.1", "0"]


def test_fractions_and_words_are_not_taken_for_versions(tmp_path):
    world = planted.Planted(tmp_path / "rates.db")
    world.begin({"rate": ["0.25", "0.5"]}, parameters=["rate"])
    for rate in ("0.5", "0.25"):
        world.cell({"rate": rate})
    assert matrix.results(world.done())["axis.rate"].sort_values().tolist() == ["0.25", "0.5"]


def test_a_reused_measurement_is_marked_and_is_one_attempt(db):
    cells = matrix.results(db, "all").query("onnx == '1.14.1' and opset == '9'")
    assert cells.reused.tolist() == [False, True, True]
    assert cells.measured_at.nunique() == 1
    attempts = matrix.attempts(db).query("onnx == '1.14.1'").set_index("stage")
    assert attempts.loc["check"].set_index("opset").latency_ms.to_dict() == {"9": 2.09, "13": 2.13}
    assert pd.isna(attempts.loc["build"].opset)
    assert matrix.attempts(db, 2).empty


def test_attempts_say_what_they_held_and_until_when(tmp_path):
    path = planted.nights(tmp_path / "nights.db")
    with open_database(path) as db:
        row = ["2026-03-01T02:00:07.000+00:00", '{"gpu": 0.5}', "NVIDIA A100, driver 550.54"]
        db.execute("UPDATE attempts SET finished_at = ?, held = ?, device = ? WHERE run = 1", row)
    first = matrix.attempts(path).iloc[0]
    assert (first.finished_at - first.started_at).total_seconds() == 7
    assert (first.held, first.device) == ({"gpu": 0.5}, row[2])


def test_a_pivot_shows_swept_cells_and_tallies_those_that_meet(db):
    table = matrix.pivot(db, "opset", "onnx")
    assert table.columns.tolist() == RELEASES
    assert table.loc["13"].tolist() == ["pass", "pass", "pass", "fail"]
    assert pd.isna(matrix.pivot(db, "opset", "onnx", "check.latency_ms").loc["13", "1.16.0"])
    every = matrix.results(db, "all")
    assert matrix.pivot(every, "onnx", "opset").loc["1.9.0", "13"] == "2 fail, 1 pass"
    with pytest.raises(matrix.MatrixError, match='Did you mean "onnx"'):
        matrix.pivot(db, "onxx", "opset")


def test_a_pivot_counts_a_reused_measurement_once(tmp_path):
    world = planted.Planted(tmp_path / "reused.db")
    for latency in (1.0, 1.0, 1.0, 1.0, 5.0, 9.0):
        world.begin({"a": ["1"], "b": ["1"]})
        world.cell({"a": "1", "b": "1"}, latency=latency)
    cells = matrix.results(world.done(), "all")
    assert matrix.pivot(cells, "a", "b", "check.latency").loc["1", "1"] == 5.0
