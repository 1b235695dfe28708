"""A command that the environment lacks is never taken from another Python."""

import shlex
import subprocess
import sys

import pytest

from matrix.repro import script
from matrix.sandbox.docker import engine
from matrix.sandbox.images import tag
from tests.sandbox.launching import Stage, program


@pytest.fixture
def stage(tmp_path, sandbox):
    stage = Stage(tmp_path, sandbox)
    other = stage.python.executable
    for name, text in {
        "pytest": f"#!{other}\nprint('ran')",
        "pip": f"#!{other}\nprint('ran')",
        "python3.5": "#!/bin/sh\necho ran",
        "nosetests": f"#!{other} -s\nfrom os import path\nprint('ran')",
        "behave": f"#!/bin/sh\n'''exec' {other} \"$0\" \"$@\"\n' '''\nprint('ran')",
        "convert-model": f"#!{other}\nprint('ran')\nif 0: '''\nfrom lib.cli import main\n'''",
        "portable": "#!/usr/bin/env python3\nimport sys; print(sys.prefix)",
        "tool": "#!/bin/sh\necho python",
    }.items():
        program(stage.system / name, text)
    return stage


@pytest.mark.both_sandboxes
def test_another_pythons_program_is_not_run_and_the_message_gives_the_way_out(stage):
    files = {"run.sh": "pytest -q\necho done", "check.py": f"#!{stage.python.executable}\n"}
    files["mine.py"] = "#!/home/me/.venv/bin/python\n"
    for command, way_out in {
        "pytest": "--with pytest",
        "sh run.sh": "--with pytest",
        "sh -c 'pip check >/dev/null 2>&1'": "--with pip",
        "env python3.5 check.py": "--python",
        "nosetests": "--with nosetests",
        "behave": "--with behave",
        "sh -c ./check.py": "python ./check.py",
        "./mine.py": "python ./mine.py",
        "sh -c 'python -m pytest | cat'": "--with pytest",
        "python3.4": "--python",
        "env python3.4": "--python",
        "bash -c python3.4": "--python",
    }.items():
        status, said = stage.verdict(*shlex.split(command), files=files)
        assert (status, way_out in said) == ("skip", True), (command, said)


@pytest.mark.both_sandboxes
def test_other_programs_run_and_so_does_a_python_named_by_its_path(stage):
    loud = f"tool && git --version && portable && {stage.python.executable} check.py"
    quiet = "; pip list >/dev/null 2>&1; true"
    status, log = stage.verdict("sh", "-c", loud + quiet, files={"check.py": "print('chosen')"})
    assert status == "pass"
    assert log.splitlines()[2:] == [str(stage.environment), "chosen"]
    program(stage.environment / "bin" / "pytest", "#!/bin/sh\necho ours")
    assert stage.verdict("pytest") == ("pass", "ours\n")


def test_a_console_script_that_a_release_dropped_fails_even_if_the_system_has_one(stage):
    (stage.packages / "lib").mkdir()
    for name in ("convert-model", "nowhere"):
        assert stage.verdict(name) == (
            "fail",
            f"error: cannot run {name}: No such file or directory",
        )


@pytest.mark.usefixtures("engine")
def test_a_users_image_brings_its_own_tools_but_no_pytest_for_our_packages(stage):
    stage.kind = "docker"
    stage.run("true")
    with engine() as client:
        image = client.images.get(tag("cpu")).id
    assert stage.verdict("pytest", image=image) == ("pass", "ran\n")
    (stage.packages / "lib-1.0.dist-info").mkdir()
    assert stage.verdict("nosetests", image=image) == ("pass", "ran\n")
    assert stage.verdict("pytest", image=image)[0] == "skip"


def test_a_run_without_its_test_runner_says_so_and_finds_nothing(matrix, index, tmp_path_factory):
    index.history("lib", ["", ""])
    system = tmp_path_factory.mktemp("system")
    program(system / "pytest", f"#!{sys.executable}\n")
    path = f"PATH={system}:/usr/bin:/bin"
    done = matrix.plain("run", *matrix.flags, "--axis", "lib=all", "--env", path, "--", "pytest")
    assert done.code == 3
    assert "the environment has no pytest" in done.stdout
    assert "--with pytest" in done.stdout


def test_a_repro_does_not_take_a_dropped_script_from_its_readers_machine(tmp_path, monkeypatch):
    for folder in ("good/bin", "system"):
        program(tmp_path / folder / "convert-model", f"#!{sys.executable}\n")
    monkeypatch.setenv("PATH", str(tmp_path / "system"))
    stubs = script.SideRunner({}, tmp_path).hide_dropped_scripts(tmp_path / "stubs")
    paths = script.search_paths({"gpu": False, "variables": {}}, tmp_path / "bad", [stubs])
    assert subprocess.run(["convert-model"], env=paths).returncode == 127
    paths = script.search_paths({"gpu": False, "variables": {}}, tmp_path / "good", [stubs])
    assert subprocess.run(["convert-model"], env=paths).returncode == 0
