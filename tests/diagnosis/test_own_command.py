"""A command of the user's own that reads a model from its folder."""

import re
import secrets
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from uv import find_uv_bin

from tests.conftest import Command

CHECK = """
import sys
wanted = sys.argv[1].encode()
assert wanted != b"anything", "broken whatever the model"
assert wanted not in open("net.onnx", "rb").read(), "cannot take it"
"""
WEIGHTS = [np.float32(first + np.arange(1, 5) / 8).tobytes() for first in (3, 7, 9)]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The command, and the id of the cell that looks for each word in the model."""
    command = Command(tmp_path_factory.mktemp("project"), [], {"MATRIX_DB": ""})
    uv = [find_uv_bin(), "run", "--no-project", "--python", sys.executable, "--with=onnx==1.24.0"]
    subprocess.run([*uv, Path(__file__).with_name("models") / "nested.py"], cwd=command.folder)
    command.write("check.py", CHECK)
    run = command(
        *("run", "--no-bisect", "--sandbox", "process", "--python", "3.11"),
        *(
            "--with",
            "onnx==1.24.0",
            "--param",
            "word=then_branch,else_branch,secret_then,anything,absent",
        ),
        *("--", "python", "check.py", "{word}"),
    )
    return command, {cell["axes"]["word"]: cell["id"] for cell in run.cells}


def test_no_name_or_weight_is_left_in_branches_functions_or_attributes(project):
    command, cells = project
    original = b"".join(path.read_bytes() for path in command.folder.glob("net.*"))
    assert all(weight in original or weight[:4] in original for weight in WEIGHTS)
    result = command("reduce", "--cell", cells["then_branch"], "--anonymize", "--output", "a.onnx")
    assert result.nodes == [{"operator": "If", "name": "secret If"}]
    written = b"".join((command.folder / name).read_bytes() for name in result.files)
    assert b"Sub" in written and b"secret" not in written
    assert not [at for weight in WEIGHTS for at in (0, 4, 8, 12) if weight[at : at + 4] in written]


@pytest.mark.slow
def test_a_model_that_keeps_weights_is_packed_only_when_asked(project):
    command, cells = project
    cell = ("--cell", cells["secret_then"])
    assert command("reduce", *cell, "--output", "b.onnx").code == 0
    command.plain("repro", *cell, "--output", "unasked")
    assert not list((command.folder / "unasked").rglob("*.onnx"))
    command.plain("repro", *cell, "--output", "asked", "--with-model")
    (packed,) = (command.folder / "asked").rglob("*.onnx")
    assert packed.read_bytes() == (command.folder / "b.onnx").read_bytes()


@pytest.mark.slow
def test_a_fault_that_anonymizing_loses_is_said_and_nothing_is_written(project):
    command, cells = project
    result = command.plain("reduce", "--cell", cells["secret_then"], "--anonymize", "--output", "c")
    assert result.code == 1 and "did not survive anonymizing" in result.stderr
    assert not list(command.folder.glob("c*.npz")) and not (command.folder / "c").exists()


@pytest.mark.slow
def test_a_model_is_not_blamed_for_a_failure_that_needs_none(project):
    command, cells = project
    result = command.plain("reduce", "--cell", cells["anything"])
    assert result.code == 1 and "net.onnx is not the cause" in result.stderr
    probe = command.plain("query", "--csv", "SELECT max(cell) FROM results").stdout.split()[-1]
    assert command.plain("repro", "--cell", probe).code == 0


def test_the_limit_on_candidates_gives_the_smallest_so_far_and_says_so(project):
    command, cells = project
    result = command("reduce", "--cell", cells["then_branch"], "--max-candidates", 2)
    assert (result.candidates, len(result.nodes)) == (2, 5)
    assert "--max-candidates 2" in result.notes[0]


@pytest.mark.slow
def test_a_node_with_a_disk_of_its_own_sends_the_result_home(project, tmp_path):
    command, cells = project
    token, cache = {"RAY_AUTH_TOKEN": secrets.token_hex()}, {"MATRIX_CACHE": str(tmp_path)}
    head = ("cluster", "start", "--head", "--node-ip-address", "127.0.0.1", "--port", 0)
    try:
        address = re.search(r"127\.0\.0\.1:\d+", command.plain(*head, **token, **cache).stdout)[0]
        flags = ("--address", address, "--output", "far.onnx", "--max-candidates", 2)
        result = command("reduce", "--cell", cells["else_branch"], *flags, **token)
    finally:
        command.plain("cluster", "stop", **cache)
    assert result.executed and b"else_branch" in (command.folder / "far.onnx").read_bytes()


@pytest.mark.parametrize(
    ("word", "output", "said"),
    [
        ("absent", "new.onnx", "passes. Only a failure can be reduced"),
        ("then_branch", "net.onnx", "net.onnx exists"),
        ("then_branch", "check.py/x.onnx", "cannot be written"),
        ("then_branch", "new.pb", "End it in .onnx"),
    ],
)
def test_bad_input_is_refused(project, word, output, said):
    command, cells = project
    result = command.plain("reduce", "--cell", cells[word], "--output", output)
    assert result.code == 2 and said in result.stderr
