import signal
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

BROKEN = "raise ValueError('the <planted> fault')"
STAGE = """stages = [{ name = "check", run = "python -c 'import lib'" }]\n"""
TODAY = datetime.now(UTC).date()


def sql(matrix, statement, *values):
    with closing(sqlite3.connect(matrix.folder / "results/matrix.db")) as db, db:
        return db.execute(statement, values).fetchall()


def changed(night):
    cells = {cell["id"]: cell for cell in night.cells}
    return [(c["kind"], *cells[c["cell"]]["axes"].values()) for c in night.changes]


def ran(matrix, night):
    """The releases of lib and dep with which the night executed anything."""
    query = """
        SELECT DISTINCT json_extract(packages, '$.lib'), json_extract(packages, '$.dep')
        FROM attempts JOIN locks ON digest = lock WHERE run = ?
    """
    return set(sql(matrix, query, night.run))


def test_five_nights_run_and_raise_only_what_is_new(matrix, index, hook):
    def release(version, code=""):
        index.add("lib", version, f"import dep\n{code}", requires=["dep", "bystander"])

    def night():
        return matrix("nightly", "job.toml", "--notify", "HOOK", HOOK=hook.url)

    index.add("dep", "1.0")
    index.add("bystander", "1.0")
    release("1.0")
    release("1.1")
    matrix.write("job.toml", 'axes.lib = "latest:2"\n' + STAGE)
    first = night()
    assert (first.code, first.executed, first.changes, first.findings) == (0, 2, [], [])
    assert hook.texts[-1].startswith("job: nothing new\n")

    # The window moves past the last good release, and the webhook is down.
    release("1.2", BROKEN)
    release("1.2.1", BROKEN)
    release("1.3", BROKEN)
    hook.status = 404
    second = night()
    assert (second.code, second.boundaries) == (1, [("break", "lib", "1.1", "1.2")])
    assert changed(second) == [("failing", "1.2.1"), ("failing", "1.3")]
    assert {lib for lib, _ in ran(matrix, second)} <= {"1.1", "1.2", "1.2.1", "1.3"}
    assert second.notes[-1].startswith("Not notified: the webhook answered 404.")

    hook.status = 200
    third = night()
    assert (third.code, third.executed, third.changes, third.findings) == (0, 0, [], [])
    _, overdue, quiet = hook.texts
    assert "job: 2 cells newly failing, 1 finding\nBREAK  lib 1.1 -&gt; 1.2" in overdue
    assert "ValueError: the &lt;planted&gt; fault" in overdue
    assert quiet.startswith("job: nothing new\n")

    # The last night was five days ago, and two dependencies have moved since.
    then = datetime.now(UTC) - timedelta(days=5)
    sql(matrix, "UPDATE runs SET started_at = ?", then.isoformat())
    days = [str(TODAY - timedelta(days=ago)) for ago in (4, 3, 2)]
    index.add("bystander", "2.0", day=days[0])
    index.add("dep", "2.0", "raise ImportError('a moved dependency')", day=days[2])
    fourth = night()
    assert (fourth.code, fourth.boundaries) == (1, [("change", "date", days[1], days[2])])
    assert fourth.findings[0]["cause"] == [
        {"stage": "check", "package": "dep", "before": "1.0", "after": "2.0"}
    ]
    assert changed(fourth) == [("failing", "1.2.1"), ("failing", "1.3")]
    assert {lib for lib, _ in ran(matrix, fourth)} == {"1.2.1", "1.3"}
    assert "cause: dep 1.0 -&gt; 2.0" in hook.texts[-1]

    index.add("lib", "1.3.1", requires=["dep<2"])
    fifth = night()
    assert (fifth.code, fifth.boundaries) == (0, [("fix", "lib", "1.3", "1.3.1")])
    assert changed(fifth) == [("fixed", "1.3.1")]
    assert "1.2.1" not in {lib for lib, _ in ran(matrix, fifth)}
    assert hook.texts[-1].startswith("job: 1 cell fixed, 1 finding\nFIX    lib 1.3 -&gt; 1.3.1")

    assert len(hook.texts) == 5
    assert sql(matrix, "SELECT verb FROM runs") == [("nightly",)] * 5
    assert hook.secret not in second.stdout + second.stderr
    assert hook.secret.encode() not in (matrix.folder / "results/matrix.db").read_bytes()


def test_a_broken_job_stops_no_other_and_a_lost_gpu_is_never_green(matrix, index):
    index.history("lib", [""])
    job = 'axes.lib = "latest:1"\n' + STAGE
    matrix.write("jobs/cpu.toml", job)
    gpu = '{ name = "gpu", run = "true", needs = [], resources = { gpu = 1 } }]'
    matrix.write("jobs/gpu.toml", job.replace("}]", "}, " + gpu).replace("import", "1; import"))
    matrix.write("jobs/typo.toml", job.replace("axes.lib", "axes.lbi"))
    jobs = [f"jobs/{name}.toml" for name in ("cpu", "typo", "gpu")]
    first = matrix("nightly", *jobs, MATRIX_RESOURCES="gpu=1")
    assert (first.code, first.executed) == (3, 3)
    assert [(job["job"], job["exit_code"]) for job in first.jobs] == [
        ("cpu", 0),
        ("typo", 2),
        ("gpu", 0),
    ]
    assert 'error: jobs/typo.toml, axis "lbi": the index has no package' in first.stderr
    for _ in range(2):
        gone = matrix.plain("nightly", *matrix.flags, jobs[2], MATRIX_RESOURCES="gpu=0")
        assert gone.code == 3
        assert gone.stdout.startswith("gpu: INCOMPLETE, 1 cell newly untestable\n")
        assert "that ran last time" in gone.stdout


@pytest.mark.slow
def test_a_dependency_that_breaks_some_cells_and_is_yanked_is_found_both_times(matrix, index):
    index.add("dep", "1.0", "WORKS = True")
    index.add("lib", "1.0", "", requires=["dep"])
    index.add("lib", "1.1", "import dep; assert dep.WORKS, 'moved'", requires=["dep"])
    matrix.write("job.toml", 'axes.lib = "all"\n' + STAGE)
    assert matrix("nightly", "job.toml").code == 0
    index.add("dep", "2.0", "WORKS = False")
    night = matrix("nightly", "job.toml")
    (broke,) = night.findings
    assert (night.code, broke["kind"], broke["axis"]) == (1, "break", "date")
    assert (broke["requires"], broke["works"][0]) == ({"lib": ["1.1"]}, "dep==1.0")
    index.pages["dep"][-1]["yanked"] = True
    night = matrix("nightly", "job.toml")
    (fixed,) = night.findings
    assert (night.code, fixed["kind"], fixed["requires"]) == (0, "fix", {"lib": ["1.1"]})
    assert [(c["package"], c["before"], c["after"]) for c in fixed["cause"]] == [
        ("dep", "2.0", "1.0")
    ]


@pytest.mark.slow
def test_a_change_of_the_users_own_is_raised_and_blamed_on_no_dependency(matrix, index):
    index.add("dep", "1.0")
    matrix.write("check.py", "")
    words = ("nightly", "--with", "dep", "--", "python", "check.py")
    assert matrix(*words).code == 0
    matrix.write("check.py", BROKEN)
    index.add("dep", "2.0")
    night = matrix(*words)
    assert (night.code, night.findings) == (1, [])
    assert "date is not the cause" in night.notes[-1]


@pytest.mark.slow
def test_a_budget_takes_the_newest_first_and_raises_and_finds_a_failure_once(matrix, index):
    index.history("lib", ["", BROKEN, BROKEN])
    matrix.write("job.toml", 'axes.lib = "all"\n' + STAGE)
    nights = [
        matrix("nightly", "job.toml", "--budget", "0.001s", MATRIX_RESOURCES="cpu=1")
        for _ in range(3)
    ]
    assert [list(night.statuses("lib")) for night in nights] == [
        ["1.2"],
        ["1.2", "1.1"],
        ["1.2", "1.1", "1.0"],
    ]
    assert [(n.code, n.executed, n.jobs[0]["left"]) for n in nights] == [
        (1, 1, 2),
        (0, 1, 1),
        (0, 1, 0),
    ]
    assert "The budget ran out in the search" in nights[-1].notes[-1]
    ample = matrix("nightly", "job.toml", "--budget", "1h")
    assert (ample.code, ample.boundaries) == (0, [("break", "lib", "1.0", "1.1")])
    assert matrix("nightly", "job.toml").findings == []


@pytest.mark.slow
def test_neither_an_interruption_nor_an_overlap_nor_a_manual_run_takes_the_alarm(
    matrix, index, tmp_path_factory
):
    gate = tmp_path_factory.mktemp("state") / "open"
    waits = f"import os, time\nwhile not os.path.exists('{gate}'): time.sleep(0.1)\n{BROKEN}"
    index.history("lib", [""])
    matrix.write("job.toml", 'axes.lib = "latest:2"\n' + STAGE)
    words = ("nightly", "job.toml", "--sandbox", "process")
    assert matrix(*words).code == 0
    index.add("lib", "1.1", BROKEN)
    index.add("lib", "1.2", waits)
    cut = matrix.start(*matrix.words(*words), MATRIX_RESOURCES="cpu=2")
    assert any(line.startswith("fail") for line in cut.stderr)
    overlap = matrix(*words)
    assert (overlap.code, overlap.run) == (3, None)
    assert "another nightly of job is still running" in overlap.stderr
    cut.send_signal(signal.SIGINT)
    cut.communicate()
    assert cut.returncode == 130
    gate.touch()
    assert matrix("run", *words[1:], "--as-of", "now").code == 0
    night = matrix(*words)
    assert (night.code, night.boundaries) == (1, [("break", "lib", "1.0", "1.1")])
    assert matrix(*words).code == 0


@pytest.mark.slow
def test_a_dry_run_is_no_night_and_a_search_that_is_taken_up_repeats_no_finding(matrix, index):
    index.history("lib", ["", BROKEN])
    matrix.write("job.toml", 'axes.lib = "all"\n' + STAGE)
    assert matrix("nightly", "job.toml", "--dry-run").code == 0
    first = matrix("nightly", "job.toml")
    assert (first.run, first.code, first.boundaries) == (1, 1, [("break", "lib", "1.0", "1.1")])
    # As when the budget runs out in a second search, after the first has found something.
    sql(matrix, "UPDATE nights SET searched = 0")
    second = matrix("nightly", "job.toml")
    assert (second.code, second.findings) == (0, [])
    again = matrix("nightly", "job.toml", "--rerun")
    assert (again.code, again.changes, again.findings) == (0, [], [])
    assert ran(matrix, again) == {("1.0", None), ("1.1", None)}
