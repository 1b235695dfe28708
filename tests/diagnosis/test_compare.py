"""`matrix compare`, on releases whose figures are planted."""

import pytest

import matrix as library
from tests.watching import rows

# The first 9 of every 30 attempts fall into a slow spell, whichever release they are of.
MEASURE = """
    import json, os, random, lib
    with open({clock!r}, "a") as clock:
        clock.write("x")
        spell = 1.55 if clock.tell() % 30 < 9 else 1
    numbers = {{"latency_ms": lib.COST * spell * random.uniform(0.995, 1.005), "rows": 7}}
    json.dump(numbers, open(os.environ["MATRIX_METRICS"], "w"))
"""


@pytest.fixture
def measure(matrix, tmp_path_factory):
    matrix.write("measure.py", MEASURE.format(clock=str(tmp_path_factory.mktemp("clock") / "n")))
    return "--", "python", "measure.py"


def test_each_value_is_compared_with_the_first_given_and_nothing_runs_twice(matrix, index, measure):
    index.history("lib", ["COST = 8", "COST = 10", "COST = 10", "COST = 11", "raise OSError('no')"])
    words = ("--axis", "lib=1.1,1.3,1.0,1.2,1.4", *measure)
    result = matrix("compare", *words)
    assert (result.code, result.baseline) == (0, {"lib": "1.1"})
    *timed, broken = result.comparisons
    assert (broken["status"], broken["metrics"]) == ("fail", {})
    assert "OSError: no" in broken["summary"]
    planted = [("1.3", "higher", 1.1), ("1.0", "lower", 0.8), ("1.2", "same", 1)]
    for found, (version, verdict, ratio) in zip(timed, planted, strict=True):
        time = found["metrics"]["command.latency_ms"]
        assert (found["axes"], time["verdict"]) == ({"lib": version}, verdict)
        assert time["interval"] == pytest.approx([ratio, ratio], rel=0.05)
        assert found["metrics"]["command.rows"]["verdict"] == "same"

    attempts = library.attempts(matrix.folder / "results/matrix.db").query("alone")
    assert len(attempts) == result.executed - 5
    assert not (attempts.started_at < attempts.finished_at.shift()).any()
    assert sorted(attempts.lib.astype(str)[:4]) == ["1.0", "1.1", "1.2", "1.3"]

    again = matrix("compare", *words)
    assert again.executed == 0
    assert [c["metrics"] for c in again.comparisons] == [c["metrics"] for c in result.comparisons]
    assert matrix.plain("results", "--json").comparisons == again.comparisons
    for name in ("a.html", "a.md", "a.xml"):
        matrix.plain("report", "--output", name)
        assert "lib=1.3 is slower than lib=1.1" in (matrix.folder / name).read_text()
    for command in (["results"], ["show", "--cell", timed[0]["cell"]]):
        assert "lib=1.3 is slower than lib=1.1" in matrix.plain(*command).stdout


@pytest.mark.slow
def test_a_spent_budget_cannot_tell_and_the_next_run_goes_on_from_it(
    matrix, index, measure, monkeypatch
):
    monkeypatch.chdir(matrix.folder)
    monkeypatch.setenv("MATRIX_CACHE", matrix.variables["MATRIX_CACHE"])
    index.history("lib", ["COST = 10", "COST = 20"])
    words = ("--axis", "lib=1.0,1.1", *measure)
    brief = matrix("compare", "--budget", "0.001s", *words)
    (found,) = brief.comparisons
    time = found["metrics"]["command.latency_ms"]
    assert (brief.code, found["rounds"], time["verdict"], time["interval"]) == (
        0,
        1,
        "unclear",
        None,
    )
    assert found["summary"].startswith("Cannot tell") and "budget" in brief.notes[0]

    whole = library.compare(
        command=measure[1:],
        axes={"lib": "1.0,1.1"},
        db=matrix.folder / "results/matrix.db",
        **{flag[2:].replace("-", "_"): value for flag, value in pairs(matrix.flags)},
    )
    (row,) = whole.comparisons.query("metric == 'command.latency_ms'").itertuples()
    assert (row.lib, row.verdict, whole.executed) == ("1.1", "higher", 2 * (row.rounds - 1))

    matrix.plain("forget", "--run", whole.id)
    assert matrix("compare", "--budget", "0.001s", *words).comparisons[0]["rounds"] == 2
    anew = matrix("compare", "--rerun", "--budget", "0.001s", *words)
    assert (anew.executed, anew.comparisons[0]["rounds"]) == (4, 1)
    assert len(rows(matrix.folder, "SELECT DISTINCT series FROM comparison_rounds")) == 2


def pairs(words):
    return zip(words[::2], words[1::2], strict=True)


def test_no_answer_and_bad_input_each_say_why(matrix, index, measure):
    index.history("lib", ["raise OSError('no')", "COST = 1", "COST = 1"])
    broken = matrix("compare", "--axis", "lib=1.0,1.1", *measure)
    assert (broken.code, broken.comparisons[0]["status"]) == (1, "pass")
    assert "the baseline, command lib=1.0, does not run" in broken.notes[-1]
    unknown = matrix("compare", "--axis", "lib=1.1,1.2", "--metric", "colums", *measure)
    assert unknown.code == 1 and "command.rows" in unknown.notes[-1]
    for words, message in (
        (["--axis", "lib=1.1"], "nothing to compare it with"),
        (["--axis", "lib=1.1,1.2", "--budget", "soon"], "write a time above zero"),
    ):
        refused = matrix("compare", *words, *measure)
        assert refused.code == 2 and message in refused.stderr
