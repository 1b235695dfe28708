"""What a command names is in its key, and nothing is left out without a word."""

import subprocess

import pytest

from matrix.cache.directory import Cache
from matrix.runner.workspace import Workspace

READ = """
    import os, sys
    path = os.environ.get("MODEL") or sys.argv[-1].rpartition("=")[2]
    os.chdir("/")
    assert open(path + "/weights" * os.path.isdir(path)).read() == "good"
"""


@pytest.fixture
def elsewhere(tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere")
    (folder / "my model").mkdir()
    (folder / "link").symlink_to("model")
    return folder


@pytest.mark.both_sandboxes(slow="process")
def test_a_model_that_is_replaced_outside_the_folder_is_tested_again(matrix, elsewhere):
    matrix.write("read.py", READ)
    stages = {
        "word": f'run = "python read.py {elsewhere}/model"',
        "flag": f'run = "python read.py --model={elsewhere}/link"',
        "above": f'run = "python read.py ../{elsewhere.name}/model"',
        "home": 'run = "python read.py ~/model"',
        "script": f'''run = """sh -c "true && python read.py '{elsewhere}/my model'; exit" """''',
        "variable": f'run = "python read.py", env.MODEL = "{elsewhere}/model"',
    }
    tables = (f'{{ name = "{name}", needs = [], {text} }}' for name, text in stages.items())
    matrix.write("job.toml", f"stages = [{', '.join(tables)}]")

    def run(content):
        for name in ("model", "my model/weights"):
            (elsewhere / name).write_text(content)
        done = matrix("run", "job.toml", "--no-bisect", HOME=str(elsewhere))
        return done.executed, {cell["target"]: cell["status"] for cell in done.cells}

    assert run("good") == (6, dict.fromkeys(stages, "pass"))
    assert run("evil") == (6, dict.fromkeys(stages, "fail"))
    assert run("good") == (0, dict.fromkeys(stages, "pass"))


def test_a_plain_process_still_reaches_the_real_place(matrix, elsewhere):
    (elsewhere / "counter").write_text(".")
    script = f"import sys; open(sys.argv[1], 'a').write('.'); open('{elsewhere}/new', 'w')"
    assert matrix("run", "--", "python", "-c", script, elsewhere / "counter").executed == 1
    assert (elsewhere / "counter").read_text() == ".."
    assert (elsewhere / "new").exists()


def test_the_machines_own_paths_and_folders_of_markers_are_not_copied(tmp_path, elsewhere):
    said = []
    workspace = Workspace(folder=tmp_path, cache=Cache(tmp_path / "c"), ours=(), notice=said.append)
    system = ["/", "/tmp", "/bin/sh", "/dev/null", "/usr/lib", "..", "/no/such", "/" + "x" * 999]
    assert (workspace.named_outside(system), said) == ({}, [])
    (elsewhere / "expired").touch()
    assert not workspace.named_outside([str(elsewhere), str(tmp_path.parent)])
    assert ["is not tracked" in notice for notice in said] == [True, True]


@pytest.mark.parametrize("is_repository", [True, False])
def test_empty_folders_and_named_files_are_brought_and_ignored_ones_named(matrix, is_repository):
    if is_repository:
        subprocess.run(["git", "init", "--quiet"], cwd=matrix.folder, check=True)
    matrix.write(".gitignore", "*.csv\nmodels/\nlogs/")
    for name in ("models/named.bin", "wanted.csv", *(f"a{n}.csv" for n in range(9))):
        matrix.write(name, "data")
    for name in ("out/deep", "logs", "results"):
        (matrix.folder / name).mkdir(parents=True)
    matrix.write(
        "check.py",
        """
        import os, sys
        open("out/deep/x", "w"), open("logs/x", "w"), open(sys.argv[1].partition("=")[2])
        assert not os.path.exists("wanted.csv")
        """,
    )
    words = ("run", "--", "python", "check.py", "--model=models/named.bin")
    run = matrix(*words)
    assert run.cell()["status"] == "pass", run.cell()["message"]
    assert "--file . --file wanted.csv" in " ".join(run.stderr.split())
    assert matrix(*words).executed == 0


def test_a_repro_has_the_outside_model_and_the_empty_folder(matrix, index, elsewhere):
    index.history("lib", ["", "raise ValueError('planted')"])
    (elsewhere / "model").write_text("good")
    (matrix.folder / "out").mkdir()
    matrix.write("check.py", "import sys; open(sys.argv[1]), open('out/x', 'w'); import lib")
    matrix("run", "--axis", "lib=all", "--", "python", "check.py", elsewhere / "model")
    assert matrix.plain("repro", "1", "--with-model", "--output", "repro").code == 0
    (model,) = (matrix.folder / "repro/files").rglob("model")
    plan = (matrix.folder / "repro/repro.json").read_text()
    assert f'"{model.relative_to(matrix.folder / "repro/files")}"\n' in plan
    assert str(elsewhere) not in plan
    assert (matrix.folder / "repro/files/out").is_dir()
