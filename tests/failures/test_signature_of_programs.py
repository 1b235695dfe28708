"""Signatures of what real Python, pytest, unittest and gcc print."""

import os
import shutil
import subprocess
import sys

import pytest

from matrix.failures.judge import fault_of
from matrix.failures.status import Status

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
PYTEST = f"{sys.executable} -m pytest -p no:cacheprovider"


@pytest.fixture
def signature(tmp_path_factory):
    """Write one file in a new folder, run a command there, and give its signature."""

    def run(source, *, name="check.py", command=f"exec {sys.executable} check.py"):
        folder = tmp_path_factory.mktemp("program")
        (folder / name).write_text(source)
        done = subprocess.run(
            ["bash", "-c", f"ulimit -c 0; {command}"],
            cwd=folder,
            env={
                "PATH": os.environ["PATH"],
                "PYTHONUNBUFFERED": "1",
                "PYTHONFAULTHANDLER": "1",
                "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        code = done.returncode
        if code < 0:
            return fault_of(Status.CRASH, done.stdout, exit_code=None, signal=-code).signature
        return fault_of(Status.FAIL, done.stdout, exit_code=code, signal=None).signature

    return run


LOGGED = "import sys, traceback\ntry: int('x')\nexcept ValueError: traceback.print_exc()\n"
CHILD = "import subprocess, sys\nsubprocess.run([sys.executable, '-c', {!r}], check=True)"
PROGRAMS = {
    "{}[1]": "KeyError: 1",
    "def load(): raise ImportError\nload()": "ImportError in check.py:load",
    "x = 1\nassert x == 2  # why": "AssertionError in check.py:<module>: assert x == 2",
    "x = (": "SyntaxError: '(' was never closed",
    "import os\nos.pathh": "AttributeError: module 'os' has no attribute 'pathh'",
    "try: {}[1]\nexcept KeyError as e: raise OSError('no model') from e": (
        "OSError: no model, from KeyError: 1"
    ),
    "try: {}[1]\nexcept KeyError: raise OSError('no model')": "OSError: no model",
    "raise ExceptionGroup('two', [OSError('b'), ExceptionGroup('one', [KeyError(1)])])": (
        "ExceptionGroup: KeyError: 1; OSError: b"
    ),
    "class A:\n def __del__(self): 1 / 0\na = A()\n{}[1]": "KeyError: 1",
    "class A:\n def __del__(self): 1 / 0\na = A()\nraise SystemExit('too slow')": "too slow",
    LOGGED + "{}[1]": "KeyError: 1",
    LOGGED + "print('working\\n' * 30)\nsys.exit('too slow')": "too slow",
    LOGGED + "sys.exit('FAILED')": "ValueError: invalid literal for int() with base 10: 'x'",
    "import logging\ntry: int('x')\nexcept ValueError: logging.exception('hm')\nexit('too slow')": (
        "too slow"
    ),
    CHILD.format("{}[1]"): "KeyError: 1",
    CHILD.format("exit('too slow')"): "too slow",
    CHILD.format("import os; os.abort()"): "SIGABRT",
    "import ctypes\nctypes.string_at(0)": "SIGSEGV in ctypes/__init__.py:string_at",
    "raise SystemExit(3)": "exit code 3",
}


@pytest.mark.parametrize("source", PROGRAMS)
def test_a_python_program_is_named_by_what_ended_it(signature, source):
    assert signature(source) == PROGRAMS[source]


def test_a_crash_under_a_shell_is_the_same_as_without_one(signature):
    source = "import ctypes\nctypes.string_at(0)"
    assert signature(source, command=f"{sys.executable} check.py; exit $?") == signature(source)


SUITE = """
def test_second(): raise OSError(f"a long story about {object()} " + "and more " * 9)
def test_passes(): pass
def test_first():
    print("=== banner ===")
    assert 1 + 1 == 3
"""


@pytest.mark.parametrize("command", [PYTEST, f"COLUMNS=40 {PYTEST} -q --tb=short --color=yes"])
def test_pytest_gives_the_sorted_failing_tests_and_their_errors(signature, command):
    assert signature(SUITE, name="test_a.py", command=command) == (
        "FAILED test_a.py::test_first, test_a.py::test_second: assert (1 + 1) == 3; "
        "OSError: a long story about <object object at <address>>" + " and more" * 9
    )


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("import absent", "ModuleNotFoundError: No module named 'absent'"),
        ("x = (", "SyntaxError: '(' was never closed"),
    ],
)
def test_a_file_that_pytest_cannot_collect_is_named_with_its_error(signature, source, error):
    assert (
        signature(source, name="test_a.py", command=f"{PYTEST} -x") == f"FAILED test_a.py: {error}"
    )


def test_unittest_gives_the_failing_tests_and_their_errors(signature):
    source = (
        "import unittest\nclass A(unittest.TestCase):\n def test_b(self): {}[1]\n"
        " def test_a(self): self.assertEqual(1, 2)\nunittest.main()"
    )
    assert signature(source) == (
        "FAILED __main__.A.test_a, __main__.A.test_b: AssertionError: 1 != 2; KeyError: 1"
    )


@needs_compiler
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("int main() { return a + b; }", "error: 'a' was not declared in this scope"),
        ("#include <absent.h>", "error: absent.h: No such file or directory"),
        ("int f(); int main() { return f(); }", "undefined reference to 'f()'"),
        ("#include <assert.h>\nint main() { assert(1 > 2); }", "SIGABRT: Assertion `1 > 2' failed"),
        (
            '#include <stdexcept>\nint main() { throw std::range_error("no axis"); }',
            "SIGABRT: std::range_error: no axis",
        ),
    ],
)
def test_native_code_is_named_by_its_first_error(signature, source, expected):
    assert signature(source, name="a.cc", command="g++ a.cc && exec ./a.out") == expected
