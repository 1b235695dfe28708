import os
import pty
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conftest import EXECUTABLE

TOKENS = ("sh", "-c", "cat $MATRIX_IN/make/reference; echo; cat $MATRIX_IN/convert/model")


def start_shell(project, *arguments, **streams):
    return subprocess.Popen(
        [EXECUTABLE, "shell", *arguments],
        cwd=project.folder,
        env=os.environ | project.variables,
        **streams,
    )


@pytest.mark.both_sandboxes
def test_a_piped_shell_has_the_failing_cells_packages_files_and_inputs(project, sandbox):
    typed = b"ls; ls $MATRIX_IN; echo $MODE ${SESAME:-unset}; python use.py 2>&1; exit 7\n"
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    shell = start_shell(project, "1", "--sandbox", sandbox, **pipes)
    said = shell.communicate(typed, timeout=600)[0].decode()
    assert said.startswith("use.py\nconvert\nmake\nstrict unset\n")
    assert "ValueError: ``` |" in said
    assert shell.returncode == 7


@pytest.mark.slow
@pytest.mark.both_sandboxes
def test_at_a_terminal_ctrl_c_ends_the_command_and_not_the_shell(project, sandbox):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    take_terminal = {"preexec_fn": lambda: os.login_tty(0)}
    shell = start_shell(project, "1", "--sandbox", sandbox, **streams, **take_terminal)
    os.close(theirs)
    asleep = b"""python -c 'import time; print("as" + "leep"); time.sleep(600)'\n"""
    up_twice = b"\x1b[A\x1b[A\n"
    steps = [(b"(use) $ ", asleep), (b"asleep", b"\x03"), (b"(use) $ ", up_twice)]
    for awaited, typed in [*steps, (b"rank 4", b"exit 5\n")]:
        seen = b""
        while awaited not in seen:
            seen += os.read(ours, 4096)
        os.write(ours, typed)
    assert shell.wait(timeout=600) == 5
    os.close(ours)


def test_an_earlier_stage_gets_the_hosts_variable_as_it_is_now(project):
    done = project.plain("shell", "1", "--stage", "make", "--", "printenv", "SESAME", SESAME="new")
    assert (done.code, done.stdout) == (0, "new\n")


def test_a_lost_artefact_is_made_again_once_with_all_downstream_of_it(project, elsewhere):
    cache = Path(elsewhere.variables["MATRIX_CACHE"])
    shutil.copytree(Path(project.variables["MATRIX_CACHE"], "artefacts"), cache / "artefacts")
    references = list(cache.glob("artefacts/*/reference"))
    user_files = {path.read_text() for path in references}
    for path in references:
        shutil.rmtree(path.parent)

    first = elsewhere.plain("shell", "1", "--", *TOKENS)
    reference, model = first.stdout.split()
    assert reference == model
    assert model not in user_files
    again = elsewhere.plain("export", "1", "--output", cache / "ship")
    assert (cache / "ship/convert/model").read_text() == model
    assert "Running make again" in first.stderr
    assert "Running make again" not in again.stderr


def test_a_changed_file_is_used_from_the_cache_or_else_named(project, elsewhere):
    script = project.folder / "use.py"
    original = script.read_text()
    script.write_text("changed")
    try:
        assert project.plain("shell", "1", "--", "cat", "use.py").stdout == original
        refused = elsewhere.plain("repro", "1", "--output", "nothing")
    finally:
        script.write_text(original)
    assert refused.code == 2
    assert f"{script} has changed since the run" in refused.stderr
    assert not (project.folder / "nothing").exists()


def test_an_export_holds_the_working_cell_and_changes_no_key(project):
    assert "convert/model" in project.plain("export", "1").stdout
    folder = project.folder / "export-1"
    assert (folder / "convert/model").read_text() == (folder / "make/reference").read_text()
    assert "lib==1.0" in (folder / "requirements-use.txt").read_text().splitlines()
    assert (folder / "convert/model").stat().st_nlink == 1
    assert project("run", "job.toml").executed == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export"], "give a finding's id, or --cell"),
        (["shell", "1", "--stage", "mak"], 'Did you mean "make"'),
        (["repro", "1", "--output", "."], "overwrites nothing"),
        (["show", "1", "--output", "use.py"], "overwrites nothing"),
    ],
)
def test_bad_input_is_refused_with_a_way_out(project, arguments, message):
    refused = project.plain(*arguments)
    assert refused.code == 2
    assert message in refused.stderr
    assert "lib.load()" in (project.folder / "use.py").read_text()
