import pytest

pytestmark = pytest.mark.slow

JOB = """
[axes]
python = ["3.9"]
nuitka = ["1.9.7"]

[[stages]]
name = "compile"
uses = "nuitka"
with = { program = "program.py", flags = "--lto=no" }
env = { CCFLAGS = "-O0" }
"""


def compile_and_run(real, folder, program, *settings):
    (folder / "job.toml").write_text(JOB)
    (folder / "program.py").write_text(program)
    flags = [word for setting in settings for word in ("--set", f"compile.{setting}")]
    [cell] = real("run", "job.toml", "--no-bisect", *flags).cells
    return cell


def test_a_standalone_program_that_prints_what_the_interpreter_does_passes(real, tmp_path):
    program = "import sys\nprint(sys.argv[1], sys.argv[2], set('abcdefgh'))"
    cell = compile_and_run(real, tmp_path, program, "mode=standalone", "args=one 'and two'")
    assert cell["status"] == "pass"
    for metric in ("compile_seconds", "size_bytes", "latency_ms", "interpreter_ms"):
        assert cell["metrics"][f"compile.{metric}"] > 0


def test_a_compiled_module_that_prints_something_else_is_a_mismatch(real, tmp_path):
    program = "def main():\n    print(type(main).__name__)"
    cell = compile_and_run(real, tmp_path, program, "mode=module")
    assert cell["status"] == "mismatch"
    assert "compiled_function" in cell["message"]


def test_a_binary_that_is_killed_by_a_signal_is_a_crash(real, tmp_path):
    program = "import os\nif '__compiled__' in globals():\n    os.abort()"
    assert compile_and_run(real, tmp_path, program)["status"] == "crash"


@pytest.mark.parametrize(
    ("program", "mode"),
    [("raise ValueError", "plain"), ("if __name__ == '__main__':\n    print(1)", "module")],
)
def test_a_program_that_the_interpreter_does_not_run_blames_no_release(
    real, tmp_path, program, mode
):
    assert compile_and_run(real, tmp_path, program, f"mode={mode}")["status"] == "skip"
