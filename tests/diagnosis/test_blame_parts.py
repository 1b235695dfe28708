"""The parts of `matrix blame` that need a repository and no Ray."""

import asyncio
import random
from contextlib import closing
from email import message_from_string
from types import SimpleNamespace

import pytest

from matrix import host
from matrix.bisection.algorithms.commits import MAX_UNTESTABLE, last_change, next_commits
from matrix.bisection.algorithms.observations import Observation
from matrix.cache import git
from matrix.cache.directory import Cache
from matrix.diagnosis.blame.clues import Clues, LoggedFrame, Term, frames_in
from matrix.diagnosis.blame.history import Commit, History
from matrix.diagnosis.blame.package import NoCommit
from matrix.diagnosis.blame.ranking import Ranking
from matrix.diagnosis.blame.release_commits import ReleaseFinder, tagged_versions
from matrix.diagnosis.blame.search import CommitSearch
from matrix.diagnosis.blame.testers import BAD
from matrix.diagnosis.blame.urls import given_url, urls_in, web_url
from matrix.progress import Progress
from tests.diagnosis.repositories import PYPROJECT, GitServer, PlantedRepository


@pytest.fixture
def repository(tmp_path):
    return PlantedRepository(tmp_path / "my repository")


@pytest.mark.parametrize(
    ("fields", "urls"),
    [
        ("Home-page: https://github.com/a/b.c/tree/main/python", ["https://github.com/a/b.c"]),
        ("Home-page: https://b.test\nDownload-URL: https://www.github.com/a/b/tags",
         ["https://github.com/a/b"]),
        ("Project-URL: Issues, https://github.com/a/bugs/issues\n"
         "Project-URL: Source Code, https://gitlab.com/a/group/b/-/tree/main",
         ["https://gitlab.com/a/group/b", "https://github.com/a/bugs"]),
        ("Project-URL: Repository, git@git.corp.test:a/b.git", ["https://git.corp.test/a/b.git"]),
        ("Project-URL: Repository, git+https://b.test/b.git#egg=b", ["https://b.test/b.git"]),
        ("Project-URL: Funding, https://github.com/sponsors/a", []),
        ("Project-URL: Documentation, https://b.test/docs", []),
        ("Project-URL: Source, ext::sh -c true", []),
        ("Project-URL: Source, --upload-pack=true", []),
        ("Project-URL: Source, file:///srv/b.git", []),
        ("Project-URL: Source, /srv/b.git", []),
        ("Project-URL: Source, ssh://-oProxyCommand=true/b", []),
        ("Project-URL: Source, https://me@b.test/b", []),
        ("Project-URL: Source, https://b.test/b c", []),
    ],
)  # fmt: skip
def test_only_plain_web_urls_are_taken_from_metadata(fields, urls):
    assert urls_in([message_from_string(fields)]) == urls


def test_a_users_repository_may_be_typed_in_any_usual_way(repository):
    repository.commit("Start", {"src/lib.py": ""})
    assert given_url(str(repository.folder / "src")) == repository.folder.as_uri()
    assert given_url("git@b.test:a/b.git") == "ssh://git@b.test/a/b.git"
    assert given_url("https://github.com/a/b/tree/main") == "https://github.com/a/b"
    assert web_url("https://me:secret@b.test/a/b.git") == "https://b.test/a/b"
    assert web_url("ssh://git@b.test:22/a/b.git") == "https://b.test/a/b"


@pytest.mark.parametrize(
    "tag",
    [
        *("1.2.3", "v1.2.3", "v.1.2.3", "V1.2.3", "release-1.2.3", "rel/1.2.3", "REL_1_2_3"),
        *("tf2onnx-1.2.3", "tf2onnx-v1.2.3", "tf2onnx/v1.2.3", "tf2onnx@1.2.3", "tf2onnx==1.2.3"),
        *("tf2onnx_1.2.3", "python-v1.2.3"),
    ],
)
def test_a_tag_is_known_in_any_spelling_and_another_packages_is_not(tag):
    others = ["cli-1.2.3", "tf2onnx-cli-1.2.3", "v11.2.3", "v0.1.2.3", "v1.2.3rc1", "nightly"]
    found = tagged_versions([*others, tag], "tf2onnx")
    assert [name for version, name in found if str(version) == "1.2.3"] == [tag]


def test_a_tag_that_names_the_package_comes_before_a_plain_one():
    assert tagged_versions(["v1.0", "my-lib-1.0"], "my-lib")[0][1] == "my-lib-1.0"
    assert tagged_versions(["lib-1.0", "v1.0"], "lib-tools")[0][1] == "v1.0"


def test_a_release_without_a_tag_is_found_by_its_files(repository, tmp_path):
    def commit_of(version, files, *, is_later=True):
        for name, text in files.items():
            (tmp_path / name).write_bytes(text.encode())
        paths = {f"lib/{name}": tmp_path / name for name in files}
        release = SimpleNamespace(version=version, files=paths, native_bytes=0)
        return ReleaseFinder(repository.history, "lib").commit_of(release, is_later=is_later).sha

    first = repository.commit("Start", {"src/lib/a.py": "A = 1\n", "src/lib/b.py": "B = 1\n"})
    with pytest.raises(NoCommit, match=r"no tag of lib 1\.1"):
        commit_of("1.1", {"a.py": "other"})
    repository.git("tag", "v1.0")
    same = repository.commit("Change a", {"src/lib/a.py": "A = 2\n"})
    announced = repository.commit("Release 1.3", {"src/lib/b.py": "B = 2\n"})
    last = repository.commit("Bump 1.3 to 1.4.dev0", {"src/lib/b.py": "B = 3\n"})
    generated = {"version.py": "version = '1.1'"}
    assert commit_of("1.1", {"a.py": "A = 2\r\n", "b.py": "B = 1\r\n"} | generated) == same
    assert commit_of("1.2", {"_version.py": f"commit = 'g{same[:12]}'"}) == same
    assert commit_of("1.3", {"a.py": "other"}) == announced
    assert commit_of("1.4", {"a.py": "other"}) == last
    assert commit_of("1.4", {"a.py": "other"}, is_later=False) == first


def test_a_package_is_followed_when_it_moves_to_a_subfolder(repository):
    history = repository.history
    old = repository.commit("Start", {"setup.py": "setup(name='My_Lib')"})
    repository.git("rm", "--quiet", "setup.py")
    files = {"pyproject.toml": PYPROJECT.format("all"), "a/pyproject.toml": PYPROJECT.format("cli")}
    new = repository.commit("Move", files | {"b/c/pyproject.toml": PYPROJECT.format("my-lib")})
    assert history.project_folder(new, "my-lib") == "b/c"
    assert history.project_folder(old, "my-lib", "b/c") == ""


def test_a_commit_is_checked_out_without_a_file_that_the_repository_lacks(repository, tmp_path):
    sha = repository.commit("Start", {"lib.py": "A = 1", "big.bin": "weights"}, tag="v1.0")
    blob = repository.git("rev-parse", "HEAD:big.bin")
    (repository.folder / ".git/objects" / blob[:2] / blob[2:]).unlink()
    opened = git.open_history(Cache(tmp_path / "cache"), repository.folder.as_uri())
    assert opened.absent_files(sha) == {"big.bin": blob}
    opened.check_out(sha, tmp_path / "work")
    assert {path.name for path in (tmp_path / "work").iterdir()} == {".git", "lib.py"}
    assert git.Repository("", tmp_path / "work").git("describe", "--dirty") == "v1.0\n"


@pytest.mark.parametrize("way", ["filtered", "whole", "dumb", "insteadOf"])
def test_a_history_is_read_and_checked_out_from_any_server(tmp_path, monkeypatch, way):
    repository = PlantedRepository(tmp_path / "served/lib")
    old = repository.commit("Start", {"lib.py": "A = 1"})
    new = repository.commit("Go on", {"lib.py": "A = 2", "b.py": "B = 1"})
    repository.git("update-server-info")
    with closing(GitServer(tmp_path / "served", way)) as server:
        url = f"{server.url}/lib/.git"
        if way == "insteadOf":
            rule = {
                "COUNT": "1",
                "KEY_0": f"url.{tmp_path}/served.insteadOf",
                "VALUE_0": server.url,
            }
            for name, value in rule.items():
                monkeypatch.setitem(host.VARIABLES, f"GIT_CONFIG_{name}", value)
        opened = git.open_history(Cache(tmp_path / "cache"), url)
        assert (opened.mirror == repository.folder / ".git") == (way == "insteadOf")
        assert opened.is_blobless == (way == "filtered")
        opened.fetch_blobs([change.after for change in History(opened).changes(new)[new]])
        assert "-A = 1" in History(opened).diff(new, ["lib.py"])
        opened.check_out(old, tmp_path / "work")
    assert (tmp_path / "work/lib.py").read_text() == "A = 1"


@pytest.mark.parametrize(
    ("message", "number"),
    [
        ("Merge pull request #12 from a/b\n\nFix #3", 12),
        ('Revert "Fuse pads (#3)" (#12)\n\nIt broke (#4)', 12),
        ("Merge branch 'b'\n\nSee merge request a/b!12", 12),
        ("Fix #12\n\nAs in (#4)", None),
    ],
)
def test_a_pull_request_is_read_from_a_message_and_an_issue_is_not(message, number):
    assert Commit("", (), 0, message).pull_request == number


class PlantedTester:
    """A commit is bad if it has the file `bad`, and untestable if it has `broken`."""

    def __init__(self, history):
        self.history, self.seen = history, {}

    async def visit(self, sha):
        files = self.history.repository.files(sha)
        outcome = () if "broken" in files else (BAD if {"bad"} <= files.keys() else None,)
        outcome = (BAD,) if {"left", "right"} <= files.keys() else outcome
        self.seen[sha] = Observation(self.seen.get(sha, Observation()).outcomes + outcome)

    def observation(self, sha):
        return self.seen.get(sha)

    async def confirm(self, good, bad):
        return "confirmed"


def searched(repository, before, after):
    """The commit that is named, and the range that is left within it."""
    history = repository.history
    tester = PlantedTester(history)
    search = CommitSearch(history=history, tester=tester, progress=Progress(), label="", width=1)

    async def run():
        await asyncio.gather(tester.visit(before), tester.visit(after))
        return await search.run(before, after, history.merge_base(before, after))

    named, left = asyncio.run(run())
    return named and named.new, left and (left.old, left.new)


def test_the_search_goes_down_through_merges_within_merges(repository):
    start = repository.commit("Start")
    repository.branch("outer")
    repository.commit("One", {"one": ""})
    repository.branch("inner")
    culprit = repository.commit("Two", {"bad": ""})
    repository.commit("Three", {"three": ""})
    repository.merge("inner", "Merge pull request #1 from a/inner", into="outer")
    repository.git("checkout", "--quiet", "main")
    before = repository.commit("Four", {"four": ""})
    repository.merge("main", "Merge main", into="outer")
    end = repository.merge("outer", "Merge pull request #2 from a/outer")
    assert searched(repository, start, end) == searched(repository, before, end) == (culprit, None)
    history = repository.history
    assert history.pull_request(history.commit(culprit), end) == 1
    assert history.pull_request(history.commit(before), end) is None


def test_two_changes_that_fail_only_together_are_blamed_on_their_merge(repository):
    start = repository.commit("Start")
    repository.branch("side")
    repository.commit("Left", {"left": ""})
    repository.git("checkout", "--quiet", "main")
    repository.commit("Right", {"right": ""})
    merge = repository.merge("side", "Merge side")
    assert searched(repository, start, merge) == (merge, None)


def test_a_merge_is_named_with_a_range_if_its_commits_do_not_build(repository):
    start = repository.commit("Start")
    repository.branch("side")
    repository.commit("One", {"broken": "", "bad": ""})
    repository.git("rm", "--quiet", "broken")
    last = repository.commit("Two")
    merge = repository.merge("side", "Merge side")
    assert searched(repository, start, merge) == (merge, (start, last))


def test_a_fix_that_only_the_earlier_release_branch_got_is_found_there(repository):
    repository.commit("Start", {"bad": ""})
    repository.branch("r1.0")
    repository.git("rm", "--quiet", "bad")
    fix = repository.commit("Fix")
    before = repository.commit("Release")
    repository.git("checkout", "--quiet", "main")
    assert searched(repository, before, repository.commit("Go on", {"a": ""})) == (fix, None)
    repository.git("cherry-pick", fix)
    undoing = repository.commit("Rewrite", {"bad": ""})
    assert searched(repository, before, repository.commit("Go further")) == (undoing, None)


def bisected(size, first_bad, untestable):
    seen = {0: Observation((None,)), size: Observation((BAD,))}
    while wanted := next_commits(seen):
        for at in wanted:
            outcome = () if at in untestable else (BAD if at >= first_bad else None,)
            seen[at] = Observation(seen.get(at, Observation()).outcomes + outcome)
    change = last_change(seen)
    return change.before, change.after, len(seen)


def test_a_long_stretch_that_does_not_build_costs_few_builds():
    draw = random.Random(0)
    for _ in range(30):
        start = draw.randrange(1, 200)
        stretch = range(start, start + 300)
        first_bad = draw.choice([at for at in range(1, 513) if not {at - 1, at} & {*stretch}])
        before, after, builds = bisected(512, first_bad, stretch)
        assert (before, after) == (first_bad - 1, first_bad) and builds <= 30
    before, after, builds = bisected(512, 250, range(100, 400))
    assert (before, after) == (99, 400) and builds <= MAX_UNTESTABLE + 20


def test_frames_are_read_from_python_pytest_and_cpp():
    log = (
        '  File "/env/site-packages/lib/graph.py", line 3, in update\n    self.copy(node)\n'
        "../site-packages/lib/ops.py:9: in resize\n    check(size)\n"
        "Fail: /src/core/graph/model.cc:134 onnxruntime::Model::Load(int, const Path&) Unsupported"
    )
    assert frames_in(log) == [
        LoggedFrame("/src/core/graph/model.cc", "Load"),
        LoggedFrame("../site-packages/lib/ops.py", "resize", "check(size)"),
        LoggedFrame("/env/site-packages/lib/graph.py", "update", "self.copy(node)"),
    ]
    assert frames_in(log)[2].is_in("src/lib/graph.py")
    assert not frames_in(log)[2].is_in("other/graph.py")
    assert not LoggedFrame("/usr/lib/python3.11/copy.py").is_in("copy.py")


def test_each_kind_of_clue_puts_its_commit_first(repository):
    graph = "def update(node):\n    return {}\n\n\ndef copy(node):\n    return {}\n"
    start = repository.commit("Start", {"lib/graph.py": graph.format(1, 1)})
    function = repository.commit("Simplify", {"lib/graph.py": graph.format(2, 1)})
    repository.commit("Simplify more", {"lib/graph.py": graph.format(2, 2)})
    text = repository.commit("Check", {"core/check.cc": 'Fail("rank %d is out of bounds", n);'})
    operator = repository.commit("Vectorise", {"core/kernels.cc": "void AveragePoolImpl() {}"})
    switch = repository.commit("Add a rule", {"core/pad_fusion.cc": "int rule;"})
    repository.commit("Document PadFusion and AveragePool", {"docs/a.md": "", "tests/a.py": ""})
    backported = repository.commit("Fix AveragePool", {"core/pool.cc": "int AveragePool;"})
    end = repository.commit("Other", {"lib/other.py": "A = 1"})
    repository.branch("r1.0", start)
    repository.git("cherry-pick", backported)
    before = repository.git("rev-parse", "HEAD")

    def first(**known):
        clues = Clues(**{"frames": (), "message": "", "terms": ()} | known)
        ranked = Ranking(history=repository.history, clues=clues, folder="", notes=[])
        suspects = ranked.between(before, end)
        assert len(suspects) == 6 and suspects[0].score > suspects[1].score
        return suspects[0].commit.sha, suspects[0].why

    sha, why = first(frames=(LoggedFrame("/env/site-packages/lib/graph.py", "update"),))
    assert sha == function and "changes update in lib/graph.py" in why
    assert first(message="rank 7 is out of bounds")[0] == text
    assert first(terms=(Term("AveragePool", "from explain", 1),))[0] == operator
    assert first(terms=(Term("Pad_Fusion", "from workaround", 1),)) == (
        switch,
        "Pad_Fusion, from workaround, is in its paths",
    )


def test_the_other_diagnoses_give_clues():
    explained = [
        {"kind": "node", "name": "max_3", "operator": "Max"},
        {"kind": "function", "name": "lib.graph.Graph.update"},
    ]
    switch = {"tool": "onnxruntime", "name": "disabled_optimizers", "value": "Pad_Fusion"}
    case = SimpleNamespace(
        sides=(),
        bad=SimpleNamespace(tasks={}),
        explanation={"suspects": explained},
        workarounds=[{"switches": [switch]}],
    )
    clues = Clues.of(case, ["AveragePool"], None)
    assert {term.text for term in clues.terms} == {"Max", "update", "Pad_Fusion", "AveragePool"}
    assert any(f.is_in("src/lib/graph.py") and f.function == "update" for f in clues.frames)
