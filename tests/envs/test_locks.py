import sqlite3

import pytest

from tests.index import project, wheel


def locked(matrix, cell):
    query = "SELECT package, version FROM packages WHERE cell = ? AND package != 'python'"
    return dict(sqlite3.connect(matrix.folder / "results/matrix.db").execute(query, [cell["id"]]))


def test_each_environment_is_what_a_user_who_upgraded_one_pin_at_a_time_had(matrix, index):
    index.add("numpy", "1.0", day="2020-01-01")
    index.add("numpy", "2.0", day="2021-01-01")
    index.add("numpy", "3.0", day="2023-01-01")
    index.add("runtime", "1.0", requires=["numpy"], day="2020-02-01")
    index.add("runtime", "2.0", requires=["numpy"], day="2022-02-01")
    index.add("runtime", "3.0", requires=["late"], day="2022-03-01")
    index.add("runtime", "4.0", requires=["numpy>9"], day="2022-04-01")
    index.add("runtime", "5.0", tag="cp27-cp27mu-manylinux1_x86_64", day="2022-05-01")
    index.add("late", "1.0", day="2022-05-01")
    index.add("late", "2.0", day="2024-05-01")
    index.add("format", "1.0", requires=["numpy"], day="2021-06-01")
    words = ("run", "--axis", "runtime=all", "--with", "format==1.0")
    result = matrix(*words, "--", "true")
    numpy = {v: locked(matrix, result.cell(runtime=v))["numpy"] for v in ("1.0", "2.0")}
    assert numpy == {"1.0": "1.0", "2.0": "2.0"}
    assert locked(matrix, result.cell(runtime="3.0"))["late"] == "1.0"
    assert result.cell(runtime="4.0")["status"] == "unresolvable"
    assert "numpy>9" in result.cell(runtime="4.0")["message"]
    assert "no wheel for Python" in result.cell(runtime="5.0")["message"]

    today = matrix(*words, "--as-of", "now", "--", "true")
    assert locked(matrix, today.cell(runtime="1.0"))["numpy"] == "3.0"


@pytest.mark.parametrize("status", [401, pytest.param(403, marks=pytest.mark.slow)])
def test_an_index_that_refuses_is_an_error_and_is_never_remembered(matrix, index, status):
    index.add("lib", "1.0", requires=["dependency"])
    index.add("dependency", "1.0")
    index.refusal = ("/simple/dependency", status)
    refused = matrix("run", "--axis", "lib=1.0", "--", "true")
    assert (refused.code, refused.cell()["status"]) == (3, "error")
    index.refusal = None
    assert matrix("run", "--axis", "lib=1.0", "--", "true").cell()["status"] == "pass"


def test_a_folder_of_wheels_is_an_axis_and_a_rebuilt_wheel_runs_again(matrix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")

    def run(code):
        name, content = wheel("mine", "0.1", code)
        (folder / name).write_bytes(content)
        words = ("--find-links", folder, "--axis", "mine=all")
        return matrix("run", *words, "--", "python", "-c", "import mine").cell()["status"]

    assert [run("raise ValueError('first build')"), run("")] == ["fail", "pass"]


def test_requirements_are_alternatives_and_a_local_project_is_installed(matrix, index):
    index.add("stable", "1.0")
    index.add("nightly", "2.0.dev1")
    index.add("helper", "1.0")
    for name, content in project("app", "0.1", "import helper", requires=["helper"]).items():
        (matrix.folder / name).write_bytes(content)
    matrix.write(
        "job.toml",
        """
        axes.tf = { requirements = ["stable==1.0", "Nightly==2.0.dev1"] }
        stages = [{ name = "check", run = "python -c 'import app, stable'" }]
        """,
    )
    result = matrix("run", "job.toml", "--with", ".", "--no-bisect")
    assert result.statuses("tf") == {"stable==1.0": "pass", "Nightly==2.0.dev1": "fail"}
    assert matrix("run", "job.toml", "--with", ".", "--no-bisect").executed == 0


@pytest.mark.both_sandboxes
@pytest.mark.slow
def test_pythons_come_from_conda_forge_and_are_searched_like_any_axis(matrix, index):
    index.add("lib", "1.0", "import dataclasses")
    del matrix.flags[-2:], matrix.variables["MATRIX_CACHE"]
    ends = ("--good", "python==3.7", "--bad", "python==3.6", "--with", "lib")
    result = matrix("bisect", *ends, "--", "python", "-c", "import lib")
    assert result.boundaries == [("fix", "python", "3.6", "3.7")]
    assert [cause["package"] for cause in result.findings[0]["cause"]] == ["python"]


@pytest.mark.slow
def test_the_default_python_is_the_newest_that_most_releases_support_and_is_kept(matrix, index):
    for version, pythons in {"1.0": "36 37", "1.1": "36 37", "1.2": "36 37 38"}.items():
        for python in pythons.split():
            abi = f"cp{python}{'m' * (python < '38')}"
            index.add("lib", version, tag=f"cp{python}-{abi}-manylinux1_x86_64")
    del matrix.flags[-2:], matrix.variables["MATRIX_CACHE"]
    assert "Python 3.7 " in matrix("run", "--axis", "lib=all", "--", "true").stderr
    index.add("lib", "1.3", tag="cp38-cp38-manylinux1_x86_64")
    later = matrix("run", "--axis", "lib=1.2,1.3", "--dry-run", "--", "true").stderr
    assert "Python 3.7 is this job's default; --python 3.8 suits more" in later
    assert "Python 3.8 " in matrix("run", "--axis", "lib=1.2", "--dry-run", "--", "other").stderr


def test_an_index_that_is_down_from_the_start_still_gives_the_json(matrix, index):
    index.refusal = ("/", 401)
    result = matrix("run", "--axis", "lib=all", "--", "true")
    assert (result.code, result.cells) == (3, [])
    assert "401" in result.notes[0]
