"""What steps install and write when they are for a GPU or an Edge TPU."""

import os
from pathlib import Path

import pytest

from matrix.config.load import load
from matrix.config.options import Options
from tests.watching import rows

CARD = {
    "PATH": f"{Path(__file__).parents[1] / 'executor/devices'}:{os.environ['PATH']}",
    "CARDS": "0, GPU-ab0, NVIDIA A100, 40960, 535.104.05, 8.0",
}


def stages(folder, text):
    (folder / "job.toml").write_text(text)
    return load(Options(job=str(folder / "job.toml"))).stages


@pytest.mark.parametrize(
    ("stage", "package"),
    [
        ('with.provider = "CUDAExecutionProvider", env.A = "{a}"', "onnxruntime-gpu"),
        ('with.provider = "{a}"', "onnxruntime-gpu"),
        ('with.provider = "cpu", env.A = "{a}"', "onnxruntime"),
        ('with.provider = "{a}", resources.gpu = 0', "onnxruntime"),
    ],
)
def test_a_step_that_is_always_on_a_gpu_names_only_the_gpus_package(tmp_path, stage, package):
    job = f"""axes.a.values = ["cuda", "tensorrt"]
        stages = [{{ name = "infer", uses = "onnxruntime", {stage} }}]"""
    assert set(stages(tmp_path, job)["infer"].requirements) == {package, "numpy"}


def test_an_index_needs_no_cpu_package_for_an_axis_whose_step_is_on_a_gpu(matrix, index):
    index.add("numpy", "1.0")
    for version in ("1.21.0", "1.22.0"):
        index.add("onnxruntime-gpu", version)
    matrix.write("job.toml", 'stages = [{ name = "infer", uses = "onnxruntime" }]')
    flags = ("--set", "infer.provider=cuda", "--axis", "onnxruntime=all", "--no-bisect")
    assert len(matrix("run", "job.toml", *flags, **CARD).cells) == 2
    found = rows(matrix.folder, "SELECT * FROM packages WHERE package LIKE 'onnx%'")
    assert {(row["package"], row["version"]) for row in found} == {
        ("onnxruntime-gpu", "1.21.0"),
        ("onnxruntime-gpu", "1.22.0"),
    }


def test_only_a_model_for_the_edge_tpu_gets_static_shapes_unasked(tmp_path):
    found = stages(
        tmp_path,
        """stages = [
          { name = "plain", uses = "tflite" },
          { name = "fixed", uses = "tflite", needs = [] },
          { name = "open", uses = "tflite", with.static_shapes = false, needs = [] },
          { name = "compile", uses = "edgetpu", needs = ["fixed", "open"] },
        ]""",
    )
    chosen = [found[name].options.get("static_shapes") for name in ("plain", "fixed", "open")]
    assert chosen == [None, True, False]


def test_the_edge_tpus_default_runtime_is_of_libedgetpus_time_unless_one_is_named(tmp_path):
    found = stages(
        tmp_path,
        """axes.python = ["3.12"]
        stages = [
          { name = "default", uses = "edgetpu-run" },
          { name = "pinned", uses = "edgetpu-run", packages = ["tflite-runtime==2.14.0"] },
          { name = "cpu", uses = "tflite-run", packages = ["tflite-runtime"] },
        ]""",
    )
    assert {name: (s.python, s.axes, *s.requirements) for name, s in found.items()} == {
        "default": ("3.9", (), "tflite-runtime==2.7.0", "numpy<2"),
        "pinned": (None, ("python",), "tflite-runtime==2.14.0", "numpy"),
        "cpu": (None, ("python",), "tflite-runtime", "numpy<2"),
    }
