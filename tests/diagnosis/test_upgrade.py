"""`matrix upgrade`, `matrix bounds` and `matrix init` in a project, on planted packages."""

import json
import signal
import subprocess
import sys
import tomllib

import pytest
from packaging.pylock import Pylock
from uv import find_uv_bin

from matrix.config.formats.read import read_package_list
from matrix.config.requirements import RequirementsReader
from tests.channel import BROKEN
from tests.index import BACKEND, PYPROJECT, wheel


def broken(name, first, count=4):
    return [f"raise RuntimeError('{name} is broken')" * (n >= first) for n in range(count)]


def held(rows):
    return {r["package"]: (r["version"], r["reason"], r["next"], r["by"]) for r in rows}


def write_project(matrix, requires, extra=()):
    """A project that needs no build tools, and whose wheel requires what its file declares."""
    lines = [*requires, *(f"{line}; extra == 'test'" for line in extra)]
    name, content = wheel("mine", "1.0", requires=lines)
    (matrix.folder / name).write_bytes(content)
    matrix.write("backend.py", BACKEND.format(hook="pass"))
    tables = f'[project]\nname = "mine"\nversion = "1.0"\ndependencies = {json.dumps(requires)}\n'
    extras = f"optional-dependencies.test = {json.dumps(list(extra))}\n"
    matrix.write("pyproject.toml", PYPROJECT + tables + extras)


def test_each_held_package_has_its_reason_and_the_output_installs(matrix, index, tmp_path_factory):
    index.history("free", [""] * 3)
    index.history("core", broken("core", 2))
    index.history("capped", [""] * 3)
    index.history("pinned", [""] * 2)
    index.history("mended", ["", "raise ValueError('mended')", ""])
    for minor in range(3):
        index.add("plugin", f"1.{minor}", requires=[f"core>=1.{minor}", "pinned<1.1"])
    index.add("future", "1.0")
    index.add("future", "1.1", tag="cp36-cp36m-manylinux1_x86_64")
    start = "free==1.0\ncore==1.0\ncapped<1.2\npinned==1.0\nmended==1.0\nplugin==1.0\nfuture==1.0\n"
    start += 'colorama==0.4.6; sys_platform == "win32"\n'
    matrix.write("requirements.txt", start)
    matrix.write("check.py", "import free, core, capped, mended, plugin")
    words = ("--from", "requirements.txt", "--output", "new.txt", "--", "python", "check.py")

    done = matrix("upgrade", *words)

    assert done.code == 0
    assert held(done.held) == {
        "core": ("1.1", "fails", "1.2", []),
        "plugin": ("1.1", "conflict", "1.2", ["core"]),
        "pinned": ("1.0", "conflict", "1.1", ["plugin"]),
        "capped": ("1.1", "conflict", "1.2", ["requirements.txt"]),
        "future": ("1.0", "conflict", "1.1", ["python"]),
    }
    assert (done.lock["free"], done.lock["mended"]) == ("1.2", "1.2")
    assert done.boundaries == [("break", "core", "1.1", "1.2")]
    assert done.findings[0]["confidence"] > 0.95
    (core,) = [row for row in done.held if row["package"] == "core"]
    assert (core["signature"], core["newest"]) == ("RuntimeError: core is broken", "1.3")
    assert (core["constraint"], core["finding"]) == ("core<1.2", done.findings[0]["id"])
    assert (matrix.folder / "requirements.txt").read_text() == start
    assert "colorama==0.4.6" in (matrix.folder / "new.txt").read_text()
    site = tmp_path_factory.mktemp("site")
    install = [find_uv_bin(), "pip", "install", "--no-config", "--no-cache", "--target", site]
    install += ["--python", sys.executable, "--default-index", index.url, "-r", "new.txt"]
    subprocess.run(install, cwd=matrix.folder, check=True, capture_output=True)
    installed = (path.stem.split("-") for path in site.glob("*.dist-info"))
    assert dict(installed) == done.lock

    again = matrix("upgrade", "--markdown", "--output", "pylock.toml", *words[:2], *words[4:])
    assert (again.executed, again.lock) == (0, done.lock)
    assert (
        "| `core` | `1.1` | `1.3` | `1.2 fails: RuntimeError: core is broken` |" in again.markdown
    )
    lock = Pylock.from_dict(tomllib.loads((matrix.folder / "pylock.toml").read_text()))
    assert {package.name: str(package.version) for package in lock.packages} == done.lock

    printed = matrix.plain("results").stdout
    assert "core<1.2  # 1.2 fails" in printed and "--upgrade-package free==1.2" in printed
    assert "requirements.txt asks for capped<1.2" in printed
    assert "core 1.1 -> 1.2   the cause" in matrix.plain("show", 1).stdout.replace(
        " (2020-01-31)", ""
    ).replace(" (2020-03-01)", "")
    assert matrix.plain("repro", 1).code == 0
    assert matrix.plain("report", "--output", "report.md").code == 0
    assert "core is held at 1.1" in (matrix.folder / "report.md").read_text()


def test_a_project_keeps_its_declared_limits_and_lets_its_indirect_packages_go(matrix, index):
    for minor in range(4):
        index.add("app", f"1.{minor}", requires=["gone" if minor < 2 else "come"])
    index.history("gone", ["", ""])
    index.history("come", broken("come", 2))
    index.history("limited", [""] * 3)
    index.history("tool", ["", ""])
    write_project(matrix, ["app>=1.0", "limited<1.2"])
    matrix.write("requirements.txt", "app==1.0\ngone==1.0\nlimited==1.0\ntool==1.0\n")
    matrix.write("check.py", "import app\nif app.VERSION >= '1.2':\n    import come")

    done = matrix("upgrade", "--with", ".", "--output", "new.txt", "--", "python", "check.py")

    assert done.lock.pop("mine").startswith("local:")
    assert {n: v for n, v in done.lock.items() if n != "mine"} == {
        "app": "1.3",
        "come": "1.1",
        "limited": "1.1",
        "tool": "1.1",
    }
    assert held(done.held) == {
        "come": ("1.1", "fails", "1.2", []),
        "limited": ("1.1", "conflict", "1.2", ["mine"]),
    }
    assert "." in (matrix.folder / "new.txt").read_text().splitlines()


def test_each_stage_of_a_job_gets_its_own_lock_that_passes_every_parameter(matrix, index):
    index.history("writer", ["", "", ""])
    index.history("reader", ["", "", ""])
    matrix.write(
        "job.toml",
        """
        [axes]
        writer = ["1.0"]
        reader = ["1.0"]
        mode = { values = ["easy", "hard", "never"] }

        [[stages]]
        name = "write"
        run = "python write.py"
        packages = ["writer"]

        [[stages]]
        name = "read"
        run = "python read.py {mode}"
        packages = ["reader", "writer"]
        """,
    )
    matrix.write(
        "write.py",
        """
        import os, writer
        assert os.environ["MATRIX_AXIS_WRITER"] == writer.VERSION
        """,
    )
    matrix.write(
        "read.py",
        """
        import sys, reader, writer
        assert sys.argv[1] != "easy" or reader.VERSION < "1.2", "too new"
        assert sys.argv[1] != "never"
        assert sys.argv[1] == "easy" or writer.VERSION < "1.2", "too new"
        """,
    )

    done = matrix("upgrade", "job.toml", "--output", "locks")

    assert done.stages["write"]["lock"] == {"writer": "1.2"}
    assert done.stages["read"]["lock"] == {"reader": "1.1", "writer": "1.1"}
    assert held(done.stages["read"]["held"]) == dict.fromkeys(
        ["reader", "writer"], ("1.1", "fails", "1.2", [])
    )
    assert any(note.startswith("Left out") and "mode=never" in note for note in done.notes)
    assert "writer==1.1" in (matrix.folder / "locks/requirements-read.txt").read_text()


def test_it_says_where_a_package_starts_that_the_file_does_not_pin(matrix, index):
    index.history("lib", ["", ""])
    index.history("dep", ["", ""])
    for text, is_said in (("lib==1.0\ndep", True), ("lib==1.0\ndep==1.0", False)):
        matrix.write("mine.txt", text)
        done = matrix("upgrade", "--from", "mine.txt", "--", "python", "-c", "pass")
        assert {"package": "dep", "before": "1.0", "after": "1.1"} in done.changes
        assert any("does not pin" in note for note in done.notes) == is_said


@pytest.mark.slow
def test_a_start_that_fails_is_no_answer_unless_another_set_passes(matrix, index):
    index.history("lib", broken("lib", 2))
    matrix.write("pinned.txt", "lib==1.2")
    matrix.write("open.txt", "lib")
    matrix.write("mine.txt", "lib==1.0")
    command = ("--", "python", "-c", "import lib")

    done = matrix("upgrade", "--from", "pinned.txt", "--output", "new.txt", *command)
    assert (done.code, done.lock, done.findings) == (1, None, [])
    assert "the start does not pass" in done.notes[0] and "lib is broken" in done.notes[0]
    assert not (matrix.folder / "new.txt").exists()

    assert matrix("upgrade", "--from", "open.txt", *command).lock == {"lib": "1.1"}
    for words, message in [
        (("--from", "open.txt", "--output", "mine.txt"), "is your own file"),
        (("--from", "open.txt", "--output", "uv.lock"), "or pylock.toml"),
        (("--from", "missing.txt"), "missing.txt"),
        ((), "no packages to start from"),
    ]:
        refused = matrix("upgrade", *words, *command)
        assert refused.code == 2 and message in refused.stderr


def test_bounds_go_below_what_is_declared_and_name_the_one_that_is_too_low(matrix, index):
    index.history("low", [f"raise ValueError('old {'abc'[n]}')" if n < 3 else "" for n in range(6)])
    index.history("high", ["raise ValueError('old')", "", "", "", ""])
    index.history("open", ["", ""])
    index.history("pytest", [""])
    index.history("tool", ["raise ValueError('tool')", ""])
    write_project(matrix, ["low>=1.1", "high>=1.3", "open"], extra=["tool"])
    words = ("--with", ".[test]", "--", "python", "-c", "import low, high, open, tool")

    done = matrix("bounds", "--fail-on", "any", *words)

    assert done.code == 1
    assert {b["package"]: (b["declared"], b["lowest"], b["verdict"]) for b in done.bounds} == {
        "low": ("1.1", "1.3", "too low"),
        "high": ("1.3", "1.1", "could be lower"),
        "open": (None, "1.0", "missing"),
    }
    assert {b["signature"] for b in done.bounds} == {"ValueError: old c", "ValueError: old", None}
    assert (done.lock["low"], done.lock["high"], done.lock["tool"]) == ("1.3", "1.1", "1.1")
    assert sorted(done.boundaries) == [("fix", "high", "1.0", "1.1"), ("fix", "low", "1.2", "1.3")]
    again = matrix("bounds", *words)
    assert (again.code, again.executed) == (0, 0)
    assert "low>=1.3" in matrix.plain("results").stdout

    assert matrix.plain("init").code == 0
    cells = matrix("run", "job.toml", "--dry-run").cells
    assert {"low": "1.5", "high": "1.4", "open": "1.1"} in [cell["axes"] for cell in cells]


def plant_sixty(matrix, index, faults):
    names = [f"p{number:02}" for number in range(60)]
    for name in names:
        index.history(name, [""] * 8)
    matrix.write("requirements.txt", "".join(f"{name}==1.0\n" for name in names))
    matrix.write("check.py", f"import {', '.join(names)}\n{faults}")
    return dict.fromkeys(names, "1.7")


@pytest.mark.slow
def test_sixty_packages_with_no_break_take_four_executions(matrix, index):
    newest = plant_sixty(matrix, index, "")
    done = matrix("upgrade", "--", "python", "check.py")
    assert (done.lock, done.held) == (newest, []) and done.executed <= 4


@pytest.mark.slow
def test_sixty_packages_with_three_breaks_take_80_executions_even_across_a_kill(matrix, index):
    faults = """
assert p07.VERSION < "1.3", "first"
assert p41.VERSION < "1.6", "second"
assert p19.VERSION < "1.5" or p52.VERSION < "1.2", "pair"
"""
    newest = plant_sixty(matrix, index, faults)
    killed = matrix.start(*matrix.words("upgrade", "--", "python", "check.py"))
    finished = (line for line in killed.stderr if line.startswith(("pass", "fail")))
    for _ in range(20):
        next(finished)
    killed.send_signal(signal.SIGKILL)
    killed.wait()

    done = matrix("upgrade", "--", "python", "check.py")

    assert done.lock == newest | {"p07": "1.2", "p41": "1.5", "p19": "1.4"}
    assert done.reused >= 20 and done.executed + done.reused <= 80
    assert [f["requires"] for f in done.findings] == [{}, {"p52": ["1.7"]}, {}]


def test_conda_packages_are_upgraded_and_keep_their_builds(matrix, index, channel):
    channel.history("core", ["", "", BROKEN, BROKEN])
    for version in ("9d", "9e"):
        channel.add("free", version)
    channel.history("pinned", ["", ""])
    channel.history("capped", ["", "", ""])
    channel.add("plugin", "1.0", needs=["pinned <1.1"])
    channel.add("plugin", "1.0", BROKEN, needs=["pinned <1.1"], build="h1_1")
    index.history("wheel", ["", ""])
    conda = "core==1.0, free==9d, pinned==1.0, capped<1.2, plugin=1.0=h0_0"
    matrix.write("environment.yml", f"dependencies: [{conda}, pip: [wheel==1.0]]")
    command = ("--", "sh", "-c", "core && plugin")

    done = matrix("upgrade", *channel.flags, "--output", "new.yml", *command)

    assert held(done.held) == {
        "conda:core": ("1.1", "fails", "1.2", []),
        "conda:pinned": ("1.0", "conflict", "1.1", ["conda:plugin"]),
        "conda:capped": ("1.1", "conflict", "1.2", ["environment.yml"]),
    }
    assert (done.lock["conda:free"], done.lock["wheel"]) == ("9e", "1.1")
    written = read_package_list(str(matrix.folder / "new.yml"), RequirementsReader()).conda
    assert {"conda:core==1.1=h0_0", "conda:plugin==1.0=h0_0"} < set(map(str, written.packages))
    assert written.from_pip == ("wheel==1.1",)
