"""Which outputs are judged against which, through the real command and real runtimes."""

import subprocess
import sys

import numpy as np
import pytest

from matrix.config.load import load
from matrix.config.options import Options
from matrix.errors import InputError
from matrix.runner.layout import _with_folders
from tests.watching import rows

MODEL = """
    import onnx.parser

    def build(body="y = Relu(x)"):
        head = '<ir_version: 9, opset_import: ["" : 19]>'
        graph = "one (float[1, 1, 4, 1] x) => (float[1, 1, 4, 1] y)"
        return onnx.parser.parse_model(f"{head} {graph} {{ {body} }}")
"""
OPTIMISE = """
    import sys, onnx
    from model import build

    onnx.save(build("y = Neg(x)" if sys.argv[1] == "corrupts" else "y = Relu(x)"), sys.argv[2])
"""
CHAIN = """
    python = "3.11"
    axes.optimiser = { values = ["corrupts", "sound"] }
    axes.onnxruntime = ["1.20.1"]

    [[stages]]
    name = "export"
    uses = "onnx"
    with = { model = "model.py" }
    %s
    [[stages]]
    name = "optimise"
    run = "python optimise.py {optimiser} {out}/model.onnx"
    packages = ["onnx"]
    files = ["optimise.py", "model.py"]

    [[stages]]
    name = "infer"
    uses = "onnxruntime"
"""
ORIGINAL = '[[stages]]\n    name = "original"\n    uses = "onnxruntime"\n'
WRITE = """
    import sys, numpy

    numpy.savez(sys.argv[1], y=numpy.arange(4.0) * int(sys.argv[2]))
"""
COMMAND = ("--python", "3.11", "--with", "numpy", "--file", "write.py", "--param", "factor=1,0")
COMMAND += ("--", "python", "write.py", "{out}/outputs.npz", "{factor}")


def executed(folder, run):
    return {row["stage"] for row in rows(folder, f"SELECT stage FROM attempts WHERE run = {run}")}


@pytest.mark.parametrize(
    "original",
    [ORIGINAL, pytest.param("", marks=pytest.mark.slow)],
    ids=["run by a stage", "run by no stage"],
)
def test_the_source_model_is_the_reference_for_what_an_optimiser_made(real, original):
    for name, text in (("model.py", MODEL), ("optimise.py", OPTIMISE)):
        real.write(name, text)
    real.write("job.toml", CHAIN % original)
    first = real("run", "job.toml", "--no-bisect")
    assert first.statuses("optimiser") == {"corrupts": "mismatch", "sound": "pass"}
    cell = first.cell(optimiser="corrupts")
    assert (cell["stage"], cell["target"]) == ("infer", "infer")
    assert cell["signature"] == "mismatch: output y differs from the reference by <n>"
    assert "cosine" in cell["message"] and cell["metrics"]["infer.share"] == 1

    again = real("run", "job.toml", "--no-bisect", "--set", "infer.atol=5")
    assert set(again.statuses("optimiser").values()) == {"pass"}
    assert executed(real.folder, again.run) == {"infer.judge"}


@pytest.mark.slow
def test_a_command_is_judged_exported_and_reproduced(real):
    real.write("write.py", WRITE)
    np.savez(real.folder / "ref.npz", y=np.arange(4.0))
    found = real("run", "--reference", "ref.npz", *COMMAND)
    assert found.statuses("factor") == {"1": "pass", "0": "mismatch"}
    assert [f["stage"] for f in found.findings] == ["command"]

    real.plain("export", "--cell", found.cell(factor="0")["id"], "--output", "kept")
    assert not np.load(real.folder / "kept/command/outputs.npz")["y"].any()
    assert real.plain("repro", "1", "--with-model").code == 0
    script = [sys.executable, real.folder / "repro-1/repro.py"]
    done = subprocess.run(script, capture_output=True, text=True)
    assert done.returncode == 0 and "mismatch: output y" in done.stdout, done.stdout + done.stderr

    real.write("mine.py", "def is_quiet(outputs, reference): return not outputs['y'].any()")
    own = real("run", "--no-bisect", "--check", "mine.py:is_quiet", *COMMAND)
    assert own.statuses("factor") == {"1": "mismatch", "0": "pass"}
    assert executed(real.folder, own.run) == {"command.judge"}

    unused = real("run", "--reference", "ref.npz", "--python", "3.11", "--", "true")
    assert unused.code == 2 and "nothing used the reference" in unused.stderr


@pytest.mark.slow
def test_a_third_opinion_overrules_the_oldest_release_on_many_batches(real):
    pool = "y = AveragePool <kernel_shape = [2, 1], pads = [0, 0, 1, 0], count_include_pad = 1> (x)"
    real.write("model.py", MODEL.replace("y = Relu(x)", pool))
    stages = CHAIN[CHAIN.index("    [[stages]]") : CHAIN.index("%s")] + ORIGINAL
    real.write("job.toml", 'python = "3.11"\naxes.onnxruntime = ["1.24.4", "1.25.0"]\n' + stages)
    # The fault is in the last row, so only the last batch shows it.
    np.savez(real.folder / "in.npz", np.float32([[2, 4, 6, 0], [2, 4, 6, 8]]).reshape(2, 1, 4, 1))
    found = real("run", "job.toml", "--no-bisect", "--inputs", "in.npz")
    assert found.statuses("onnxruntime") == {"1.24.4": "mismatch", "1.25.0": "pass"}
    assert found.cell(onnxruntime="1.24.4")["metrics"]["original.batches"] == 2
    assert "evaluator agrees with original onnxruntime=1.25.0" in found.notes[0]


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ("cosine", "no condition"),
        ("cosin>=0.9", "cosine"),
        ("cosine>=high", "no number"),
        ("top1>=99", "at most 1"),
        ("gone.py:fits", "cannot be read"),
        ("mine.py:fitz", "fits"),
    ],
)
def test_a_bad_check_is_refused_before_anything_runs(tmp_path, monkeypatch, check, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def fits(outputs, reference): ...")
    with pytest.raises(InputError, match=message):
        load(Options(command=["true"], check=[check]))


@pytest.mark.parametrize(
    ("word", "is_replaced"),
    [
        ("{out}/model.onnx", True),
        ("--out={out}", True),
        ("out={out}", True),
        ("numpy.savez('{out}/outputs.npz')", True),
        ("echo ${out}", False),
        ("out = 3; print(f'{out}')", False),
        ("for out in 'ab': print(f'{out}')", False),
    ],
)
def test_out_is_the_folder_unless_the_command_has_a_variable_of_that_name(word, is_replaced):
    assert (_with_folders(word, []) != word) == is_replaced
    assert _with_folders(word, ["out"]) == word


@pytest.mark.slow
def test_the_shipped_job_judges_steps_of_ones_own(real):
    found = real("run", "onnxsim-openvino", "--axis", "openvino=latest")
    assert found.boundaries == [("fix", "onnxsim", "0.6.5", "0.7.0")]
    assert found.cell(onnxsim="0.7.3")["metrics"]["infer.max_error"] < 1e-5
