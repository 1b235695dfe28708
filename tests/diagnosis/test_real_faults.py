"""Three faults of real releases, each buried in a branching model of 400 nodes or more."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import matrix

MODELS = Path(__file__).with_name("models")
JOB = """
python = "3.11"
axes.onnxruntime = ["1.20.1", "1.21.0"]

[[stages]]
name = "model"
uses = "onnx"
packages = ["onnx==1.16.1"]
with = { model = "buried_pool.py" }

[[stages]]
name = "infer"
uses = "onnxruntime"
"""


def reduced(real, found, kind, operator, *flags):
    assert [finding["kind"] for finding in found.findings] == [kind], found.stderr
    result = real("reduce", 1, *flags)
    assert result.code == 0, result.stderr
    assert result.nodes_before >= 400 and result.candidates <= 60
    assert len(result.nodes) <= 5 and operator in [node["operator"] for node in result.nodes]
    return result


def contents(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def wrong_numbers(real, *flags):
    shutil.copy(MODELS / "buried_pool.py", real.folder)
    real.write("job.toml", JOB)
    return real("run", "job.toml", *flags)


@pytest.mark.slow
def test_wrong_numbers_come_down_to_the_pool_and_are_handed_on_anonymized(real):
    found = wrong_numbers(real, "--sandbox", "process")
    first = reduced(real, found, "break", "AveragePool", "--output", "small.onnx")
    assert set(json.loads(first.stdout)) >= {
        *("run", "executed", "reused", "candidates", "nodes_before", "nodes", "signature"),
        *("anonymized", "files", "notes"),
    }
    assert first.files == ["small.onnx", "small.inputs.npz"]
    assert b"secret_averagepool236" in (real.folder / "small.onnx").read_bytes()
    db = real.folder / "results/matrix.db"
    assert set(matrix.results(db, first.run)["origin"]) == {"probe"}
    assert len(matrix.findings(db)) == 1

    again = real("reduce", 1, "--output", "small.onnx")
    assert (again.executed, again.nodes) == (0, first.nodes)

    hidden = reduced(real, found, "break", "AveragePool", "--anonymize", "--output", "out/m.onnx")
    assert hidden.executed < first.executed / 2
    assert b"secret" not in contents(real.folder / "out")
    recorded, anonymized = (
        next(iter(np.load(real.folder / name).values()))
        for name in ("small.inputs.npz", "out/m.inputs.npz")
    )
    assert recorded.shape == anonymized.shape and not (recorded == anonymized).any()

    assert "uses the reduced model" in real.plain("repro", 1).stderr
    packed = real.folder / "repro-1"
    assert (packed / "files/model.onnx").read_bytes() == (real.folder / "out/m.onnx").read_bytes()
    assert b"secret_" not in contents(packed)
    (real.folder / "out/m.onnx").unlink()
    assert "the whole model is used" in real.plain("repro", 1, "--output", "whole").stderr


@pytest.mark.slow
def test_the_repro_of_a_reduced_model_runs_without_matrix(real):
    reduced(real, wrong_numbers(real), "break", "AveragePool", "--anonymize")
    real.plain("repro", 1)
    python = Path(sys.base_prefix, "bin", "python3")
    done = subprocess.run([python, "-I", real.folder / "repro-1/repro.py"], capture_output=True)
    assert done.stdout.endswith(b"\nREPRODUCED\n"), done


@pytest.mark.slow
def test_a_compile_error_for_vulkan_comes_down_to_the_pool(real):
    found = real(
        *("run", "iree-vulkan-nasnet", "--set", f"model.model={MODELS / 'buried_pool.py'}"),
        *("--axis", "iree-base-compiler=3.6.0,3.7.0", "--param", "backend=vulkan-spirv"),
        *("--env", "FAULT=vulkan"),
    )
    result = reduced(real, found, "fix", "AveragePool", "--anonymize", "--output", "out/m.onnx")
    assert result.signature == found.findings[0]["signature"]
    assert b"secret" not in contents(real.folder / "out")


@pytest.mark.slow
def test_an_invalid_conversion_comes_down_to_the_resize_of_the_frozen_graph(real):
    job = ("tf2onnx-opset11", "--axis", "tf2onnx=1.5.3,1.5.4", "--param", "opset=11")
    found = real("run", *job, "--set", f"export.model={MODELS / 'buried_resize.py'}")
    reduced(real, found, "fix", "ResizeNearestNeighbor", "--anonymize", "--output", "out/m.pb")
    assert b"secret" not in contents(real.folder / "out")
    alone = real("run", *job, "--set", "export.model=out/m.pb", "--no-bisect")
    assert alone.statuses("tf2onnx") == {"1.5.3": "fail", "1.5.4": "pass"}
    assert alone.cell(tf2onnx="1.5.3")["signature"] == found.findings[0]["signature"]


@pytest.mark.slow
def test_either_model_of_a_chain_from_tensorflow_2_can_be_reduced(real):
    (cell,) = real(
        *("run", "tf-onnx", "--axis", "tensorflow=2.17.1", "--axis", "onnxruntime=1.20.1"),
        *("--param", "route=saved_model", "--param", "opset=17", "--atol", 0, "--rtol", 0),
    ).cells
    assert cell["status"] == "mismatch"
    for output in ("frozen.pb", "converted.onnx"):
        result = real("reduce", "--cell", cell["id"], "--output", output)
        assert len(result.nodes) == 1 and result.signature.startswith("mismatch")
