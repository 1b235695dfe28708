"""A real run's database: the examples of results/README.md."""

import json
import re
from pathlib import Path

import pytest

from tests.db.planted import demo, nights, printed

MANUAL = (Path(__file__).parents[2] / "results/README.md").read_text()
QUERIES = {
    title: query for query, title in re.findall(r"```sql\n(-- (.*?)\n.*?)```", MANUAL, re.DOTALL)
}
SIGNATURE = "AttributeError: 'Sequential' object has no attribute 'output_names'"
ANSWERS = {
    "How each run went": {"job": "tf-onnx", "passed": 32, "others": 8},
    "The latest run's failures": {"cells": 8, "stage": "convert", "signature": SIGNATURE},
    "The newest TensorFlow": {"route": "from_keras", "newest": "2.15.1"},
    "What fails from a release on": {"tensorflow": "2.16.1", "signature": SIGNATURE},
    "Every finding once": {"kind": "break", "before": "2.15.1", "after": "2.16.1"},
    "The packages that were to blame": {"package": "tensorflow-cpu", "became": "2.16.1"},
    "The versions that moved": {"package": "keras", "was": "2.15.0"},
    "The NumPy": {"onnxruntime": "1.20.1", "numpy": "2.1.3"},
    "Latency by release": {"onnxruntime": "1.20.1"},
    "The cells whose status has changed": {"run": 3, "was": "fail", "status": "pass"},
}
"""By the start of a query's title, part of a row that it must give."""


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    return demo(tmp_path_factory.mktemp("demo") / "demo.db")


@pytest.mark.parametrize("title", QUERIES)
def test_each_query_of_the_manual_gives_its_answer(db, tmp_path, title):
    (wanted,) = (row for start, row in ANSWERS.items() if title.startswith(start))
    path = nights(tmp_path / "nights.db") if "from one run to the next" in title else db
    rows = json.loads(printed(path, "query", QUERIES[title], "--json"))
    assert any(wanted.items() <= row.items() for row in rows), rows


def test_the_manuals_python_runs(db, monkeypatch):
    monkeypatch.setenv("MATRIX_DB", str(db))
    (program,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    names = {}
    exec(program, names)
    assert (names["cells"].origin == "sweep").sum() == 40
    assert len(QUERIES) == len(ANSWERS) == 10
