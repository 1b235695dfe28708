import subprocess
import sys

CHECK = ("--axis", "lib=1.0", "--", "python", "check.py")


def test_verbose_says_what_is_done_and_why_it_is_not_reused(matrix, index):
    index.add("lib", "1.0")
    matrix.write("check.py", "import lib")
    first = matrix("run", "-v", *CHECK).stderr
    for said in ("resolving lib==1.0", "building the environment", "no attempt of it is stored"):
        assert said in first
    assert "debug: " not in first
    assert "info: " not in matrix("run", *CHECK).stderr
    assert "info: reusing command lib=1.0: pass in run 1" in matrix("run", "-v", *CHECK).stderr

    matrix.write("check.py", "import lib  # edited")
    edited = matrix.plain("-vv", *matrix.words("run", "--env", "LEVEL=hidden", *CHECK)).stderr
    assert "nearest stored attempt in the file check.py, the variable LEVEL\n" in edited
    assert "debug: its key is" in edited


def test_an_unexpected_exception_says_how_to_get_its_traceback(tmp_path):
    """The bug is planted in the one function that the command calls."""
    program = (
        "import matrix.cli, matrix.config.schema as s; s.json_schema = None; matrix.cli.main()"
    )

    def run(*flags):
        words = [sys.executable, "-c", program, *flags, "init"]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)

    plain, verbose = run(), run("-vv")
    assert (plain.returncode, "Traceback" in plain.stderr) == (3, False)
    assert "unexpected TypeError" in plain.stderr and "-vv" in plain.stderr
    assert "Traceback" in verbose.stderr
