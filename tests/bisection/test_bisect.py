import subprocess

import pytest

from tests.index import project

BROKEN = "raise ValueError('the planted fault')"
OTHER = "raise KeyError('unrelated')"
IMPORT = ("--", "python", "-c", "import lib")


def ends(good, bad):
    return "--good", good, "--bad", bad


def causes(finding):
    return [(cause["package"], cause["before"], cause["after"]) for cause in finding["cause"]]


def test_an_unrelated_failure_in_mid_range_takes_no_blame(matrix, index):
    index.history("lib", ["", "", OTHER, OTHER, OTHER, OTHER, "", BROKEN, BROKEN])
    result = matrix("bisect", *ends("lib==1.0", "lib==1.8"), *IMPORT)
    assert result.boundaries[0] == ("break", "lib", "1.6", "1.7")
    assert {b[2:] for b in result.boundaries[1:]} == {("1.1", "1.2"), ("1.5", "1.6")}
    assert ["planted" in finding["signature"] for finding in result.findings] == [
        True,
        False,
        False,
    ]


def test_a_start_that_another_failure_hides_is_given_as_a_range(matrix, index):
    index.history("lib", ["", OTHER, OTHER, BROKEN])
    result = matrix("bisect", *ends("lib==1.0", "lib==1.3"), *IMPORT)
    assert result.boundaries == [("break", "lib", "1.0", "1.1"), ("change", "lib", "1.2", "1.3")]
    assert "a range: after 1.0, up to 1.3" in " ".join(result.findings[1]["notes"])


def test_a_bad_end_alone_gives_the_break_and_the_fix(matrix, index):
    index.history("lib", [""] * 3 + [BROKEN] * 6 + [""] * 3)
    result = matrix("bisect", "--bad", "lib==1.5", *IMPORT)
    assert result.boundaries == [("break", "lib", "1.2", "1.3"), ("fix", "lib", "1.8", "1.9")]


def test_ends_that_do_not_behave_as_claimed_exit_1_and_say_what_was_not_varied(matrix, index):
    index.history("lib", ["", "", BROKEN, BROKEN])
    index.add("lib", "2.0", requires=["lib<1"])
    index.history("moving", [""] * 4)
    index.add("steady", "1.0")
    command = ("--with", "moving", "--with", "steady", *IMPORT)
    for good, bad, reason in [
        ("1.0", "1.1", "the bad end passes"),
        ("1.2", "1.3", "the good end fails too, in the same way"),
        ("1.2", "1.1", "Swap --good and --bad?"),
        ("1.0", "2.0", "the bad end cannot be tested"),
    ]:
        result = matrix("bisect", *ends(f"lib=={good}", f"lib=={bad}"), *command)
        assert (result.code, result.findings) == (1, [])
        assert reason in result.notes[0]
        assert result.notes[1].startswith("Not varied: Python")
        assert ("steady" in result.notes[1], "moving" in result.notes[1]) == (True, bad == "2.0")


def test_a_test_that_fails_now_and_then_at_both_ends_is_called_flaky(
    matrix, index, tmp_path_factory
):
    index.history("lib", ["", ""])
    runs = tmp_path_factory.mktemp("runs")
    check = f"""import lib, os
os.makedirs(own := '{runs}/' + lib.VERSION, exist_ok=True)
open(f'{{own}}/{{os.getpid()}}', 'w')
assert (len(os.listdir(own)) == 1) == (lib.VERSION == '1.1'), 'unlucky'"""
    result = matrix("bisect", *ends("lib==1.0", "lib==1.1"), "--", "python", "-c", check)
    assert result.code == 1 and "the test is flaky" in result.notes[0]


def test_the_cause_is_the_dependency_that_came_along(matrix, index):
    for name in ("guilty", "innocent", "forced"):
        index.add(name, "1.0", day="2020-01-01")
        index.add(name, "2.0", BROKEN * (name == "guilty"), day="2021-01-01")
    needs = ["guilty", "innocent"]
    index.add("lib", "1.0", "import guilty", [*needs, "forced<2"], day="2020-02-01")
    index.add("lib", "2.0", "import guilty", [*needs, "forced>=2"], day="2021-02-01")
    result = matrix("bisect", *ends("lib==1.0", "lib==2.0"), *IMPORT)
    assert causes(result.findings[0]) == [("guilty", "1.0", "2.0")]
    assert result.findings[0]["works"] == ["lib==2.0 guilty==1.0", "lib==1.0"]
    assert "probe" in {cell["origin"] for cell in result.cells}


def test_dates_are_searched_by_day_and_days_with_one_lock_share_their_attempts(matrix, index):
    index.add("lib", "1.0", "import dependency", ["dependency"], day="2024-01-01")
    index.add("dependency", "1.0", day="2024-01-01")
    index.add("dependency", "2.0", BROKEN, day="2024-06-16")
    result = matrix(
        "bisect", *ends("date==2024-02-01", "date==2024-12-01"), "--with", "lib", *IMPORT
    )
    assert result.boundaries == [("break", "date", "2024-06-15", "2024-06-16")]
    assert causes(result.findings[0]) == [("dependency", "1.0", "2.0")]
    assert result.executed <= 14


def test_of_several_pins_only_the_guilty_pair_is_named(matrix, index):
    for name in "abc":
        index.history(name, [""] * 5)
    check = "import a, c; assert a.VERSION < '1.3' or c.VERSION < '1.2', 'together'"
    pins = [word for name in "abc" for word in ends(f"{name}==1.0", f"{name}==1.4")]
    result = matrix("bisect", *pins, "--", "python", "-c", check)
    found = {f["axis"]: (f["after"], f["requires"]) for f in result.findings}
    assert found == {"a": ("1.3", {"c": ["1.4"]}), "c": ("1.2", {"a": ["1.4"]})}


def test_two_cells_of_a_job_are_tried_under_each_value_of_the_open_axes(matrix, index):
    index.history(
        "lib-cpu", ["", "", "import sys; assert sys.argv[1] != 'b'", BROKEN.replace("raise", "#")]
    )
    matrix.write(
        "job.toml",
        """
        axes = { lib = { package = "lib-cpu", versions = "latest:1" }, route.values = ["a", "b"] }
        stages = [{ name = "check", run = "python -c 'import lib_cpu' {route}" }]
        """,
    )
    result = matrix("bisect", "job.toml", *ends("lib==1.3", "lib==1.2"))
    assert result.boundaries == [("fix", "lib", "1.2", "1.3")]
    assert result.findings[0]["requires"] == {"route": ["b"]}


@pytest.mark.parametrize(
    ("size", "guilty"), [pytest.param(50, ["p37"], marks=pytest.mark.slow), (6, ["p01", "p04"])]
)
def test_two_freeze_files_give_the_culprits_in_thirty_attempts_each(matrix, index, size, guilty):
    names = [f"p{number:02}" for number in range(size)]
    for name in names:
        index.history(name, [""] * 4)
    for file, version in (("works.txt", "1.0"), ("broken.txt", "1.3")):
        matrix.write(
            file, "# frozen\n" + "".join(f"{name.upper()}=={version}\r\n" for name in names)
        )
    check = f"assert any(__import__(name).VERSION < '1.2' for name in {guilty})"
    result = matrix("bisect", *ends("works.txt", "broken.txt"), "--", "python", "-c", check)
    assert result.boundaries == [("break", name, "1.1", "1.2") for name in guilty]
    assert [len(finding["requires"]) for finding in result.findings] == [len(guilty) - 1] * len(
        guilty
    )
    assert result.executed <= 30 * len(guilty)


def test_commits_are_built_and_searched(matrix, tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")

    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output([*command, *arguments], cwd=repository, text=True).strip()

    git("init", "--quiet", "--initial-branch=main")
    commits = []
    for number in range(7):
        hook = "raise OSError('does not build')" if number == 3 else "pass"
        for name, content in project(
            "lib", "0.1", f"{number}; " + BROKEN * (number > 3), hook=hook
        ).items():
            (repository / name).write_bytes(content)
        git("add", ".")
        git("commit", "--quiet", "--message", f"Change {number}")
        commits.append(git("rev-parse", "HEAD"))
    git("tag", "v1", commits[0])
    url = f"git+{repository.as_uri()}"
    result = matrix("bisect", *ends(f"lib @ {url}@v1", f"lib @ {url}@main"), *IMPORT)
    assert result.boundaries == [("break", "lib", commits[2], commits[4])]
    assert result.findings[0]["skipped"] == [commits[3]]
    assert [cause["package"] for cause in result.findings[0]["cause"]] == ["lib"]

    stages = "stages = [{ name = 'check', run = 'python -c \"import lib\"' }]"
    matrix.write(
        "job.toml", f"axes.lib = {{ git = '{repository}', revisions = 'v1..main' }}\n{stages}"
    )
    assert matrix("run", "job.toml").boundaries == result.boundaries


def test_an_intermittent_failure_is_flaky_and_is_placed_all_the_same(
    matrix, index, tmp_path_factory
):
    """Each bad release passes its first run, and from then on fails two runs in three."""
    state = tmp_path_factory.mktemp("state")
    flaky = f"runs = open('{state}/' + VERSION, 'a'); runs.write('x')\nassert runs.tell() % 3 == 1"
    index.history("lib", [""] * 5 + [flaky] * 6)
    result = matrix("bisect", "--sandbox", "process", *ends("lib==1.0", "lib==1.10"), *IMPORT)
    assert result.boundaries == [("break", "lib", "1.4", "1.5")]
    assert 0.3 < result.findings[0]["rate"] < 0.8
    assert result.cell(lib="1.10")["status"] == "flaky"
    assert 0.3 < result.cell(lib="1.10")["rate"] < 0.8


@pytest.mark.slow
def test_a_step_in_a_metric_is_found_through_noise_and_no_step_is_no_finding(matrix, index):
    index.history("lib", ["COST = 10"] * 4 + ["COST = 15"] * 3)
    matrix.write(
        "measure.py",
        """
        import json, os, random, lib
        numbers = {"cost": lib.COST + random.random(), "size": 7}
        json.dump(numbers, open(os.environ["MATRIX_METRICS"], "w"))
        """,
    )

    def search(metric):
        words = (*ends("lib==1.0", "lib==1.6"), "--metric", metric)
        return matrix("bisect", *words, "--", "python", "measure.py")

    result = search("cost")
    assert result.boundaries == [("metric", "lib", "1.3", "1.4")]
    shift = result.findings[0]["metric"]
    assert (shift["direction"], shift["name"]) == ("up", "command.cost")
    assert 1.3 < shift["ratio"] < 1.7
    steady, unknown = search("size"), search("sise")
    assert (steady.code, steady.findings, steady.executed) == (1, [], 0)
    assert "command.size" in unknown.notes[0]


def test_freeze_files_whose_pins_conflict_are_searched_as_they_are(matrix, index):
    index.add("old", "1.0", requires=["base<2"])
    index.add("base", "2.0")
    index.history("other", ["", ""])
    index.history("lib", ["", "", BROKEN, BROKEN])
    matrix.write("works.txt", "old==1.0\nbase==2.0\nother==1.0\nlib==1.0\n")
    matrix.write("broken.txt", "old==1.0\nbase==2.0\nother==1.1\nlib==1.3\n")
    result = matrix("bisect", *ends("works.txt", "broken.txt"), *IMPORT)
    assert result.boundaries == [("break", "lib", "1.1", "1.2")]


def test_each_branch_of_a_job_gets_its_own_answer(matrix, index):
    for name in "ab":
        index.history(name, ["", BROKEN])
    stage = "{{ name = '{0}', run = 'python -m {0}', packages = ['{0}'], needs = [] }}".format
    matrix.write(
        "job.toml", f"axes = {{ a = 'all', b = 'all' }}\nstages = [{stage('a')}, {stage('b')}]"
    )
    result = matrix("bisect", "job.toml", *ends("a==1.0", "a==1.1"), *ends("b==1.0", "b==1.1"))
    assert sorted(result.boundaries) == [("break", name, "1.0", "1.1") for name in "ab"]
