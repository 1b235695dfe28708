"""`matrix explain` on tiny releases, in which one function of fifty is planted."""

import pytest

from tests.report.browser import chromium

LIBRARY = """
import json, time
KEPT = []

def spin(count):
    return sum(number * number for number in range(count))

{functions}

def work():
    for number in range(50):
        globals()[f"step_{{number}}"]()
"""
IN_A_CHILD = """
import subprocess, sys
code = "import mylib, threading; t = threading.Thread(target=mylib.work); t.start(); t.join()"
subprocess.run([sys.executable, "-I", "-c", code], env={}, check=True)
"""


def library(**bodies):
    functions = (f"def step_{n}():\n    {bodies.get(f'step_{n}', 'spin(500)')}" for n in range(50))
    return LIBRARY.format(functions="\n\n".join(functions))


def explain(matrix, *arguments):
    return matrix.plain("explain", *arguments, "--json")


def test_a_slow_function_in_a_thread_of_a_child_is_first_stored_and_drawn(matrix, index):
    index.history("mylib", [library(), library(step_31="spin(500); time.sleep(0.4)")])
    matrix.write("parent.py", IN_A_CHILD)
    ends = ("--good", "mylib==1.0", "--bad", "mylib==1.1", "--metric", "seconds")
    assert (
        "matrix explain 1"
        in matrix.plain("bisect", *matrix.flags, *ends, "--", "python", "parent.py").stdout
    )

    found = explain(matrix, 1)
    assert found.code == 0, found.stderr
    (first,) = found.suspects
    assert (first["kind"], first["name"]) == ("function", "mylib.step_31")
    assert first["before"] < first["after"] / 10 and 0.5 < first["share"] <= 1
    assert (found.unit, found.sides) == ("s", ["mylib 1.0", "mylib 1.1"])
    again = explain(matrix, 1)
    assert (again.executed, again.suspects) == (0, found.suspects)

    (finding,) = matrix.plain("results", "--json").findings
    assert finding["explanation"]["suspects"] == found.suspects
    assert "where: function mylib.step_31" in matrix.plain("results").stdout
    assert "█" in matrix.plain("show", 1).stdout
    matrix.plain("report", "--output", "report.md")
    assert "█" in (matrix.folder / "report.md").read_text()
    matrix.plain("report", "--output", "report.html")
    with chromium() as browser:
        page = browser.new_page()
        page.goto((matrix.folder / "report.html").as_uri())
        row = page.locator(".bars tr").first
        before, after = (bar.bounding_box()["width"] for bar in row.locator("i").all())
        assert "mylib.step_31" in row.inner_text() and after > 10 * before


@pytest.mark.slow
def test_the_function_that_keeps_memory_is_named_and_not_the_one_at_the_peak(matrix, index):
    peak = {"step_40": "len(b'x' * (60 << 20))"}
    leak = {"step_7": "KEPT.append(b'x' * (50 << 20))"}
    index.history("mylib", [library(**peak), library(**peak, **leak)])
    axis = ("--axis", "mylib=1.0,1.1", "--metric", "peak_mb", "--budget", "1s")
    compared = matrix("compare", *axis, "--", "python", "-c", "import mylib; mylib.work()")
    first, cell = (compared.cell(mylib=release)["id"] for release in ("1.0", "1.1"))

    found = explain(matrix, "--cell", cell)
    assert [suspect["name"] for suspect in found.suspects] == ["mylib.step_7"], found.stderr
    assert found.unit == "MB" and 45 < found.suspects[0]["after"] < 55
    assert "mylib.step_7" in matrix.plain("show", "--cell", cell).stdout

    baseline = explain(matrix, "--cell", first)
    assert baseline.code == 2 and "nothing to explain" in baseline.stderr
    assert explain(matrix, "--cell", cell, "--timeout", 0).code == 2


def test_a_failure_is_placed_only_where_its_error_is_in_the_package_that_caused_it(matrix, index):
    index.history("mylib", [library(step_3="1 / 0"), library(), library(step_3="KEPT.append(1)")])
    matrix.write("check.py", "import mylib\nmylib.work()\nassert not mylib.KEPT")
    found = matrix("run", "--axis", "mylib=1.0,1.1,1.2", "--", "python", "check.py")
    ids = {finding["kind"]: finding["id"] for finding in found.findings}

    named = explain(matrix, ids["fix"])
    assert (named.code, named.executed) == (0, 0)
    assert [(s["name"], s["share"]) for s in named.suspects] == [("mylib.step_3", None)]

    none = explain(matrix, ids["break"])
    assert (none.code, none.suspects, none.tried[0]) == (1, [], "the stored error")
    assert "names no node" in none.reason and f"matrix blame {ids['break']}" in none.stderr
    assert "where: nothing stands out" in matrix.plain("show", ids["break"]).stdout
