"""`matrix.run`, `matrix.bisect` and `matrix.plan`, as a program or a notebook calls them."""

import asyncio
import logging
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import matrix as api

IMPORT = ["python", "-c", "import lib"]


@pytest.fixture
def flags(matrix, index, sandbox, monkeypatch):
    index.history("lib", ["", "", "raise ValueError('planted')"])
    monkeypatch.chdir(matrix.folder)
    for name, value in matrix.variables.items():
        monkeypatch.setenv(name, value)
    return {"index_url": index.url, "sandbox": sandbox, "python": sys.executable}


def test_runs_follow_each_other_inside_an_event_loop(flags, index, caplog):
    async def notebook():
        first = api.bisect(good="lib==1.0", bad="lib==1.2", command=IMPORT, **flags)
        index.add("lib", "1.3")
        with caplog.at_level(logging.INFO, "matrix"):
            axes = {"lib": ["1.2", "latest"]}
            return first, api.run(command=IMPORT, axes=axes, no_bisect=True, fail_on="any", **flags)

    first, second = asyncio.run(notebook())
    assert (first.id, first.exit_code, second.id, second.exit_code) == (1, 0, 2, 1)
    assert first.findings[["kind", "before", "after"]].values.tolist() == [["break", "1.1", "1.2"]]
    assert dict(zip(second.results.lib, second.results.status, strict=True)) == {
        "1.2": "fail",
        "1.3": "pass",
    }
    assert (second.executed, second.findings.empty) == (1, True)
    assert "reusing command lib=1.2: fail in run 1" in caplog.messages


def test_a_plan_is_a_frame_of_cells_and_runs_nothing(flags):
    cells = api.plan(command=IMPORT, axes={"lib": "all"}, param={"opset": [9, 13]}, **flags)
    assert list(cells.columns) == ["target", "lib", "opset"]
    assert (len(cells), len(cells[cells.lib >= "1.1"])) == (6, 4)
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"axes": {"lib": "9.9"}}, "there is no release 9.9"),
        ({"timeuot": 3}, 'Did you mean "timeout"'),
        ({"sandbox": "vm"}, "'vm' is not one of"),
        ({"python": 3.10}, "give the version as text"),
        ({"command": "python check.py"}, "give a list of words"),
        ({"rerun": "no"}, "give True or False"),
    ],
)
def test_bad_input_raises_the_message_of_the_command_line(flags, given, message):
    with pytest.raises(api.MatrixError, match=message):
        api.run(**{"command": IMPORT} | flags | given)


def test_the_example_notebook_runs(engine, tmp_path):
    notebook = nbformat.read(Path(__file__).parents[1] / "docs/example.ipynb", as_version=4)
    where = {"metadata": {"path": str(tmp_path)}}
    nbclient.NotebookClient(notebook, timeout=900, resources=where).execute()
    found = api.findings(tmp_path / "results/matrix.db", 1)
    assert found[["axis", "before", "after"]].values.tolist() == [["packaging", "21.3", "22.0"]]
