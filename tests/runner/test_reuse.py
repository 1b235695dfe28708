import json
import shutil
import subprocess
from pathlib import Path

import pytest

CHAIN = """
    [axes]
    maker = "all"
    user = "all"
    opset = { values = [13, 17] }

    [[stages]]
    name = "export"
    run = "python export.py"
    packages = ["maker"]
    files = []

    [[stages]]
    name = "convert"
    run = "python convert.py {opset}"
    packages = []
    files = []

    [[stages]]
    name = "infer"
    run = "python infer.py"
    packages = ["user"]
    files = []

    [[stages]]
    name = "audit"
    run = "true"
    needs = ["export"]
    packages = []
    files = []
"""


@pytest.fixture
def chain(matrix, index):
    """An export that never writes the same bytes twice, and a check that its lineage is one."""
    index.history("maker", ["", ""])
    index.history("user", ["", ""])
    head = "import os, pathlib, uuid\n"
    head += "IN, OUT = (pathlib.Path(os.environ['MATRIX_' + n]) for n in ('IN', 'OUT'))\n"
    matrix.write("export.py", head + "(OUT / 'id').write_text(uuid.uuid4().hex)")
    matrix.write("convert.py", head + "(OUT / 'id').write_text((IN / 'export/id').read_text())")
    matrix.write("infer.py", head + "assert len({p.read_text() for p in IN.glob('*/id')}) == 1")
    matrix.write("job.toml", CHAIN)
    return matrix


@pytest.mark.both_sandboxes(slow="process")
def test_cells_share_attempts_and_only_what_an_edit_reaches_runs_again(chain):
    plan = chain("run", "job.toml", "--dry-run")
    assert plan.stages == {"export": 2, "convert": 4, "audit": 2, "infer": 8}
    assert not (chain.folder / "results").exists()

    first = chain("run", "job.toml")
    assert (len(first.cells), first.executed, first.reused) == (10, plan.attempts, 0)
    assert {cell["status"] for cell in first.cells} == {"pass"}
    second = chain("run", "job.toml")
    assert (second.executed, second.reused) == (0, 16)

    with (chain.folder / "infer.py").open("a") as file:
        file.write("\n# edited")
    assert chain("run", "job.toml").executed == 8


def test_a_lost_artefact_is_remade_only_for_a_consumer_and_with_its_whole_lineage(chain, index):
    narrow = ("run", "job.toml", "--axis", "maker=1.0", "--param", "opset=13")
    assert chain(*narrow).executed == 5
    exports = Path(chain.variables["MATRIX_CACHE"], "artefacts")
    shutil.rmtree(min(exports.iterdir(), key=lambda folder: folder.stat().st_mtime))
    assert chain(*narrow).executed == 0

    index.add("user", "1.2")
    grown = chain(*narrow)
    assert (grown.executed, grown.cell(user="1.2")["status"]) == (3, "pass")
    shutil.rmtree(chain.variables["MATRIX_CACHE"])
    assert chain(*narrow).executed == 0
    assert chain(*narrow, "--rerun").executed == 6


def test_the_default_files_leave_out_what_is_not_the_users_and_what_would_shadow(matrix, index):
    index.add("lib", "1.0")
    subprocess.run(["git", "init", "--quiet"], cwd=matrix.folder, check=True)
    for name in (
        "data/kept.txt",
        "big.log",
        "env/pyvenv.cfg",
        "__pycache__/x.pyc",
        "lib/__init__.py",
    ):
        matrix.write(name, "")
    matrix.write(".gitignore", "*.log")
    matrix.write(
        "check.py",
        """
        import lib, os
        assert lib.VERSION
        assert sorted(os.listdir()) == [".gitignore", "check.py", "data"], os.listdir()
        """,
    )
    words = matrix.words("run", "--axis", "lib=1.0", "--", "python", "check.py")
    for name, executed in (("first.json", 1), ("second.json", 0)):
        with (matrix.folder / name).open("w") as output:
            _, stderr = matrix.start(*words, stdout=output).communicate()
        report = json.loads((matrix.folder / name).read_text())
        assert (report["executed"], report["cells"][0]["status"]) == (executed, "pass"), report
        assert "would shadow lib" in stderr


def test_a_folders_axis_puts_each_on_the_path_and_its_contents_in_the_key(matrix):
    for version, code in (("14", 0), ("16", 1)):
        matrix.write(f"my tools/{version}/compiler", f"#!/bin/sh\nexit {code}\n").chmod(0o755)
    matrix.write(
        "job.toml",
        """
        axes.compiler = { folders = { "14.1" = "my tools/14", "16.0" = "my tools/16" } }
        stages = [{ name = "compile", run = "compiler", files = [] }]
        """,
    )
    assert matrix("run", "job.toml").boundaries == [("break", "compiler", "14.1", "16.0")]
    matrix.write("my tools/16/compiler", "#!/bin/sh\n")
    mended = matrix("run", "job.toml")
    assert (mended.executed, mended.cell(compiler="16.0")["status"]) == (1, "pass")


def test_two_files_of_one_name_from_outside_the_folder_are_not_confused(matrix, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    for name, code in (("a", "pass"), ("b", "raise ValueError")):
        (outside / name).mkdir()
        (outside / name / "check.py").write_text(code)
    words = ("--param", "v=a,b", "--no-bisect", "--", "python", f"{outside}/{{v}}/check.py")
    assert matrix("run", *words).statuses("v") == {"a": "pass", "b": "fail"}
