"""Windows, macOS and ARM are told what to do, before anything that they lack is imported."""

import subprocess
import sys

import pytest

from tests.docs.manual import PAGES

PRETEND = """
import platform, signal, sys

sys.platform, platform.machine = {system!r}, lambda: {machine!r}
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios", "ray"]))
del signal.SIGHUP, signal.SIGKILL
"""
COMMAND = "import runpy; runpy.run_module('matrix', run_name='__main__')"
CALL = """
import matrix

try:
    matrix.{}("job.toml")
except matrix.MatrixError as error:
    print("error:", error)
"""


def pretending(system, machine, code):
    program = PRETEND.format(system=system, machine=machine) + code
    return subprocess.run([sys.executable, "-c", program, "run"], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("system", "machine", "name"),
    [
        ("win32", "AMD64", "Windows"),
        ("win32", "ARM64", "Windows"),
        ("darwin", "arm64", "macOS"),
        ("darwin", "x86_64", "macOS"),
        ("linux", "aarch64", "Linux"),
    ],
)
def test_the_command_and_python_give_the_same_advice(system, machine, name):
    done = pretending(system, machine, COMMAND)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"this is {name} on {machine}" in done.stderr
    assert "Linux container" in done.stderr and "--address" in done.stderr
    assert ("WSL 2" in done.stderr) == (machine == "AMD64")
    assert pretending(system, machine, CALL.format("run")).stdout == done.stderr


def test_on_windows_reading_results_gives_the_advice_that_the_manual_shows():
    advice = pretending("win32", "AMD64", CALL.format("results")).stdout
    assert "WSL 2" in advice and advice in PAGES["docs/troubleshooting.md"]
