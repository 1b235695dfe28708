"""The scripts of a bug report are run as a maintainer would: they fail on the bad side alone."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from matrix import host
from matrix.cache.directory import Cache, remove
from matrix.db import answers
from matrix.db.database import open_database
from matrix.repro.case import load
from matrix.repro.replay import Replay
from matrix.repro.script_data import ScriptData
from matrix.repro.tool_scripts import ToolScripts

PROCESS = ("--sandbox", "process")
JOB = """
python = "3.11"
axes.{axis} = {versions}

[[stages]]
name = "model"
uses = "onnx"
packages = ["onnx==1.16.1"]
with.model = "net.py"

[[stages]]
name = "{step}"
uses = "{step}"
"""
NET = '''
import onnx.parser
model = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 18]>
    secret (float[1, 1, 4, 4] x) => (float[1, 1, 4, 4] y)
    <int64[8] pads = {{0, 0, 1, 1, 0, 0, 1, 1}}> {{ {} }}
""")
'''
PADDED = "p = Pad (x, pads)  y = AveragePool <kernel_shape = [3, 3], pads = [0, 0, 0, 0]> (p)"


def model_job(real, step, axis, versions, nodes):
    real.write("net.py", NET.format(nodes))
    return real.write("job.toml", JOB.format(step=step, axis=axis, versions=json.dumps(versions)))


def report_of(real, *subject):
    """The report, with its scripts saved and the files that it says they read."""
    shown = real.plain("show", *subject, "--markdown")
    assert shown.code == 0 and "_matrix_steps" not in shown.stdout, shown.stdout + shown.stderr
    for name, text in re.findall(r"(?s)`(repro_\S+)`:\n\n```python\n(.*?)\n```", shown.stdout):
        assert "matrix" not in text and text.count("\n") < 40
        (real.folder / name).write_text(text)
    if export := re.search(r"`matrix (export --cell (\d+))`", shown.stdout):
        shutil.rmtree(real.folder / f"export-cell-{export[2]}", ignore_errors=True)
        assert real.plain(*export[1].split()).code == 0
    return shown.stdout


def ran(real, report, cell, folder=None):
    """How the first script that fails ends, or else the last, each in its stage's environment."""
    stages = re.findall(r"python repro_(\S+)\.py", report)
    assert stages, report
    for stage in stages:
        command = ("sh", "-c", f'cd "$0" && python repro_{stage}.py', folder or real.folder)
        done = real.plain("shell", "--cell", cell, "--stage", stage, *PROCESS, "--", *command)
        if done.code:
            break
    return done


def sides(real):
    with open_database(real.folder / "results/matrix.db") as db:
        case = load(db, 1, None)
        return case.good.cell["cell"], case.bad.cell["cell"]


def check(real, said, folder=None):
    report, (good, bad) = report_of(real, 1), sides(real)
    for script in real.folder.glob("repro_*.py") if folder else ():
        shutil.copy(script, folder)
    failed, passed = (ran(real, report, cell, folder) for cell in (bad, good))
    assert failed.code and said in failed.stderr + failed.stdout, report + failed.stderr
    assert passed.code == 0, report + passed.stderr
    return report


def explained(real, suspects):
    with open_database(real.folder / "results/matrix.db") as db:
        db.execute("UPDATE runs SET verb = 'explain' WHERE id = 1")
        answers.save(db, 1, load(db, 1, None).answers_key, {"suspects": suspects}, is_found=True)


@pytest.mark.slow
def test_wrong_numbers_show_in_onnx_runtimes_own_api(real):
    job = model_job(real, "onnxruntime", "onnxruntime", ["1.18.1", "1.19.0"], PADDED)
    real("run", job, *PROCESS)
    node = {"kind": "node", "name": "pool_7", "operator": "AveragePool", "before": 0, "after": 0.4}
    explained(real, [node])
    report = check(real, "Not equal to tolerance")
    assert "onnxruntime.InferenceSession(" in report and host.cpu_model() in report
    assert "first node that differs: pool_7 AveragePool; error 0 before, 0.4 after" in report

    with open_database(real.folder / "results/matrix.db") as db:
        lost = load(db, 1, None).bad.attempts["onnxruntime"]
        remove(Cache.default().root / "artefacts" / lost)
        assert report_of(real, 1) == report
        step = {"name": "onnxruntime.latency_ms", "before": 1, "after": 2, "ratio": 2}
        metric = json.dumps(step | {"direction": "up"})
        db.execute("UPDATE boundaries SET kind = 'metric', attempt = NULL, metric = ?", [metric])
    timed = ran(real, report_of(real, 1), sides(real)[1])
    assert re.search(r"\d ms\s*$", timed.stdout), timed.stderr


@pytest.mark.slow
def test_a_users_own_files_are_read_and_an_anonymized_model_is_in_the_script(
    real, tmp_path_factory
):
    job = model_job(real, "onnxruntime", "onnxruntime", ["1.18.1"], PADDED)
    (cell,) = real("run", job, *PROCESS, "--db", "maker.db").cells
    real.plain("export", "--cell", cell["id"], "--output", "made", "--db", "maker.db")
    shutil.copy(real.folder / "made/model/model.onnx", real.folder / "mine.onnx")
    np.savez(real.folder / "mine.npz", x=np.arange(16, dtype="float32").reshape(1, 1, 4, 4))
    flags = ("--python", "3.11", "--inputs", "mine.npz", *PROCESS)
    real("run", "mine.onnx", "--axis", "onnxruntime=1.18.1,1.19.0", *flags)
    assert "It reads `mine.onnx`, `mine.npz`." in check(real, "Not equal to tolerance")

    real("reduce", 1)
    report = check(real, "Not equal to tolerance")
    assert "It reads `reduced-1.onnx`" in report and "`1 Pad, 1 AveragePool`" in report

    real("reduce", 1, "--anonymize")
    explained(real, [{"kind": "node", "name": "secret_7", "operator": "AveragePool"}])
    report = check(real, "Not equal to tolerance", tmp_path_factory.mktemp("empty"))
    assert "It reads" not in report and "secret" not in report


@pytest.mark.slow
def test_nan_shows_in_tvms_own_api(real):
    pool = "y = LpPool <p = 3, kernel_shape = [3, 3], strides = [1, 1], pads = [1, 1, 1, 1]> (x)"
    real("run", model_job(real, "tvm", "apache-tvm", ["0.25.0.post1", "0.26.0"], pool), *PROCESS)
    check(real, "nan")


@pytest.mark.slow
def test_a_compile_error_shows_with_irees_own_programs(real):
    real(
        *("run", "iree-vulkan-nasnet", "--axis", "iree-base-compiler=3.6.0,3.7.0"),
        *("--param", "backend=vulkan-spirv"),
    )
    check(real, "error: ")


@pytest.mark.slow
def test_an_invalid_model_shows_with_tf2onnxs_own_command(real):
    real("run", "tf2onnx-opset11", "--axis", "tf2onnx=1.5.3,1.5.4", "--param", "opset=11", *PROCESS)
    check(real, "ValidationError")


@pytest.mark.slow
def test_a_miscompiled_program_shows_with_nuitkas_own_command(real):
    (cell,) = real("run", "nuitka-opcode", "--axis", "nuitka=1.9.7", "--no-bisect").cells
    report_of(real, "--cell", cell["id"])
    script = (real.folder / "repro_compile.py").read_text()
    done = real.plain("shell", "--cell", cell["id"], "--", "python", "-c", script)
    assert done.code and "SystemError" in done.stderr + done.stdout


CHAINS = """
python = "3.11"

[[stages]]
name = "export"
uses = "keras"
packages = ["tensorflow-cpu==2.15.1"]
with.model = "{models}/cnn.py"

[[stages]]
name = "to-lite"
uses = "tflite"
packages = ["tensorflow-cpu==2.15.1"]
with.precision = "int8"

[[stages]]
name = "lite"
uses = "tflite-run"
packages = ["tensorflow-cpu==2.15.1"]
with = {{ atol = 0, rtol = 0 }}

[[stages]]
name = "to-onnx"
uses = "tf2onnx"
needs = ["export"]
packages = ["tensorflow-cpu==2.15.1", "tf2onnx==1.16.1"]
with = {{ route = "from_keras", opset = 17 }}

[[stages]]
name = "ort"
uses = "onnxruntime"
packages = ["onnxruntime==1.18.1"]
with = {{ atol = 0, rtol = 0 }}

[[stages]]
name = "compile"
uses = "iree"
needs = ["to-onnx"]
packages = ["iree-base-compiler==3.7.0"]

[[stages]]
name = "vm"
uses = "iree-run"
packages = ["iree-base-runtime==3.7.0"]
with = {{ atol = 0, rtol = 0 }}
"""


@pytest.mark.slow
def test_chains_of_scripts_give_the_very_numbers_that_the_steps_gave(real):
    job = real.write("job.toml", CHAINS.format(models=host.shipped("jobs") / "models"))
    cells = real("run", job, *PROCESS).cells
    assert [cell["status"] for cell in cells] == ["mismatch"] * 3
    for cell in cells:
        real.plain("export", "--cell", cell["id"])
        with open_database(real.folder / "results/matrix.db") as db:
            finding = {"cause": [{"stage": "export"}], "metric": None}
            case = replace(load(db, None, cell["id"]), finding=finding)
            replay = Replay(db=db, cache=Cache.default(), case=case, sandbox=None, notice=print)
            scripts = ToolScripts(case=case, data=ScriptData(replay=replay, small=None)).all()
        assert len(scripts) >= 2
        for stage, text in scripts.items():
            (real.folder / f"repro_{stage}.py").write_text(text)
        said = ran(real, " ".join(f"python repro_{s}.py" for s in scripts), cell["id"]).stderr
        found = re.search(r"(?s)tolerance rtol=0, atol=(\S+).*?absolute difference.*?: (\S+)", said)
        assert found and 1.2 < float(found[2]) / float(found[1]) < 3, said
