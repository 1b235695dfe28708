"""With no axis and no package named, each step gets today's releases, and these must work."""

import json
import shutil
from pathlib import Path

import pytest

from matrix import host
from matrix.config import steps
from matrix.config.load import load
from matrix.config.options import Options

pytestmark = pytest.mark.slow
ONNX = """
import onnx.parser
model = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["" : 17]>
    square (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, x) }''')
"""
# TensorFlow 2.22 allows NumPy 2.6, and cannot be imported beside it.
OLDER_NUMPY = 'packages = ["numpy<2.6"]'
STAGES = {
    "keras": f'with.model = "cnn.py", {OLDER_NUMPY}',
    "tf2onnx": OLDER_NUMPY,
    "tflite": OLDER_NUMPY,
    "onnx": 'with.model = "square.py"',
    "tflite-model": 'with.model = "doubler.py", packages = ["ai-edge-litert"]',
    "nuitka": 'with = { program = "word_count.py", flags = "--lto=no" }, python = "3.14"',
}
CHAINS = [
    "keras tf2onnx onnxruntime",
    "keras tflite tflite-run",
    "onnx tvm",
    "onnx iree iree-run",
    "nuitka",
]


def write_job(real, chain, **settings):
    for name in ("cnn.py", "word_count.py"):
        shutil.copy(host.shipped("jobs") / "models" / name, real.folder)
    shutil.copy(Path(__file__).with_name("doubler.py"), real.folder)
    real.write("square.py", ONNX)
    given = STAGES | settings
    tables = (
        f'{{ name = "{n}", uses = "{n}", {given.get(n, "env = {}")} }}' for n in chain.split()
    )
    return real.write("job.toml", f"stages = [{', '.join(tables)}]")


def test_no_step_is_left_out():
    # edgetpu installs nothing, and edgetpu-run has the last test.
    tested = {"tflite-model", "edgetpu", "edgetpu-run", *" ".join(CHAINS).split()}
    assert tested == set(filter(steps.is_built_in, steps.names()))


@pytest.mark.parametrize("chain", CHAINS)
def test_the_defaults_load_a_model(real, chain):
    cell = real("run", write_job(real, chain)).cell()
    assert cell["status"] == "pass", cell["message"]


def test_nuitka_is_not_blamed_for_an_interpreter_without_libpython(real):
    job = write_job(real, "nuitka", nuitka=STAGES["nuitka"].replace("3.14", "3.15"))
    cell = real("run", job).cell()
    assert (cell["status"], "no libpython" in cell["message"]) == ("unplaceable", True)


def test_the_edge_tpus_default_interpreter_loads_a_model(real):
    """On the CPU, by tflite-run: the two steps share all but the delegate."""
    job = write_job(real, "tflite-model edgetpu-run")
    stage = load(Options(job=str(job))).stages["edgetpu-run"]
    same = f'python = "{stage.python}", packages = {json.dumps(stage.requirements)}'
    cell = real("run", write_job(real, "tflite-model tflite-run", **{"tflite-run": same})).cell()
    assert cell["status"] == "pass", cell["message"]
