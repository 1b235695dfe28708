"""An attempt in which no test ran is no evidence. The logs are the real runners'."""

import shlex
import sys
from pathlib import Path

import pytest

from matrix.failures import judge
from matrix.failures.status import Status
from tests.sandbox.launching import Stage

UNIT = "import unittest\nclass Case(unittest.TestCase):\n"
FILES = {
    "test_import.py": "import pytest\npytest.importorskip('absent')\ndef test_a(): pass",
    "test_skips.py": "import pytest\ndef test_a(): pytest.skip('no GPU')",
    "test_xfails.py": "import pytest\n@pytest.mark.xfail\ndef test_a(): assert 0",
    "test_passes.py": "def test_a(): print('1 skipped in 0.01s')",
    "test_fails.py": "def test_a(): assert 0",
    "test_broken.py": "import absent",
    "skipping/conftest.py": "import pytest\npytest.importorskip('absent')",
    "broken/conftest.py": "import absent",
    "unit_none.py": "",
    "unit_skips.py": UNIT + " def test_a(self): self.skipTest('no')",
    "unit_class.py": UNIT + " def test_a(self): pass\nclass Other(Case):\n"
    " @classmethod\n def setUpClass(cls): raise unittest.SkipTest",
    "Makefile": "test:\n\tpytest test_import.py",
}


@pytest.fixture
def stage(tmp_path):
    return Stage(tmp_path)


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("pytest test_import.py", "skip"),
        ("pytest -qq test_import.py", "skip"),
        ("pytest test_import.py::test_a", "skip"),
        ("python -m pytest -q --color=yes test_skips.py test_xfails.py", "skip"),
        ("pytest -qq test_skips.py", "skip"),
        ("pytest -k nothing test_passes.py", "skip"),
        ("pytest -n 1 test_skips.py", "skip"),
        ("pytest skipping", "skip"),
        ("pytest test_misspelt.py", "skip"),
        ("sh -c 'pytest test_import.py | cat'", "skip"),
        ("make test", "skip"),
        ("python -m unittest unit_none", "skip"),
        ("python -m unittest -v unit_skips", "skip"),
        ("python -m unittest unit_class", "pass"),
        ("pytest -s test_passes.py test_skips.py", "pass"),
        ("pytest --collect-only test_passes.py", "pass"),
        ("sh -c 'pytest test_passes.py; pytest test_skips.py'", "pass"),
        ("sh -c 'pytest test_fails.py; pytest test_import.py'", "fail"),
        ("sh -c 'pytest test_skips.py && python -c 1/0'", "fail"),
        ("sh -c 'pytest test_skips.py; echo error: no licence; exit 5'", "fail"),
        ("sh -c 'exit 5'", "fail"),
        ("pytest test_broken.py test_import.py", "fail"),
        ("pytest broken", "fail"),
        ("pytest --no-such-option", "fail"),
    ],
)
def test_a_suite_is_evidence_only_if_a_test_passed_or_failed(stage, command, status):
    ours = (Path(sys.executable).parent,)
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "" if "-n" in command.split() else "1"}
    found, said = stage.verdict(*shlex.split(command), files=FILES, path=ours, variables=variables)
    assert found == status, said
    assert said.startswith("no test ran") == (status == "skip")


@pytest.mark.parametrize(
    ("stored", "log", "exit_code", "fail_if_log", "status"),
    [
        ("pass", "=== 2 skipped, 1 warnings in 0.01 seconds ===", 0, None, "skip"),
        ("fail", "\n---\nRan 0 tests in 0.000s\n\nNO TESTS RAN\n", 5, None, "skip"),
        ("fail", "sh: 1: pytest: not found\n", 127, None, "skip"),
        ("fail", "2 skipped in 0.01s", 0, "skipped", "fail"),
        ("fail", "1 skipped in 0.01s\n[matrix ended the stage: it wrote much]\n", 1, None, "fail"),
        ("pass", "1 passed, 2 skipped in 61.00s (0:01:01)", 0, None, "pass"),
        ("timeout", "1 skipped in 0.01s", None, None, "timeout"),
    ],
)
def test_a_stored_attempt_is_judged_again(stored, log, exit_code, fail_if_log, status):
    found, fault = judge.rejudge(
        Status(stored), log, exit_code=exit_code, signal=None, fail_if_log=fail_if_log
    )
    assert (found, fault is None) == (status, status == "pass")


def test_a_release_in_which_no_test_ran_is_neither_blamed_nor_said_to_work(matrix, index):
    index.history("lib", ["", "SKIP = 1", "BREAK = 1", "BREAK = 1"])
    matrix.write(
        "test_lib.py",
        """
        import unittest, lib
        class Case(unittest.TestCase):
            @unittest.skipIf(hasattr(lib, "SKIP"), "not here")
            def test_it(self):
                assert not hasattr(lib, "BREAK")
        """,
    )
    result = matrix("run", "--axis", "lib=all", "--", "python", "-m", "unittest")
    assert result.statuses("lib") == {"1.0": "pass", "1.1": "skip", "1.2": "fail", "1.3": "fail"}
    (finding,) = result.findings
    assert (finding["before"], finding["skipped"], finding["after"]) == ("1.0", ["1.1"], "1.2")
    assert "1.1" not in str(finding["works"])


def test_a_failed_build_is_summed_up_by_its_error():
    said = """Building src==1.0
error: Failed to build `src==1.0`
  cause: The build backend returned an error
  cause: Call to `backend.build_wheel` failed (exit status: 1)

         [stderr]
         OSError: no compiler

hint: Build failures usually indicate a problem with the package or the build environment"""
    assert (
        judge.untested_fault(said).signature == "Failed to build `src==1.0`: OSError: no compiler"
    )
