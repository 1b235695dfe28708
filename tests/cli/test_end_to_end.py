import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

ROOT = Path(__file__).parents[2]


def test_real_onnx_runtime_broke_default_providers_in_1_16_0_and_fixed_them_in_1_16_1(real):
    real.write(
        "check.py",
        """
        import onnx.parser, onnxruntime
        model = onnx.parser.parse_model('''
            <ir_version: 7, opset_import: ["" : 13]>
            negate (float[3] x) => (float[3] y) { y = Neg(x) }
        ''')
        onnxruntime.InferenceSession(model.SerializeToString())
        """,
    )
    result = real(
        *("run", "--axis", "onnxruntime=1.15.1,1.16.0,1.16.3", "--python", "3.10"),
        *("--with", "onnx==1.12.0", "--", "python", "check.py"),
    )
    assert result.boundaries == [
        ("break", "onnxruntime", "1.15.1", "1.16.0"),
        ("fix", "onnxruntime", "1.16.0", "1.16.1"),
    ]
    assert "providers" in result.findings[0]["signature"]


def test_the_wheel_works_in_an_empty_environment_outside_the_checkout(
    matrix, index, tmp_path_factory
):
    place, uv = tmp_path_factory.mktemp("installed"), find_uv_bin()
    subprocess.run([uv, "build", "--quiet", "--wheel", "-o", place, ROOT], check=True)
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, place / "env"], check=True)
    python, (wheel,) = place / "env/bin/python", place.glob("*.whl")
    subprocess.run([uv, "pip", "install", "--quiet", "--python", python, wheel], check=True)

    def installed(*words, program=place / "env/bin/matrix", **variables):
        variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "MATRIX_DB": ""} | variables
        return subprocess.check_output(
            [program, *words], cwd=matrix.folder, env=variables, text=True
        )

    index.add("onnxruntime", "1.0")
    installed("init")
    done = json.loads(installed(*matrix.words("run", "job.toml"), **matrix.variables))
    assert [cell["status"] for cell in done["cells"]] == ["pass"]
    plan = json.loads(installed("run", "tf-onnx", "--dry-run", "--json"))
    assert list(plan["stages"]) == ["export", "convert", "infer"]
    script = "import matrix.bisection.run, sys\n"
    script += "print(matrix.sandbox.images.tag('cuda'), *sys.modules)"
    image, *imported = installed("-c", script, program=python).split()
    assert image.startswith("matrix-cuda:")
    assert not {"ray", "tensorflow", "onnx"} & set(imported)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "axes"), [("sklearn-onnx", []), ("torch-onnx", ["--axis", "torch=2.9.1"])]
)
def test_another_framework_reaches_onnx_runtime_with_its_own_outputs(real, job, axes):
    cells = real("run", job, *axes).cells
    assert {cell["status"] for cell in cells} == {"pass"}
    assert all(cell["metrics"]["infer.max_error"] < 1e-4 for cell in cells)
