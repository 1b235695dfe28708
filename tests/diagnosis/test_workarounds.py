"""`matrix workaround` on tiny releases, whose faults variables can cure."""

import json

import pytest

from matrix.diagnosis.workaround.candidates import parse_tries
from matrix.errors import InputError

PAIR = """
import os
assert os.getenv("FAST") == "0" and os.getenv("THREADS") == "1", "the sum is wrong"
assert not os.getenv("HARM"), "harmed"
"""
CHAIN = """
axes.converter = ["1.0", "1.1"]

[[stages]]
name = "source"
run = "sh source.sh"

[[stages]]
name = "convert"
run = "python convert.py"
packages = ["converter"]

[[stages]]
name = "check"
run = "python check.py"
needs = ["convert"]
"""
PATHS = """
import os, pathlib
IN, OUT = (pathlib.Path(os.environ[f"MATRIX_{x}"]) for x in ("IN", "OUT"))
"""


def tries(*variables):
    return [word for variable in variables for word in ("--try", variable)]


def workaround(matrix, *arguments):
    return matrix.plain("workaround", *arguments, "--json")


def variable(name, value):
    return {"tool": "env", "name": name, "value": value}


def test_a_pair_that_cures_only_together_is_found_stored_and_handed_on(matrix, index):
    index.history("mylib", ["", PAIR, PAIR, PAIR, "", ""])
    ends = ("--good", "mylib==1.0", "--bad", "mylib==1.1")
    assert matrix("bisect", *ends, "--", "python", "-c", "import mylib").code == 0

    none = workaround(matrix, 1, *tries("FAST=0", "OTHER=1"))
    assert (none.code, none.workarounds) == (1, [])
    assert none.tried == [variable("FAST", "0"), variable("OTHER", "1")]
    assert "no switch cures it" in none.reason and "env: FAST=0; OTHER=1" in none.stderr

    given = tries("A=1", "FAST=0", "HARM=1", "B=1", "THREADS=1", "C=1")
    found = workaround(matrix, 1, *given)
    assert found.code == 0, found.stderr
    (best,) = found.workarounds
    assert best["switches"] == [variable("FAST", "0"), variable("THREADS", "1")]
    assert best["snippet"] == "export FAST=0\nexport THREADS=1"
    assert best["fixed_in"] == "1.4" and best["time_ratio"] > 0 and best["passes"] >= 3

    again = workaround(matrix, 1, *given)
    assert (again.executed, again.workarounds) == (0, found.workarounds)

    assert matrix.plain("repro", 1).code == 0
    for name in ("report.html", "report.md"):
        assert matrix.plain("report", "--output", name).code == 0
    texts = [
        (matrix.folder / n).read_text() for n in ("report.html", "report.md", "repro-1/README.md")
    ]
    texts += [matrix.plain("show", 1, *flags).stdout for flags in ([], ["--markdown"])]
    assert all("export THREADS=1" in text for text in texts)
    results = matrix.plain("results", "--json")
    assert results.run == 1 and results.findings[0]["workarounds"] == found.workarounds
    passing = workaround(matrix, "--cell", results.cell(mylib="1.0")["id"])
    assert passing.code == 2 and "needs no workaround" in passing.stderr


@pytest.mark.both_sandboxes(slow="process")
def test_a_cell_is_cured_by_a_variable_of_a_package_that_it_has(matrix, index):
    """A stand-in for NumPy, since no real fault of one CPU's kernels shows on every machine."""
    index.history("numpy", ["import os; assert os.getenv('OPENBLAS_CORETYPE') == 'Nehalem'"] * 2)
    index.add("protobuf", "1.0")
    command = ("--", "python", "-c", "import numpy")
    ran = matrix("run", "--axis", "numpy=1.0,1.1", "--with", "protobuf", *command)
    cell = ran.cell(numpy="1.0")["id"]
    found = workaround(matrix, "--cell", cell)
    (best,) = found.workarounds
    assert best["switches"] == [variable("OPENBLAS_CORETYPE", "Nehalem")]
    assert (best["time_ratio"], best["fixed_in"]) == (None, None)
    # protobuf is never imported, and TensorFlow is not there.
    assert {switch["name"] for switch in found.tried} == {"OPENBLAS_CORETYPE"}
    assert "OPENBLAS_CORETYPE=Nehalem" in matrix.plain("show", "--cell", cell).stdout


def test_each_workaround_is_tried_on_the_release_that_the_user_has(matrix, index):
    needs = "import os; assert {}, 'wrong'".format
    either, one = needs("'A' in os.environ or 'B' in os.environ"), needs("'B' in os.environ")
    index.history("mylib", ["", either, one, ""])
    ends = ("--good", "mylib==1.0", "--bad", "mylib==1.2")
    assert matrix("bisect", *ends, "--", "python", "-c", "import mylib").code == 0
    found = workaround(matrix, 1, *tries("A=1", "B=1")).workarounds
    assert {one["switches"][0]["name"]: one["later"] for one in found} == {
        "A": {"release": "1.2", "cured": False},
        "B": {"release": "1.2", "cured": True},
    }
    low, high = found[0]["time_range"]
    assert low <= found[0]["time_ratio"] <= high and found[0]["time_metric"] == "seconds"
    report = matrix.plain("show", 1, "--markdown").stdout
    for part in ("still fails with `1.2`", "Fixed in `1.3`", "does not cure 1.2", "also cures 1.2"):
        assert part in report


def test_a_failure_that_comes_and_goes_is_not_cured_by_luck(matrix, index, tmp_path_factory):
    """Every fourth run fails, so any switch passes three times in a row."""
    counter = tmp_path_factory.mktemp("counter")
    index.add(
        "mylib",
        "1.0",
        f"import os, tempfile; tempfile.mkstemp(dir={str(counter)!r})\n"
        f"assert len(os.listdir({str(counter)!r})) % 4 != 1",
    )
    if "docker" in matrix.flags:
        pytest.skip("a container cannot count its runs")
    ran = matrix("run", "--with", "mylib", "--", "python", "-c", "import mylib")
    found = workaround(matrix, "--cell", ran.swept[0]["id"], *tries("USELESS=1"))
    assert (found.code, found.tried) == (1, [variable("USELESS", "1")])


@pytest.mark.slow
def test_a_switch_goes_upstream_of_the_failure_but_never_bends_the_reference(matrix, index):
    index.history(
        "converter", ["import os; ERROR = 0", "import os; ERROR = 'PLAIN' not in os.environ"]
    )
    matrix.write("job.toml", CHAIN)
    matrix.write("source.sh", "printf ${BEND:-0} > $MATRIX_OUT/reference.npz")
    matrix.write(
        "convert.py", PATHS + "import converter\n(OUT / 'y').write_text(str(+converter.ERROR))"
    )
    matrix.write(
        "check.py",
        PATHS
        + "assert (IN / 'convert/y').read_text() == (IN / 'source/reference.npz').read_text()",
    )
    ran = matrix("run", "job.toml")
    assert ran.boundaries == [("break", "converter", "1.0", "1.1")], ran.stderr
    (best,) = workaround(matrix, 1, *tries("BEND=1", "PLAIN=1")).workarounds
    assert (best["switches"], best["stages"]) == ([variable("PLAIN", "1")], ["convert"])


@pytest.mark.slow
def test_a_step_in_a_metric_is_cured_only_at_the_good_level(matrix, index):
    slow = "import os; COST = 10 if os.getenv('OLD') else 16 if os.getenv('HALF') else 20"
    index.history("mylib", ["COST = 10", slow, slow, "COST = 9"])
    matrix.write(
        "work.py",
        """
        import json, os, mylib
        json.dump({"cost": mylib.COST}, open(os.environ["MATRIX_METRICS"], "w"))
        """,
    )
    ends = ("--good", "mylib==1.0", "--bad", "mylib==1.1", "--metric", "cost")
    assert matrix("bisect", *ends, "--", "python", "work.py").code == 0
    (best,) = workaround(matrix, 1, *tries("HALF=1", "OLD=1")).workarounds
    assert (best["switches"], best["fixed_in"]) == ([variable("OLD", "1")], "1.3")


@pytest.mark.parametrize("text", ["FAST", "=1", "A B=1", "MATRIX_OUT=x"])
def test_what_is_no_variable_of_the_users_is_refused(text):
    with pytest.raises(InputError, match="--try"):
        parse_tries([text])


def test_a_value_may_hold_anything():
    assert json.dumps(parse_tries(["A=", "B=x=y z"])) == '[["env", "A", ""], ["env", "B", "x=y z"]]'
