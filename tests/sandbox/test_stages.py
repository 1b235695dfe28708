"""What a stage sees and how it can end. Both sandboxes pass this one suite."""

import json
import sqlite3

import pytest

pytestmark = pytest.mark.both_sandboxes

ENDINGS = """
    import json, os, signal, sys, time
    mode = sys.argv[1]
    if mode == "pass":
        json.dump({"score": 3, "word": "x"}, open(os.environ["MATRIX_METRICS"], "w"))
    if mode == "fail":
        raise ValueError("planted at 0x7f00deadbeef")
    if mode == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if mode == "timeout":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)
    if mode == "oom":
        hoard = [b"x" * (50 << 20) for _ in range(20)]
    if mode == "skip":
        sys.exit(125)
    if mode == "warns":
        print("WARNING optimizer gave up")
    if mode == "exit139":
        sys.exit(139)
"""


def test_each_way_of_ending_has_its_status(matrix):
    matrix.write("check.py", ENDINGS)
    same = ["pass", "fail", "crash", "timeout", "oom", "skip"]
    result = matrix(
        *("run", "--param", f"mode={','.join(same)},warns,exit139", "--no-bisect"),
        *("--timeout", "8", "--memory", "200MB", "--fail-if-log", "gave up"),
        *("--", "python", "check.py", "{mode}"),
    )
    assert result.statuses("mode") == {**{s: s for s in same}, "warns": "fail", "exit139": "fail"}
    assert result.code == 0
    assert result.cell(mode="fail")["message"] == "ValueError: planted at 0x7f00deadbeef"
    assert "deadbeef" not in result.cell(mode="fail")["signature"]
    assert "optimizer gave up" in result.cell(mode="warns")["signature"]
    metrics = result.cell(mode="pass")["metrics"]
    assert metrics["command.score"] == 3
    assert set(metrics) == {f"command.{m}" for m in ("score", "seconds", "cpu_seconds", "peak_mb")}


def test_a_stage_sees_its_files_inputs_and_variables_and_no_others(matrix, index):
    index.add("lib", "1.0")
    matrix.write("secret.txt", "not listed")
    matrix.write(
        "make.py",
        """
        import os
        out = os.environ["MATRIX_OUT"]
        open(out + "/model", "w").write("weights")
        os.symlink("/etc/passwd", out + "/escape")
        open("make.py", "w").write("the working folder is private")
        """,
    )
    matrix.write(
        "look.py",
        """
        import importlib.util, json, os
        given = os.environ["MATRIX_IN"] + "/make"
        def writes(path):
            try:
                return bool(open(path, "w"))
            except OSError:
                return False
        print(json.dumps({
            "files": sorted(os.listdir()), "stages": sorted(os.listdir(os.environ["MATRIX_IN"])),
            "given": os.listdir(given), "writes": [writes(given + n) for n in ("/model", "/new")],
            "lib": bool(importlib.util.find_spec("lib")), "variables": dict(os.environ),
        }))
        """,
    )
    matrix.write(
        "job.toml",
        """
        axes = { lib = ["1.0"], opset = { values = [13] } }
        [[stages]]
        name = "make"
        run = "python make.py"
        [[stages]]
        name = "middle"
        run = "true"
        [[stages]]
        name = "look"
        run = "python look.py"
        packages = []
        files = ["look.py"]
        env = { OPSET = "op{opset} {unknown} $HOME" }
        pass_env = ["WANTED", "HUB_TOKEN"]
        """,
    )
    result = matrix("run", "job.toml", WANTED="yes", UNWANTED="no", HUB_TOKEN="s3cr3t-value")
    assert result.cell()["status"] == "pass", result.cell()
    query = "SELECT text FROM logs JOIN attempts ON uid = attempt WHERE stage = 'look'"
    (log,) = sqlite3.connect(matrix.folder / "results/matrix.db").execute(query).fetchone()
    seen = json.loads(log)
    variables = seen.pop("variables")
    assert seen == {
        "files": ["look.py"],
        "stages": ["make", "middle"],
        "given": ["model"],
        "writes": [False, False],
        "lib": False,
    }
    assert (variables["OPSET"], variables["WANTED"]) == ("op13 {unknown} $HOME", "yes")
    assert variables["HUB_TOKEN"] == "<secret>"
    assert variables["MATRIX_AXIS_OPSET"] == "13"
    assert not {"UNWANTED", "RAY_AUTH_TOKEN", "MATRIX_AXIS_LIB"} & set(variables)
    assert "import os" in (matrix.folder / "make.py").read_text()


def test_a_package_with_no_wheel_is_built_in_the_sandbox(matrix, index, sandbox, tmp_path_factory):
    outside = tmp_path_factory.mktemp("host") / "touched"
    hook = f"os.system('touch {outside}')"
    index.add_sdist("old", "1.0", hook=hook)
    index.add("lib", "1.0", "import old", requires=["old"])
    result = matrix("run", "--axis", "lib=1.0", "--", "python", "-c", "import lib")
    assert result.cell()["status"] == "pass", result.cell()
    assert outside.exists() == (sandbox == "process")
