"""`matrix blame` as a user runs it, on planted repositories whose releases are on an index."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from matrix import host
from matrix.digest import digest
from tests.diagnosis.repositories import PYPROJECT, GitServer, PlantedRepository, project

GOOD = "def load(rank):\n    return rank\n"
BAD = (
    "def load(rank):\n    if rank > 3:\n"
    "        raise ValueError(f'tensors of rank {rank} are not supported')\n    return rank\n"
)
CHECK = ("--", "python", "-c", "import lib; lib.load(4)")
ENDS = ("--good", "lib==1.0", "--bad", "lib==1.1")


@pytest.fixture
def repository(tmp_path_factory):
    return PlantedRepository(tmp_path_factory.mktemp("served") / "team" / "lib")


@pytest.fixture
def server(repository):
    served = GitServer(repository.folder.parents[1])
    yield served
    served.close()


def blame(matrix, *flags):
    return matrix.plain("blame", 1, "--json", *flags)


@pytest.mark.both_sandboxes(slow="docker")
def test_a_dependencys_commit_is_named_inside_a_merge_and_reaches_every_report(
    matrix, index, repository, server
):
    lib, other = "python/lib.py", {"cli/pyproject.toml": PYPROJECT.format("cli")}
    fork = repository.commit("Start", project("python/") | other | {lib: GOOD}, tag="cli-1.1")
    repository.branch("r1.0")
    repository.commit("Prepare the release", tag="v.1.0")
    repository.branch("main", fork)
    repository.commit("Tidy up", {"python/extra.py": "X = 1"})
    repository.branch("ranks")
    repository.commit("Begin a rewrite", {lib: "def load(:"})
    repository.commit("Use a helper", {lib: "import helper\n" + GOOD})
    parent = repository.commit("Finish the rewrite", {lib: GOOD + "# Done.\n"})
    culprit = repository.commit("Check <b>arguments</b>", {lib: BAD})
    repository.commit("Comment", {lib: BAD + "# Checked.\n"})
    repository.merge("ranks", "Merge pull request #77 from team/ranks")
    repository.commit("Write the notes", tag="lib-1.1")
    url = f"{server.url}/team/lib"
    fields = f"Project-URL: Source, {server.url}/team/gone\nHome-page: {url}/tree/main/python\n"
    for version, code in (("1.0", GOOD), ("1.1", BAD)):
        index.add("lib", version, code, fields=fields)
        index.add("app", version, requires=[f"lib>={version}"])
    found = matrix("bisect", "--good", "app==1.0", "--bad", "app==1.1", *CHECK)
    assert found.boundaries == [("break", "app", "1.0", "1.1")]

    ranked = blame(matrix, "--no-build")
    assert (ranked.code, ranked.commit, ranked.executed) == (0, None, 0), ranked.stderr
    assert (ranked.suspects[0]["sha"], ranked.suspects[0]["pull_request"]) == (culprit, 77)
    assert "adds the error's text" in ranked.suspects[0]["why"]
    assert "None of these was shown to be the cause" in matrix.plain("show", 1, "--markdown").stdout
    mirror = Path(matrix.variables["MATRIX_CACHE"], "git", f"{digest(url)}-blobless")
    listed = ["git", "-C", mirror, "rev-list", "--all", "--objects", "--missing=print"]
    assert "\n?" in subprocess.check_output(listed, text=True), "only what was read is fetched"

    named = blame(matrix)
    assert named.code == 0, named.stderr
    assert (named.package, named.repository, named.suspects) == ("lib", url, [])
    assert named.commit.items() >= {
        *{"sha": culprit, "parent": parent, "pull_request": 77, "effect": "breaks"}.items(),
        *{"subject": "Check <b>arguments</b>", "url": f"{url}/commit/{culprit}"}.items(),
    }
    again = blame(matrix)
    assert (again.executed, again.commit) == (0, named.commit)

    blame(matrix, "--no-build")
    stored = json.loads(matrix.plain("results", "--json").stdout)["findings"][0]["blame"]
    assert stored["commit"] == named.commit, "a later ranking does not hide the commit"
    line = f"{culprit[:10]} Check <b>arguments</b> (pull request #77)"
    assert f"commit: {line}" in matrix.plain("show", 1).stdout
    report = matrix.plain("show", 1, "--markdown").stdout
    assert f"`{line}`" in report and host.cpu_model() in report
    matrix.plain("repro", 1)
    assert f"`{line}`" in (matrix.folder / "repro-1/README.md").read_text()
    matrix.plain("report", "--output", "page.html")
    assert "Check &lt;b&gt;arguments" in (matrix.folder / "page.html").read_text()


def test_what_cannot_be_shown_is_never_named(matrix, index, repository):
    index.add("lib", "1.0", BAD, fields="Project-URL: Source, ext::sh -c true\n")
    index.add("lib", "1.1", GOOD, fields=f"Home-page: {repository.folder.as_uri()}\n")
    matrix("bisect", "--bad", "lib==1.0", "--good", "lib==1.1", *CHECK)

    bare = blame(matrix)
    assert (bare.code, bare.commit, bare.repository) == (0, None, None)
    assert "--repo" in bare.reason
    ((file, name, diff),) = (function.values() for function in bare.functions)
    assert (file, name) == ("lib.py", "load") and "-    if rank > 3:" in diff

    repository.commit("Start", project() | {"lib.py": BAD}, tag="1.0")
    untagged = blame(matrix, "--repo", repository.folder / "..")
    assert untagged.code == 2 and "cannot be read as a git repository" in untagged.stderr
    unbuilt = repository.commit("Begin", {"lib.py": "def load(:"})
    other = repository.commit("Go on", {"lib.py": "import helper\n" + GOOD})
    last = repository.commit("Finish", {"lib.py": GOOD}, tag="1.1")
    ranged = blame(matrix, "--repo", repository.folder)
    assert (ranged.code, ranged.commit) == (0, None), ranged.stderr
    assert {suspect["sha"] for suspect in ranged.suspects} == {unbuilt, other, last}
    results = {one["sha"]: one["result"] for one in ranged.tried}
    assert results[unbuilt].startswith("does not build: SyntaxError")
    assert results[other] == "ends otherwise: ModuleNotFoundError: No module named 'helper'"

    repository.git("tag", "--delete", "1.1")
    repository.commit("Undo", {"lib.py": BAD + "# Again.\n"}, tag="1.1")
    unlike = blame(matrix, "--repo", repository.folder)
    assert (unlike.code, unlike.commit) == (1, None)
    assert "do not behave like the released wheels: the good one fails" in unlike.reason

    repository.git("tag", "--delete", "1.1")
    repository.commit("Hang", {"backend.py": "import time; time.sleep(600)"}, tag="1.1")
    slow = blame(matrix, "--repo", repository.folder, "--timeout", 2)
    assert slow.commit is None and "1.1 does not build: the build took longer" in slow.reason

    for flags, said in [
        (("--repo", "ext::sh -c true"), "no URL of a repository"),
        (("--repo=--upload-pack=true",), "no URL of a repository"),
        (("--package", "lob"), "no two releases"),
        (("--timeout", "0"), "no time"),
        (("--cell", "1"), "needs two releases"),
    ]:
        refused = blame(matrix, *flags)
        assert refused.code == 2 and said in refused.stderr, refused.stderr


@pytest.mark.slow
def test_a_step_in_a_metric_is_blamed_on_the_commit_that_makes_it(matrix, index, repository):
    repository.commit("Start", project() | {"lib.py": "COST = 100"}, tag="v1.0")
    repository.commit("Grow a little", {"lib.py": "COST = 110"})
    culprit = repository.commit("Copy everything (#5)", {"lib.py": "COST = 290"})
    repository.commit("Grow again", {"lib.py": "COST = 300"}, tag="v1.1")
    index.history("lib", ["COST = 100", "COST = 300"])
    matrix.write(
        "work.py",
        """
        import json, os, lib
        json.dump({"cost": lib.COST}, open(os.environ["MATRIX_METRICS"], "w"))
        """,
    )
    matrix("bisect", *ENDS, "--metric", "cost", "--", "python", "work.py")
    named = blame(matrix, "--repo", repository.folder)
    assert named.code == 0, named.stderr
    assert (named.commit["sha"], named.commit["pull_request"]) == (culprit, 5)
    assert named.commit["evidence"].startswith("cost is 110 at")


@pytest.mark.slow
def test_a_slowdown_is_blamed_on_its_commit(matrix, index, repository):
    quick, slow = "import time; time.sleep(0.05)", "import time; time.sleep(1)"
    repository.commit("Start", project() | {"lib.py": quick}, tag="v1.0")
    commits = [
        repository.commit(f"Change {n}", {"lib.py": f"{slow if n >= 4 else quick}  # {n}"})
        for n in range(7)
    ]
    repository.git("tag", "v1.1")
    index.history("lib", [quick, slow])
    matrix("bisect", *ENDS, "--metric", "seconds", "--", "python", "-c", "import lib")
    assert blame(matrix, "--repo", repository.folder).commit["sha"] == commits[4]
    assert blame(matrix, "--repo", repository.folder).executed == 0


@pytest.mark.slow
def test_a_flaky_failure_is_blamed_on_its_commit(matrix, index, repository):
    flaky = "import random\ndef load(rank):\n    assert random.random() < 0.4, 'lost a race'\n"
    repository.commit("Start", project() | {"lib.py": GOOD}, tag="v1.0")
    commits = [
        repository.commit(f"Change {n}", {"lib.py": f"{flaky if n >= 3 else GOOD}# {n}"})
        for n in range(10)
    ]
    repository.git("tag", "v1.1")
    index.history("lib", [GOOD, flaky])
    matrix("bisect", *ENDS, *CHECK)
    assert blame(matrix, "--repo", repository.folder).commit["sha"] == commits[3]
    assert blame(matrix, "--repo", repository.folder).executed == 0


NATIVE = {
    "pyproject.toml": """
[build-system]
requires = ["setuptools>=64", "setuptools-scm>=8"]
build-backend = "setuptools.build_meta"

[project]
name = "planted-native"
dynamic = ["version"]

[tool.setuptools_scm]
""",
    "setup.py": "from setuptools import Extension, setup\n"
    "setup(packages=[], ext_modules=[Extension('native', ['native.c'])])",
    ".gitignore": "build\n*.egg-info\n",
}
MODULE = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native"};
PyMODINIT_FUNC PyInit_native(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "ANSWER", %s);
    return module;
}
"""


@pytest.mark.slow
def test_a_c_extension_with_setuptools_scm_is_built_in_the_sandbox(real, repository):
    def release(tag):
        repository.git("tag", tag)
        build = [
            "build",
            "--wheel",
            "--python",
            sys.executable,
            "--out-dir",
            real.folder / "wheels",
        ]
        subprocess.run([find_uv_bin(), *build], cwd=repository.folder, check=True)

    repository.commit("Start", NATIVE | {"native.c": MODULE % "42"})
    release("v1.0")
    repository.commit("Begin a sum", {"native.c": MODULE % "40 +"})
    repository.commit("End the sum", {"native.c": MODULE % "40 + 2"})
    culprit = repository.commit("Tune", {"native.c": MODULE % "40 + 3"})
    repository.commit("Write the notes")
    release("v1.1")
    real(
        *("bisect", "--good", "planted-native==1.0", "--bad", "planted-native==1.1"),
        *("--python", "{}.{}".format(*sys.version_info), "--find-links", "wheels"),
        *("--", "python", "-c", "import native; assert native.ANSWER == 42"),
    )
    named = blame(real, "--repo", repository.folder)
    assert named.commit and named.commit["sha"] == culprit, named.stderr


@pytest.mark.slow
def test_a_finding_between_commits_is_followed_into_its_merge(matrix, repository):
    repository.commit("Start", project() | {"lib.py": GOOD}, tag="v1.0")
    repository.branch("side")
    culprit = repository.commit("Check", {"lib.py": BAD})
    repository.commit("Write the notes")
    merge = repository.merge("side", "Merge pull request #3 from team/side")
    good, bad = (f"lib @ git+{repository.folder.as_uri()}@{end}" for end in ("v1.0", "main"))
    assert matrix("bisect", "--good", good, "--bad", bad, *CHECK).findings[0]["after"] == merge
    named = blame(matrix)
    assert (named.commit["sha"], named.commit["pull_request"]) == (culprit, 3)
