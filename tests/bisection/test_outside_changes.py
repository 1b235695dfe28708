"""Stored results that no longer hold: the world changed, or an outage is to be forgotten."""

import signal
import sys

import pytest

import matrix as api
from tests.conftest import finish
from tests.watching import rows, wait_until

BROKEN = "raise ValueError('the planted fault')"
OUT_OF_TIME_AT_THE_CHANGE = """
from matrix.cli import main
from matrix.runner.outside_changes import OutsideChanges

holds = OutsideChanges._holds

async def holds_and_spends_the_budget(self, reversals):
    answer = await holds(self, reversals)
    self.attempts.budget.deadline = 0
    return answer

OutsideChanges._holds = holds_and_spends_the_budget
main()
"""
"""The command, with a budget that ends just as an outside change is confirmed."""


@pytest.fixture
def world(matrix, tmp_path_factory):
    """A file that no key covers. While it exists, the check fails."""
    expired = tmp_path_factory.mktemp("world") / "expired"
    matrix.write(
        "check.py",
        f"import lib, os\nassert not os.path.exists('{expired}'), 'licence 1234567 expired'",
    )
    return expired


def sweep(matrix, *flags, verb="run"):
    return matrix(verb, "--axis", "lib=all", *flags, "--", "python", "check.py")


def outside(result):
    return [note for note in result.notes if note.startswith("Something outside")]


def test_a_new_release_takes_no_blame_for_a_change_in_the_world(matrix, index, world):
    index.history("lib", [BROKEN, ""])
    assert sweep(matrix).boundaries == [("fix", "lib", "1.0", "1.1")]
    world.touch()
    index.add("lib", "1.2")
    changed = sweep(matrix)
    assert (changed.findings, set(changed.statuses("lib").values())) == ([], {"fail"})
    assert "lib=1.1 passed in run 1" in outside(changed)[0]
    assert "licence 1234567 expired" in outside(changed)[0]
    assert "no longer evidence" in matrix.plain("show", "1").stdout
    again = sweep(matrix)
    assert (again.executed, again.findings, again.cell(lib="1.1")["status"]) == (0, [], "fail")

    world.unlink()
    index.add("lib", "1.3")
    restored = sweep(matrix)
    assert restored.boundaries == [("fix", "lib", "1.0", "1.1")]
    assert restored.statuses("lib") == {"1.0": "fail", "1.1": "pass", "1.2": "pass", "1.3": "pass"}
    assert outside(restored)


def test_a_night_raises_an_outside_change_once_and_blames_no_release(matrix, index, world):
    index.history("lib", ["", ""])
    assert sweep(matrix, verb="nightly").code == 0
    world.touch()
    index.add("lib", "1.2")
    night = sweep(matrix, verb="nightly")
    assert (night.code, night.findings, len(outside(night))) == (1, [], 1)
    assert [change["kind"] for change in night.changes] == ["failing"] * 3
    assert not [note for note in night.notes if "<id>" in note]
    quiet = sweep(matrix, verb="nightly")
    assert (quiet.code, quiet.executed) == (0, 0)


def test_a_cell_whose_first_stage_is_outdated_runs_although_the_budget_is_spent(
    matrix, index, world
):
    index.history("lib", [""])
    matrix.write(
        "job.toml",
        """
        axes.lib = "all"
        axes.mode = { values = ["a", "b"] }
        stages = [
            { name = "make", run = "python check.py" },
            { name = "use", run = "echo {mode}", packages = [] },
        ]
        """,
    )
    world.touch()
    matrix("nightly", "job.toml")
    matrix("run", "job.toml", "--rerun")
    world.unlink()
    index.add("lib", "1.1")
    words = matrix.words("nightly", "job.toml", "--budget", "1h")
    night = finish(matrix.spawn(sys.executable, "-c", OUT_OF_TIME_AT_THE_CHANGE, *words))
    assert [cell["status"] for cell in night.swept] == ["pass"] * 4
    assert (night.code, night.findings, len(outside(night))) == (0, [], 1)


def test_a_bisection_runs_a_stored_good_end_again(matrix, index, world):
    index.history("lib", [""] * 4)
    matrix("run", "--axis", "lib=1.0", "--", "python", "check.py")
    world.touch()
    result = matrix("bisect", "--good", "lib==1.0", "--bad", "lib==1.3", "--", "python", "check.py")
    assert (result.code, result.findings, len(outside(result))) == (1, [], 1)


def test_both_sides_of_a_new_finding_are_run_by_the_run_that_claims_it(matrix, index, world):
    index.history("lib", [BROKEN, ""])
    sweep(matrix)
    index.add("lib", "1.2", BROKEN)
    result = sweep(matrix)
    assert (result.boundaries[1], outside(result)) == (("break", "lib", "1.1", "1.2"), [])
    assert set(api.attempts(matrix.folder / "results/matrix.db", 2).lib) >= {"1.1", "1.2"}
    assert sweep(matrix).executed == 0


@pytest.mark.slow
def test_a_stored_number_makes_no_step_with_a_fresh_one(matrix, index, world):
    index.history("lib", ["", ""])
    size = f"{{'size': 9 if os.path.exists('{world}') else 7}}"
    matrix.write(
        "check.py", f"import json, os; json.dump({size}, open(os.environ['MATRIX_METRICS'], 'w'))"
    )
    assert sweep(matrix, "--metric", "size").findings == []
    world.touch()
    index.add("lib", "1.2")
    assert sweep(matrix, "--metric", "size").findings == []


def test_a_failure_that_comes_and_goes_is_flaky_and_no_outside_change(matrix, index, world):
    index.add("lib", "1.0")
    matrix.write(
        "check.py", f"runs = open('{world}', 'a'); runs.write('x'); assert runs.tell() % 3 == 1"
    )
    assert sweep(matrix).statuses("lib") == {"1.0": "pass"}
    result = sweep(matrix, "--rerun")
    assert (result.statuses("lib"), outside(result)) == ({"1.0": "flaky"}, [])


def test_what_is_forgotten_runs_again_and_stays_in_history(matrix, index, world):
    index.history("lib", ["", ""])
    matrix.write(
        "job.toml",
        """
        axes.lib = "all"
        stages = [
            { name = "make", run = "true", packages = [] },
            { name = "check", run = "python check.py" },
        ]
        """,
    )

    def forget(*words):
        return matrix.plain("forget", "--json", *words)

    world.touch()
    outage = matrix("run", "job.toml")
    world.unlink()
    assert forget("--cell", outage.cell(lib="1.0")["id"]).forgotten == 1
    one = matrix("run", "job.toml", "--no-bisect")
    assert (one.executed, one.statuses("lib")) == (1, {"1.0": "pass", "1.1": "fail"})
    # With the first run's `make` goes the later attempt that read it.
    assert forget("--run", 1).forgotten == 3
    every = matrix("run", "job.toml")
    assert (every.executed, every.statuses("lib")) == (3, {"1.0": "pass", "1.1": "pass"})
    assert (forget("--job", "job").forgotten, forget("--job", "job").forgotten) == (3, 0)

    db = matrix.folder / "results/matrix.db"
    assert list(api.results(db, 1).status) == ["fail", "fail"]
    assert list(api.attempts(db).forgotten) == [True] * 7
    for words in ([], ["--run", 1, "--cell", 1], ["--run", 9], ["--cell", 99], ["--job", "jb"]):
        refused = forget(*words)
        assert (refused.code, refused.stderr[:7]) == (2, "error: ")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_cut_short_keeps_its_settled_boundaries(matrix, index, world, ending):
    """The search for the cause hangs, in the one environment that only it makes."""
    hang = f"import helper, time\nif helper.VERSION == '2.0': open('{world}', 'w'); time.sleep(900)"
    index.add("helper", "1.0", day="2020-01-01")
    index.add("helper", "2.0", day="2021-01-01")
    index.add("lib", "1.0", hang, ["helper"], day="2020-02-01")
    index.add("lib", "2.0", BROKEN, ["helper"], day="2021-02-01")
    words = ("run", *matrix.flags, "--axis", "lib=all", "--", "python", "-c", "import lib")
    driver = matrix.start(*words)
    wait_until(world.exists, driver)
    driver.send_signal(ending)
    stdout, _ = driver.communicate()
    if ending == signal.SIGINT:
        assert (driver.returncode, "BREAK  lib 1.0 -> 2.0" in stdout) == (130, True)
    kept = matrix.plain("results", "--json")
    assert kept.boundaries == [("break", "lib", "1.0", "2.0")]
    assert "ended before" in kept.findings[0]["notes"][0]
    assert rows(matrix.folder, "SELECT finished_at FROM runs") == [{"finished_at": None}]


@pytest.mark.parametrize("exclude", ["", 'exclude = [{ lib = "1.2", limit = "1.4" }]'])
def test_a_boundary_that_another_row_lacks_is_not_rechecked_there(matrix, index, exclude):
    index.history("lib", [""] * 5)
    check = "import lib, os\nassert lib.VERSION < os.environ['MATRIX_AXIS_LIMIT'], 'too new'"
    matrix.write("check.py", check)
    matrix.write(
        "job.toml",
        f"""
        axes.lib = ["1.0", "1.4"]
        axes.limit = {{ values = ["1.2", "1.4"] }}
        stages = [{{ name = "check", run = "python check.py {{limit}}" }}]
        {exclude}
        """,
    )
    expected = [("break", "lib", "1.1", "1.2"), ("break", "lib", "1.3", "1.4")]
    assert matrix("run", "job.toml").boundaries == expected
    again = matrix("run", "job.toml")
    assert (again.boundaries, again.executed) == (expected, 0)
