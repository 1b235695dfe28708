"""A search by date, where a release has been yanked since."""

import pytest

BROKEN = "raise ValueError('planted')"
ENDS = ("--good", "date=2020-01-02", "--bad", "date=2020-01-09", "--with", "lib")
CHECK = ("--", "python", "-c", "import lib")


def test_a_yanked_dependency_is_found_though_the_bad_day_passes_without_it(matrix, index):
    index.add("lib", "1.0", "import dep", ["dep"], day="2020-01-01")
    index.add("dep", "1.0", day="2020-01-01")
    index.add("dep", "1.1", BROKEN, day="2020-01-05", yanked=True)
    run = matrix("bisect", *ENDS, *CHECK)
    assert (run.code, run.boundaries) == (0, [("break", "date", "2020-01-04", "2020-01-05")])
    (found,) = run.findings
    assert [(c["package"], c["after"]) for c in found["cause"]] == [("dep", "1.1")]
    (note,) = found["notes"]
    assert "dep 1.1 was yanked, on a day that is unknown" in note
    assert "without it, 2020-01-04 passes and 2020-01-05 passes" in note
    assert matrix("bisect", *ENDS, *CHECK).executed == 0


def test_a_yanked_culprit_comes_before_the_release_that_kept_its_fault(matrix, index):
    index.add("lib", "1.0", day="2020-01-01")
    index.add("lib", "1.1", BROKEN, day="2020-01-04", yanked=True)
    index.add("lib", "1.2", BROKEN, day="2020-01-07")
    run = matrix("bisect", *ENDS, *CHECK)
    assert [found["after"] for found in run.findings] == ["2020-01-04", "2020-01-07"]
    assert "after the yank; with it, 2020-01-06 gives fail" in run.findings[1]["notes"][0]


def test_a_failure_that_only_the_yank_brings_is_found_and_says_so(matrix, index):
    index.add("lib", "1.0", day="2020-01-01")
    index.add("lib", "1.1", BROKEN, day="2020-01-05")
    index.add("lib", "1.2", day="2020-01-05", yanked=True)
    (found,) = matrix("bisect", *ENDS, *CHECK).findings
    assert (found["after"], found["cause"][0]["after"]) == ("2020-01-05", "1.1")
    assert "lib 1.2 was yanked" in found["notes"][0]
    assert "with it, 2020-01-04 passes and 2020-01-05 passes" in found["notes"][0]


@pytest.mark.slow
def test_as_of_a_day_a_yanked_dependency_is_tried_and_swapped_ends_stay_no_answer(matrix, index):
    index.add("dep", "1.0", "OLD = 1", day="2020-01-01")
    index.add("dep", "1.1", day="2020-01-05", yanked=True)
    index.add("lib", "0.9", BROKEN, ["dep"], day="2020-01-01")
    index.add("lib", "1.0", "", ["dep"], day="2020-01-01")
    index.add("lib", "1.1", "from dep import OLD", ["dep"], day="2020-01-02")
    words = ("bisect", "--as-of", "2020-01-09", "--bad", "lib==1.1")
    (found,) = matrix(*words, "--good", "lib==1.0", *CHECK).findings
    assert (found["after"], found["notes"][0][:18]) == ("1.1", "dep 1.1 was yanked")
    swapped = matrix(*words[:3], "--good", "lib==0.9", "--bad", "lib==1.0", *CHECK)
    assert (swapped.code, swapped.findings) == (1, [])


def test_a_sweep_of_dates_finds_a_yanked_dependency_too(matrix, index):
    index.add("lib", "1.0", day="2020-01-01")
    index.add("lib", "1.1", BROKEN, day="2020-01-05", yanked=True)
    (found,) = matrix(
        "run", "--axis", "date=2020-01-02,2020-01-09", "--with", "lib", *CHECK
    ).findings
    assert (found["after"], found["notes"][0][:18]) == ("2020-01-05", "lib 1.1 was yanked")
