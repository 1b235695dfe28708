"""The compiler here is the stand-in beside this file: these tests show how its output is read."""

import json
import shutil
import signal
from pathlib import Path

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
    result = run(real, tmp_path, {"15.0": {"error": error}, "16.0": {"signal": signal.SIGSEGV}})
    refused = result.cell(compiler="15.0")
    assert (refused["status"], refused["message"]) == ("fail", error)
    assert result.cell(compiler="16.0")["status"] == "crash"


def test_without_a_compiler_the_cell_is_unplaceable_and_says_how_to_get_one(real, tmp_path):
    (cell,) = run(real, tmp_path, {}).cells
    assert cell["status"] == "unplaceable"
    assert "matrix images build edgetpu" in cell["message"]


def test_inference_asks_for_an_edge_tpu(real, tmp_path, monkeypatch):
    monkeypatch.setenv("MATRIX_RESOURCES", "edgetpu=0")
    (cell,) = run(real, tmp_path, {"16.0": {"rows": [["ADD", 1, MAPPED]]}}, STAGES + INFER).cells
    assert (cell["status"], cell["stage"]) == ("unplaceable", "infer")


def test_a_model_with_nothing_for_the_edge_tpu_does_not_pass_on_the_cpu(
    real, tmp_path, monkeypatch
):
    monkeypatch.setenv("MATRIX_RESOURCES", "edgetpu=1")
    (cell,) = run(real, tmp_path, {"16.0": {"rows": [["ADD", 1, MAPPED]]}}, STAGES + INFER).cells
    assert (cell["status"], cell["stage"]) == ("fail", "infer")
    assert "would run on the CPU" in cell["message"]
