import shutil
from pathlib import Path

import numpy as np
import pytest

JOB = """
[axes]
python = ["3.11"]
ai-edge-litert = ["1.2.0"]

[[stages]]
name = "export"
uses = "tflite-model"
packages = ["ai-edge-litert"]
with = { model = "doubler.py" }

[[stages]]
name = "interpret"
uses = "tflite-run"
"""

INPUTS = np.linspace(-1, 1, 12).reshape(3, 4)


def run(real, folder, *flags):
    (folder / "job.toml").write_text(JOB)
    shutil.copy(Path(__file__).with_name("doubler.py"), folder)
    (cell,) = real("run", "job.toml", *flags).cells
    return cell


@pytest.mark.parametrize(("factor", "status"), [(2, "pass"), (2.3, "mismatch")])
def test_an_int8_model_is_judged_on_the_users_floats(real, tmp_path, factor, status):
    np.savez(tmp_path / "in.npz", x=INPUTS)
    np.savez(tmp_path / "out.npz", twice=factor * INPUTS)
    cell = run(real, tmp_path, "--inputs", "in.npz", "--reference", "out.npz")
    assert cell["status"] == status
    assert cell["metrics"]["interpret.max_error"] == pytest.approx(factor - 2, abs=0.015)
    assert cell["metrics"]["export.version_ADD"] == 2


def test_a_file_that_is_no_tflite_model_is_named(real, tmp_path):
    (tmp_path / "mine.tflite").write_text("version https://git-lfs.github.com/spec/v1")
    cell = run(real, tmp_path, "--set", "export.model=mine.tflite")
    assert (cell["status"], cell["stage"]) == ("fail", "export")
    assert "not a TFLite model" in cell["message"]


@pytest.mark.slow
def test_an_older_interpreter_refuses_the_newer_transposed_convolution(real):
    axes = ["--axis", "tensorflow=2.2.0,2.3.0", "--axis", "runtime=2.2.0"]
    result = real("run", "edgetpu-transpose-conv", "--no-bisect", *axes)
    old, new = (result.cell(tensorflow=v, runtime="2.2.0") for v in ("2.2.0", "2.3.0"))
    assert (old["status"], old["metrics"]["convert.version_TRANSPOSE_CONV"]) == ("pass", 2)
    assert (new["status"], new["metrics"]["convert.version_TRANSPOSE_CONV"]) == ("fail", 3)
    assert "'TRANSPOSE_CONV' version '3'" in new["message"]
