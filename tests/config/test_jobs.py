import re
import sys
from pathlib import Path

import pytest

from matrix import host
from matrix.config.ends import load_bisection
from matrix.config.load import load
from matrix.config.options import Options
from matrix.errors import InputError
from matrix.runner.setup import set_up

STAGE = '[[stages]]\nname = "check"\nrun = "true"\n'


@pytest.fixture
def prepare(tmp_path, index, monkeypatch):
    """Load a job and check it against the index, as every run does first."""
    index.history("lib", ["", "", ""])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(host.VARIABLES, "MATRIX_CACHE", str(tmp_path / "cache"))

    def prepare(text=None, **flags):
        if text is not None:
            Path("job.toml").write_bytes(text.encode())
            flags["job"] = "job.toml"
        job = load(Options(index_url=index.url, python=sys.executable, **flags))
        return set_up(job, tmp_path / "none.db", print)

    return prepare


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STAGE + "timeuot = 3", 'stage "check": there is no key "timeuot". Did you mean "timeout"'),
        (STAGE + "timeout = -3", 'stage "check", timeout: -3'),
        (STAGE + "resources = { memory = 'lots' }", "resources, memory: 'lots'"),
        (STAGE + "fail_if_log = '('", '"(" is not a regular expression'),
        (STAGE + "files = ['gone.txt']", 'stage "check": no file matches "gone.txt"'),
        (STAGE + "needs = ['chek']", 'it needs "chek", no stage. Did you mean "check"'),
        (STAGE + "packages = ['nothing']", 'the index has no package "nothing"'),
        (STAGE + "packages = ['lib==1.1.5']", "no release 1.1.5. Nearest: 1.1, 1.2"),
        (STAGE + STAGE, "two stages have this name"),
        (STAGE + "needs = ['b']\n[[stages]]\nname = 'b'\nrun = 'x'", "a cycle of stages"),
        ("[[stages]]\nname = 'a'\nrun = 'python gone.py'", 'there is no file "gone.py"'),
        ("[[stages]]\nname = 'a'\nrun = 'echo \"'", "a quotation is not closed"),
        ("[[stages]]\nname = 'a'\nuses = 'kerass'", 'no step "kerass". Did you mean "keras"'),
        ("[[stages]]\nname = 'a'\nuses = 'keras'", 'option "model": it is required'),
        ("[[stages]]\nname = 'a'\nuses = 'tf2onnx'\nwith.opset = 'x'", '"x" is not of type int'),
        ("[[stages]]\nrun = 'true'", "stage 1, name: this key is required"),
        (
            "axes.lib = ['1.1.5']\n" + STAGE,
            'axis "lib": there is no release 1.1.5. Nearest: 1.1, 1.2',
        ),
        ("axes.lib = '>5'\n" + STAGE, 'no release is in ">5". They run from 1.0 to 1.2'),
        ("axes.lib = 'latest:0'\n" + STAGE, "write a count"),
        ("axes.lib = []\n" + STAGE, "versions is empty"),
        ("axes.opset = [13]\n" + STAGE, "a parameter is given with --param"),
        ("axes.opset.values = [13]\n" + STAGE, 'axis "opset": no stage uses it'),
        ("axes.date = ['2024-13-01']\n" + STAGE, '"2024-13-01" is no date'),
        ("axes.lib = 'all'\n[[exclude]]\nlibb = '1.0'\n" + STAGE, 'no axis "libb"'),
        ("axes.lib = 'all'\n[[exclude]]\nlib = '>0'\n" + STAGE, "every cell is excluded"),
        ("axes = {a = {package='lib', versions='all'}, lib = 'all'}\n" + STAGE, "both give it lib"),
        ("as_of = 'soon'\n" + STAGE, '"soon" is no date'),
        ("[[stages]]\nname = 'é'\nrun = 'true'", "name: 'é' will not do. Use A-Z"),
        ("[axes", "job.toml is not a TOML job file"),
        ("", "stages: this key is required"),
    ],
)
def test_a_bad_job_is_refused_with_the_place_and_the_value(prepare, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        prepare(text)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"axes": ["lib"]}, "write NAME=VALUES"),
        ({"parameters": ["opset="]}, "values is empty"),
        ({"settings": ["other.x=1"]}, 'there is no stage "other"'),
        ({"env": ["NOVALUE"]}, "write NAME=VALUE"),
        ({"further": ["lib=1"]}, "is not a requirement"),
        ({"further_files": ["gone.txt"]}, "No such file"),
        ({"memory": "12"}, "such as 2GB"),
        ({"inputs": "in.npz"}, "no step of this job takes it"),
        ({"find_links": ["gone"]}, 'there is no folder "gone"'),
        ({"job": "tf-onnx"}, "not both"),
        ({"parameters": [f"p{n}=1,2,3,4,5,6,7,8" for n in range(9)]}, "more than the limit"),
    ],
)
def test_a_bad_flag_is_refused_with_the_way_out(prepare, flags, message):
    with pytest.raises(InputError, match=re.escape(message)):
        prepare(command=["true"], **flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"job": "modle.onnx"}, 'there is no model "modle.onnx"'),
        ({"job": "model.pt"}, "there is no chain for this format"),
        ({"job": "tf-onx"}, 'Did you mean "tf-onnx"'),
        ({"axes": ["onnxruntim=1.16.3"]}, 'Did you mean "onnxruntime"'),
        ({"parameters": ["optimization=none,all"]}, "--set infer.optimization={optimization}"),
        ({"inputs": "model.pt"}, "--inputs: model.pt is no .npz file"),
        ({"gpu": 1}, "For a step on a GPU: --set infer.provider=cuda."),
    ],
)
def test_a_slip_with_a_model_file_is_refused_with_the_way_out(prepare, flags, message):
    for name in ("model.onnx", "model.pt"):
        Path(name).write_bytes(b"\0")
    with pytest.raises(InputError, match=re.escape(message)):
        prepare(**{"job": "model.onnx"} | flags)


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ([], [], "--bad is required"),
        (["lib>=1"], ["lib==2"], "write NAME==VALUE"),
        (["gone.txt"], ["lib==2"], '"gone.txt" is no file'),
        (["lib==1", "LIB==2"], ["lib==3"], "given twice"),
    ],
)
def test_bad_ends_are_refused(good, bad, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_bisection(Options(command=["true"]), good, bad)


def test_bad_input_exits_2_before_anything_is_run_or_written(matrix):
    result = matrix("run", "--axis", "nothing=1.0", "--", "true")
    assert (result.code, result.stdout) == (2, "")
    assert result.stderr.startswith("error: ")
    assert not list(matrix.folder.iterdir())


def test_branches_are_not_multiplied_and_an_exclusion_needs_all_its_axes(prepare):
    setup = prepare(
        """
        axes = { lib = "all", opset = { values = [13, 17] } }
        exclude = [{ lib = ">=1.1", opset = 13 }]
        stages = [
            { name = "export", run = "true" },
            { name = "convert", run = "echo {opset}" },
            { name = "audit", run = "true", needs = ["export"] },
        ]
        """
    )
    cells = [(cell.target, *cell.values.values()) for cell in setup.cells]
    converted = [("1.0", "13"), ("1.0", "17"), ("1.1", "17"), ("1.2", "17")]
    assert cells == [("convert", *v) for v in converted] + [("audit", f"1.{n}") for n in range(3)]


def test_a_job_saved_on_windows_with_bare_numbers_reads_as_it_was_typed(prepare, index):
    index.add("lib", "1.10")
    setup = prepare("\ufeff" + ("axes.LIB = [1.10, 1.1]\n" + STAGE).replace("\n", "\r\n"))
    assert setup.axes["lib"].swept == ["1.1", "1.10"]


def test_a_step_takes_the_axis_that_names_its_tool_under_any_name(tmp_path):
    (tmp_path / "model.keras").touch()
    axes = ["tensorflow=2.15", "onnxruntime=1.17", "apache-tvm=latest:1", "iree-base-compiler=all"]
    job = load(Options(job=str(tmp_path / "model.keras"), axes=axes))
    assert job.targets == ["infer", "tvm", "iree-run"]
    assert job.axes_of("infer") == ["tensorflow", "onnxruntime"]
    assert job.axes_of("tvm") == ["tensorflow", "apache-tvm"]
    assert "tensorflow-cpu" not in job.stages["convert"].requirements


@pytest.mark.parametrize("path", sorted(host.shipped("jobs").glob("*.toml")), ids=lambda p: p.stem)
def test_a_shipped_job_loads_by_name_from_any_folder(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load(Options(job=path.stem)).name == path.stem
