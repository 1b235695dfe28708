"""The manual's ways to read results, on the database of a real run of the demo."""

import json

import pytest

from tests.db.planted import demo, printed
from tests.docs.manual import blocks, lines

SIGNATURE = "AttributeError: 'Sequential' object has no attribute 'output_names'"
ANSWERS = {
    "The latest run's failures": {"cells": 8, "stage": "convert", "signature": SIGNATURE},
    "The newest TensorFlow": {"route": "from_keras", "newest": "2.15.1"},
    "The packages that were to blame": {"package": "tensorflow-cpu", "became": "2.16.1"},
    "The NumPy": {"onnxruntime": "1.20.1", "numpy": "2.1.3"},
    "Latency by release": {"onnxruntime": "1.20.1"},
}
"""By the start of a query's title, part of a row that it must give."""


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    return demo(tmp_path_factory.mktemp("demo") / "demo.db")


@pytest.mark.parametrize("block", blocks("sql"), ids=str)
def test_a_query_gives_its_answer(db, block):
    (wanted,) = (row for title, row in ANSWERS.items() if block.text.startswith(f"-- {title}"))
    rows = json.loads(printed(db, "query", block.text, "--json"))
    assert any(wanted.items() <= row.items() for row in rows), rows


@pytest.mark.parametrize("block", [b for b in blocks("python") if not b.file_name], ids=str)
def test_a_program_runs(db, monkeypatch, block):
    monkeypatch.setenv("MATRIX_DB", str(db))
    names = {}
    exec(block.text, names)
    if block.page == "docs/python.md":
        assert (len(names["cells"]), len(names["keras"])) == (60, 30)
    else:
        assert (names["cells"].origin == "sweep").sum() == 40


@pytest.mark.parametrize("line", lines("sh demo"), ids=str)
def test_a_command_has_something_to_show(db, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    shown = printed(db, *line.words[1:]) + "".join(path.read_text() for path in tmp_path.iterdir())
    assert "from_keras" in shown


@pytest.mark.parametrize("block", blocks("text demo"), ids=str)
def test_pasted_output_is_what_is_printed(db, block):
    assert block.text in printed(db, "results")
