import subprocess
import sys
import zipfile
from pathlib import Path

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


def test_the_wheel_carries_its_jobs_and_images(tmp_path):
    subprocess.run([find_uv_bin(), "build", "--quiet", "--wheel", "-o", tmp_path, ROOT], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    program = """
from matrix.sandbox.images import tag
from matrix.spec.load import Options, load
import matrix.db.frames, matrix.run, sys
job = load(Options(job="tf-onnx"))
print(job.folder / job.stages["export"].options["model"], tag("cuda"), *sys.modules)
"""
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path / "site", text=True
    )
    model, image, *imported = output.split()
    assert Path(model).is_file()
    assert Path(model).is_relative_to(tmp_path)
    assert image.startswith("matrix-cuda:")
    assert not {"ray", "tensorflow", "onnx"} & set(imported)
