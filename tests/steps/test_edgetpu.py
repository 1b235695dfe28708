"""The compiler here is the stand-in beside this file: these tests show how its output is read."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from matrix import host
from matrix.config.steps import FOLDER
from matrix.steps.edgetpu_run import why_unpaired

HERE = Path(__file__).parent
MAPPED = "Mapped to Edge TPU"
UNSUPPORTED = "Operation version not supported"

STAGES = """
[[stages]]
name = "export"
uses = "tflite-model"
packages = ["ai-edge-litert==1.2.0"]
with = { model = "doubler.py" }

[[stages]]
name = "compile"
uses = "edgetpu"
with = { min_mapped = 0.5 }
"""
INFER = """
[[stages]]
name = "infer"
uses = "edgetpu-run"
"""


def run(real, folder, compilers, stages=STAGES):
    shutil.copy(HERE / "doubler.py", folder)
    for version, behaviour in compilers.items():
        (folder / version).mkdir()
        shutil.copy(HERE / "edgetpu_compiler", folder / version)
        described = json.dumps({"version": version, **behaviour})
        (folder / version / "behaviour.json").write_text(described)
    folders = ", ".join(f'"{version}" = "{version}"' for version in compilers)
    axis = f"compiler = {{ folders = {{ {folders} }} }}" if compilers else ""
    (folder / "job.toml").write_text(f'[axes]\npython = ["3.11"]\n{axis}\n{stages}')
    return real("run", "job.toml", "--no-bisect")


def test_a_model_that_compiles_onto_the_cpu_fails_with_the_compilers_reason(real, tmp_path):
    compilers = {
        "14.1": {"rows": [["ADD", 3, UNSUPPORTED], ["QUANTIZE", 1, MAPPED]]},
        "16.0": {"rows": [["ADD", 2, MAPPED], ["ADD", 1, UNSUPPORTED], ["QUANTIZE", 1, MAPPED]]},
    }
    result = run(real, tmp_path, compilers)
    old, new = result.cell(compiler="14.1"), result.cell(compiler="16.0")
    assert (old["status"], old["metrics"]["compile.mapped_share"]) == ("fail", 0.25)
    assert f"ADD: {UNSUPPORTED}" in old["message"]
    assert new["status"] == "pass"
    names = ("mapped_ops", "unmapped_ops", "mapped_ADD", "unmapped_ADD")
    assert [new["metrics"][f"compile.{name}"] for name in names] == [3, 1, 2, 1]


def test_the_compilers_own_errors_and_crashes_come_through(real, tmp_path):
    error = "Internal compiler error. Aborting!"
    large = "Compilation failed: Compilation failed due to large activation tensors in model."
    compilers = {
        "15.0": {"error": error},
        "16.0": {"signal": signal.SIGSEGV},
        "16.1": {"error": large},
        "16.2": {"seconds": 600, "rows": [["ADD", 1, MAPPED]]},
    }
    result = run(real, tmp_path, compilers)
    refused = result.cell(compiler="15.0")
    assert (refused["status"], refused["message"]) == ("fail", error)
    assert result.cell(compiler="16.0")["status"] == "crash"
    assert result.cell(compiler="16.1")["message"] == large
    assert result.cell(compiler="16.2")["status"] == "pass", "its own 180 s must not end it"


def test_flags_reach_the_compiler_and_no_release_is_blamed_for_them(real, tmp_path):
    rows = [["ADD", 1, MAPPED]]
    compilers = {
        "15.0": {"rows": rows},
        "16.0": {"error": "Compilation failed: Internal error", "cured_by": "-d", "rows": rows},
        "16.1": {"seconds": 61},
    }
    result = run(real, tmp_path, compilers, STAGES.replace("0.5", '0.5, flags = "-ad -t 60"'))
    assert result.statuses("compiler") == {"15.0": "skip", "16.0": "pass", "16.1": "skip"}
    assert "invalid option -- 'd'" in result.cell(compiler="15.0")["message"]
    assert "-t of 60 seconds" in result.cell(compiler="16.1")["message"]


@pytest.mark.parametrize(
    ("compiler", "package", "version", "is_paired"),
    [
        ("6.3.0 20170516", "tflite_runtime", "2.5.0.post1", True),
        ("6.3.0 20170516", "tflite_runtime", "2.14.0", False),
        ("6.3.0 20170516", "ai_edge_litert", "1.2.0", False),
        ("12.2.0", "tensorflow", "2.17.1", True),
    ],
)
def test_googles_libedgetpu_takes_only_interpreters_of_its_time(
    compiler, package, version, is_paired
):
    label = f"BuildLabel(COMPILER={compiler},DATE=redacted,TIME=redacted), RuntimeVersion(14)"
    assert (why_unpaired(label, package, version) == "") == is_paired


@pytest.mark.slow
@pytest.mark.parametrize(
    ("python", "tensorflow"),
    [("3.7", "1.15.0"), ("3.7", "2.3.0"), ("3.11", "2.15.1"), ("3.11", "2.17.1")],
)
def test_a_keras_model_with_an_open_batch_reaches_the_compiler_with_none(real, python, tensorflow):
    shutil.copy(host.shipped("jobs") / "models/cnn.py", real.folder)
    for name in ("_flatbuffer.py", "_step.py"):
        real.write(f"reader/{name}", (FOLDER / name).read_text())
    check = """
        import os, pathlib
        from reader import _flatbuffer
        model = _flatbuffer.read(pathlib.Path(os.environ["MATRIX_IN"], "convert/model.tflite"))
        assert [port.shape for port in model.inputs] == [[1, 16, 16, 3]], model
        assert "SHAPE" not in model.versions, model
    """
    real.write("check.py", check)
    job = """stages = [
      { name = "export", uses = "keras", with.model = "cnn.py" },
      { name = "convert", uses = "tflite", with.precision = "int8" },
      { name = "interpret", uses = "tflite-run" },
      { name = "check", run = "python check.py", packages = [] },
      { name = "compile", uses = "edgetpu" },
    ]"""
    real.write("job.toml", job)
    cell = real(
        "run", "job.toml", "--python", python, "--axis", f"tensorflow-cpu={tensorflow}"
    ).cell()
    assert (cell["status"], cell["stage"]) == ("unplaceable", "compile"), cell["message"]


def test_without_a_compiler_the_cell_is_unplaceable_and_says_how_to_get_one(real, tmp_path):
    (cell,) = run(real, tmp_path, {}).cells
    assert cell["status"] == "unplaceable"
    assert "matrix images build edgetpu" in cell["message"]


def test_inference_asks_for_an_edge_tpu(real, tmp_path, monkeypatch):
    monkeypatch.setenv("MATRIX_RESOURCES", "edgetpu=0")
    (cell,) = run(real, tmp_path, {"16.0": {"rows": [["ADD", 1, MAPPED]]}}, STAGES + INFER).cells
    assert (cell["status"], cell["stage"]) == ("unplaceable", "infer")


@pytest.mark.slow
def test_a_model_with_nothing_for_the_edge_tpu_does_not_pass_on_the_cpu(
    real, tmp_path, monkeypatch
):
    monkeypatch.setenv("MATRIX_RESOURCES", "edgetpu=1")
    (cell,) = run(real, tmp_path, {"16.0": {"rows": [["ADD", 1, MAPPED]]}}, STAGES + INFER).cells
    assert (cell["status"], cell["stage"]) == ("fail", "infer")
    assert "would run on the CPU" in cell["message"]
