"""The three CUDA steps on a real GPU, and what can be shown of them without one."""

import shutil
import subprocess

import numpy as np
import pytest

from matrix.steps import _cuda
from matrix.steps._step import UNPLACEABLE_EXIT

MODEL = """
import onnx.parser
model = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["" : 17]>
    square (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, x) }''')
"""
EXPORT = """
axes.python = ["3.11"]

[[stages]]
name = "model"
uses = "onnx"
with = { model = "model.py" }
"""
STAGE = '\n[[stages]]\nname = "{0}"\nuses = "{0}"\nwith = {{ {1} = "cuda" }}\n'
CHAINS = {
    "onnxruntime": STAGE.format("onnxruntime", "provider"),
    "tvm": STAGE.format("tvm", "target"),
    "iree-run": STAGE.format("iree", "backend") + STAGE.format("iree-run", "backend"),
}


def has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    return b"GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout


def run(real, stages, judging=("--reference", "out.npz")):
    real.write("model.py", MODEL)
    real.write("job.toml", EXPORT + stages)
    x = np.arange(4.0).reshape(2, 2)
    np.savez(real.folder / "in.npz", x=x)
    np.savez(real.folder / "out.npz", y=x @ x)
    [cell] = real("run", "job.toml", "--inputs", "in.npz", *judging).cells
    return cell


@pytest.mark.slow
@pytest.mark.skipif(not has_gpu(), reason="there is no NVIDIA GPU")
@pytest.mark.parametrize("step", CHAINS)
def test_a_step_computes_on_the_gpu_with_no_package_named(real, step):
    cell = run(real, CHAINS[step])
    assert cell["status"] == "pass", cell["message"]
    assert cell["metrics"][f"{step}.max_error"] == 0


@pytest.mark.slow
def test_iree_compiles_for_cuda_without_a_gpu_and_for_an_old_one(real):
    inspect = """
[[stages]]
name = "inspect"
run = '''sh -c 'grep -aq "^.target sm_60" "$MATRIX_IN"/iree/model.vmfb' '''
packages = []
"""
    cell = run(real, STAGE.format("iree", "backend") + inspect, judging=())
    assert cell["status"] == "pass", cell["message"]


@pytest.mark.parametrize(
    "message",
    [
        "libcudnn.so.9: cannot open shared object file: No such file or directory",
        "CUDA driver version is insufficient for CUDA runtime version",
        "CUDA-capable device(s) is/are busy or unavailable",
        "no kernel image is available for execution",
    ],
)
def test_what_the_machine_lacks_is_not_the_releases_failure(message, capsys):
    with pytest.raises(SystemExit) as ending, _cuda.sparing_the_release():
        raise RuntimeError(f"while starting\ncuda_call.cc:122 {message}\nat line 3")
    assert ending.value.code == UNPLACEABLE_EXIT
    assert capsys.readouterr().err == f"unplaceable: {message}\n"


@pytest.mark.parametrize(
    "message",
    [
        "libtvm_runtime_cuda.so: cannot open shared object file: No such file or directory",
        "libcurl.so.4: cannot open shared object file: No such file or directory",
        "CUDA failure 700: an illegal memory access was encountered",
    ],
)
def test_a_releases_own_error_stays_its_own(message):
    with pytest.raises(RuntimeError), _cuda.sparing_the_release():
        raise RuntimeError(message)
