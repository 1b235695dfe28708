import csv
import io
import json

import pytest

from matrix.errors import InputError
from tests.db import planted
from tests.db.planted import printed


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    return planted.nights(tmp_path_factory.mktemp("listing") / "nights.db")


def document(db, *words):
    return json.loads(printed(db, "results", "--json", *words))


def sheet(db, *words):
    return list(csv.DictReader(io.StringIO(printed(db, *words, "--csv"))))


@pytest.mark.parametrize(
    ("conditions", "kept"),
    [
        (["status=fail,crash"], ["1.10.0 9", "1.16.0 13"]),
        (["onnx < 1.14", "opset!=9"], ["1.9.0 13", "1.10.0 13"]),
        (["onnx=1.14"], ["1.14.1 9", "1.14.1 13"]),
        (["onnx=1.1"], []),
        (["opset>9", "origin=search"], ["1.15.0 13"]),
        (["check.latency_ms>=3"], ["1.16.0 9", "1.16.0 13"]),
    ],
)
def test_conditions_keep_cells_by_status_version_and_metric(db, conditions, kept):
    found = document(db, *(f"--where={text}" for text in conditions))
    assert list(found) == ["run", "cells", "findings", "notes"]
    assert [" ".join(cell["axes"].values()) for cell in found["cells"]] == kept


def test_a_selection_prints_its_grid_and_keeps_the_findings_that_it_touches(db):
    text = printed(db, "results", "--where", "onnx>=1.15")
    assert [line.split()[0] for line in text.splitlines()[3:5]] == ["13", "9"]
    assert "TypeError: new" in text
    assert "OSError" not in text
    assert "4 of 10 cells (3 pass, 1 fail)" in text
    assert len(document(db, "--where", "onnx>=1.15")["findings"]) == 1
    assert document(db, "--where", "onnx<1.15")["findings"] == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--where", "onxx=1"], 'Did you mean "onnx"'),
        (["--where", "status=failed"], 'Did you mean "fail"'),
        (["--where", "onnx>=new"], '"new" is no version'),
        (["--where", "onnx>=1,<2"], "a --where of its own"),
        (["--where", "check.seconds>slow"], '"slow" is no number'),
        (["--where", "onnx"], "write one such as"),
        (["--job", "jobb"], 'Did you mean "job"'),
        (["--run", "all"], "goes with --csv"),
        (["--since", "2999-01-01"], "no run since"),
        (["--compare", "7"], 'there is no run "7"'),
        (["--compare", "previous", "--run", "1"], "run 1 is the first"),
        (["--json", "--csv"], "not both"),
    ],
)
def test_a_mistaken_flag_says_how_to_mend_it(db, words, message):
    with pytest.raises(InputError, match=message):
        printed(db, "results", *words)


def test_a_comparison_names_what_broke_what_was_fixed_and_what_is_new(db):
    found = document(db, "--compare", "previous")
    assert (found["run"], found["compared_with"], found["unchanged"]) == (3, 2, 4)
    assert [(c["change"], *c["axes"].values()) for c in found["changes"]] == [
        ("broke", "1.10.0", "9"),
        ("fixed", "1.9.0", "13"),
        ("added", "1.16.0", "9"),
        ("added", "1.16.0", "13"),
    ]
    text = printed(db, "results", "--compare", "1")
    assert "BROKE   1 cell: pass -> fail at check (OSError: moved)" in text
    assert "nothing changed" in printed(db, "results", "--run", "2", "--compare", "1")
    back = sheet(db, "results", "--run", "1", "--compare", "3", "--where", "onnx>1.15")
    assert [(r["change"], r["before.status"], r["after.status"]) for r in back] == [
        ("dropped", "pass", ""),
        ("dropped", "fail", ""),
    ]


def test_a_cell_that_could_not_be_tested_is_neither_broken_nor_fixed(tmp_path):
    world = planted.Planted(tmp_path / "lost.db")
    for endings in ([("pass", None), ("fail", "x")], [("error", "gone"), ("skip", "125")]):
        world.begin({"lib": ["1", "2"]})
        for version, ending in zip("12", endings, strict=True):
            world.cell({"lib": version}, *ending)
    changes = document(world.done(), "--compare", "previous")["changes"]
    assert [change["change"] for change in changes] == ["changed", "changed"]


def test_csv_has_a_column_for_each_axis_and_metric(db):
    rows = sheet(db, "results", "--run", "all", "--since", "2026-03-02", "--where", "onnx=1.14")
    assert [(r["run"], r["opset"], r["check.latency_ms"], r["reused"]) for r in rows] == [
        (run, opset, f"2.{opset:0>2}", "1") for run in "23" for opset in ("9", "13")
    ]


def test_csv_holds_no_formula_and_keeps_negative_numbers(tmp_path):
    db = planted.hostile(tmp_path / "hostile.db")
    for words in (["results"], ["results", "--compare", "1"], ["query", "SELECT * FROM runs"]):
        text = printed(db, *words, "--csv")
        fields = [field for row in csv.reader(io.StringIO(text)) for field in row]
        assert any(field.startswith("'=cmd") for field in fields)
        assert {f for f in fields if f.startswith(tuple("=+-@\t\r"))} <= {"-1", "-2.0"}
        assert "\x1b" not in text
    assert {row["mode"][:2] for row in sheet(db, "results")} == {"'=", "-1"}


@pytest.mark.parametrize(
    ("values", "newest"), [(["1.8", "1.9", "1.10", "1.11"], 2), ([c * 40 for c in "dcba"], 1)]
)
def test_the_newest_that_passes_may_be_a_release_that_a_search_found(tmp_path, values, newest):
    world = planted.Planted(tmp_path / "newest.db")
    world.begin({"lib": [*values[:2], values[3]]}, verb="run")
    for value in values[:3]:
        world.cell({"lib": value}, origin="search" if value == values[2] else "sweep")
    world.cell({"lib": values[3]}, "fail", "KeyError")
    assert f"passes check: lib={values[newest][:10]}\n" in printed(world.done(), "results")
