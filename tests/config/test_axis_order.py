"""What an axis's values mean and how they are ordered, and a job file's brackets."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from matrix import host
from matrix.config.ends import load_bisection
from matrix.config.load import load
from matrix.config.options import Options
from matrix.errors import InputError
from matrix.runner.setup import set_up

STAGE = '\n[[stages]]\nname = "check"\nrun = "true"\n'


@pytest.fixture
def axis(tmp_path, tmp_path_factory, index, monkeypatch):
    """The one axis of a job's `[axes]` line, of flags, or of two ends."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(host.VARIABLES, "MATRIX_CACHE", str(tmp_path_factory.mktemp("cache")))
    for version in ["1.0", "1.1.0", "1.1.1", "1.2rc1", "1.2", "1.3", "2.0"]:
        index.add("lib", version)

    def axis(line=None, ends=(), **flags):
        Path("job.toml").write_text(f"[axes]\n{line}{STAGE}")
        flags |= {"job": "job.toml"} if line else {"command": ["true"]}
        flags |= {} if "python" in str(line) else {"python": sys.executable}
        options = Options(index_url=index.url, **flags)
        job = load_bisection(options, ends[:1], ends[1:])[0] if ends else load(options)
        (found,) = set_up(job, tmp_path / "none.db", print).axes.values()
        return found

    return axis


@pytest.mark.parametrize(
    ("values", "swept"),
    [
        ("1.1,latest", ["1.1.1", "2.0"]),
        ("latest:2, 1.0", ["1.0", "1.3", "2.0"]),
        (">=1.2,<2,1.0", ["1.0", "1.2", "1.3"]),
        ("1.0,>=1.2,<1.3,latest", ["1.0", "1.2", "2.0"]),
    ],
)
def test_a_list_may_hold_latest_and_ranges(axis, values, swept):
    assert axis(axes=[f"lib={values}"]).swept == swept


def test_latest_works_in_a_job_file_and_as_an_end(axis):
    assert axis('lib = [1.0, "latest", ">=1.2,<1.3"]').swept == ["1.0", "1.2", "2.0"]
    assert axis(ends=["lib==1.0", "lib==latest"]).chosen["latest"] == "2.0"
    with pytest.raises(InputError, match="an end is one version"):
        axis(ends=["lib==1.0", "lib==latest:2"])
    with pytest.raises(InputError, match="write a range as one text"):
        axis('lib = [">=1", "<2"]')


def test_a_prerelease_that_the_job_lists_is_searched_between_the_ends(axis):
    assert "1.2rc1" in axis('lib = ["1.2rc1"]', ["lib==1.0", "lib==2.0"]).values


@pytest.mark.parametrize("name", ["edgetpu-compiler", "libedgetpu"])
def test_the_edge_tpus_versions_are_ends_in_either_order(axis, name):
    ends = [f"{name}==16.0", f"{name}==14.1"]
    assert axis(ends=ends).values == axis(ends=ends[::-1]).values == ("14.1", "16.0")
    found = axis(f'{name} = ["16.0", "2.1", "15.0"]', [f"{name}==14.1", f"{name}==16"])
    assert (found.values, found.swept) == (("2.1", "14.1", "15.0", "16.0"), ["14.1", "16.0"])


@pytest.mark.parametrize(
    ("typed", "is_known"),
    [
        (["1.10", "1.9", "1.9rc1"], True),
        (["mine:1.10", "mine:1.9"], True),
        (["cuda12.4-cudnn9", "cuda11.8-cudnn8"], True),
        (["nightly-2024-02-01", "nightly-2023-12-31"], True),
        (["cuda12-py38", "cuda11-py39"], False),
        (["old", "new"], False),
        (["2.0", "1.0", "patched"], False),
    ],
)
def test_labels_are_sorted_if_they_tell_their_order(axis, typed, is_known):
    folders = ", ".join(f'"{label}" = "."' for label in typed)
    for line in (f"tool.images = {typed}", f"tool.folders = {{ {folders} }}"):
        assert axis(line).swept == (typed[::-1] if is_known else typed)


def test_requirements_that_pin_one_package_are_sorted(axis):
    line = 'one.requirements = ["lib==2.0", "lib==1.0", "Lib == 1.3"]'
    found = axis(line, ["one==1.0", "one==latest"])
    assert found.values == ("lib==1.0", "Lib == 1.3", "lib==2.0")
    assert found.swept == ["lib==1.0", "lib==2.0"]
    assert axis(line, ["lib==2.0", "lib==1.3"]).swept == ["Lib == 1.3", "lib==2.0"]


def test_interpreters_by_path_are_sorted_and_those_between_the_ends_are_searched(axis, tmp_path):
    paths = [str(tmp_path / name) for name in "cab"]
    for path, version in zip(paths, ["3.9.1", "3.10.2", "3.12.0"], strict=True):
        Path(path).write_text(f"""#!/bin/sh\necho '["{version}", "{tmp_path}", ""]'""")
        Path(path).chmod(0o755)
    line = f"python = {sorted(paths)}"
    assert axis(line).swept == paths
    assert list(axis(line, [f"python=={paths[2]}", f"python=={paths[0]}"]).values) == paths


def test_revisions_are_sorted_by_descent_or_else_by_their_names(axis):
    def git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@a.test", *words]
        return subprocess.check_output(command, text=True).strip()

    def commit(tag):
        git("commit", "--quiet", "--allow-empty", "-m", tag)
        git("tag", tag)
        return git("rev-parse", "HEAD")

    git("init", "--quiet")
    commits = [commit(tag) for tag in ("c", "a", "d", "b")]
    released = []
    for base, tag in [("c", "v1.9"), ("a", "v1.10"), ("d", "v2.0")]:
        git("checkout", "--quiet", base)
        released.append(commit(tag))
    assert list(axis('lib = { git = ".", revisions = ["b", "c", "a"] }').values) == commits
    line = 'lib = { git = ".", revisions = ["v2.0", "v1.9", "v1.10"] }'
    assert list(axis(line).values) == released
    assert list(axis(line, ["lib==v2.0", "lib==v1.9"]).values) == released
    with pytest.raises(InputError, match="and b descends from the other"):
        axis(line, ["lib==v2.0", "lib==b"])


def test_a_break_among_folders_typed_newest_first_is_no_fix(matrix):
    for version, code in [("14.1", 0), ("15.0", 1), ("16.0", 1)]:
        matrix.write(f"tools/{version}/tool", f"#!/bin/sh\nexit {code}").chmod(0o755)
    folders = ", ".join(f'"{v}" = "tools/{v}"' for v in ("16.0", "15.0", "14.1"))
    matrix.write("job.toml", f"axes.tool.folders = {{ {folders} }}{STAGE.replace('true', 'tool')}")
    result = matrix("bisect", "job.toml", "--good", "tool==14.1", "--bad", "tool==16.0")
    assert result.boundaries == [("break", "tool", "14.1", "15.0")]


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("[stages.a]\nrun = 'x'", '[[stages]], in double brackets, above each one, and name = "a"'),
        ("[[stages.a]]\nrun = 'x'", "[[stages]], in double brackets"),
        ("[stages]\nname = 'a'", "[[stages]], in double brackets"),
        ("[stages]\nname = 'a'\n[stages]\nname = 'b'", "[[stages]], in double brackets"),
        ("[stage]\nname = 'a'", "[[stages]], in double brackets"),
        (STAGE + "[stages.b]\nrun = 'x'", 'with [[stages]], and then name = "b"'),
        (STAGE + "[[axes]]\nlib = 'all'", "one [axes], in single brackets"),
        (STAGE + "[axis]\nlib = 'all'", "one [axes], in single brackets"),
        (STAGE + "[[axes.lib]]\nversions = 'all'", "[axes.lib] once, in single brackets"),
        (STAGE + "[exclude]\nlib = '1'", "[[exclude]], in double brackets"),
        (STAGE + "[expect]\nlib = '1'", "[[expect]], in double brackets"),
        (STAGE + "[indexes.own]\nurl = 'x'", "[[indexes]], in double brackets"),
        ("indexes = ['https://a.test']" + STAGE, "[[indexes]], in double brackets"),
        (STAGE + "[[stages.env]]\nA = 'b'", "[stages.env] in single brackets"),
        (STAGE + "[[stages.resources]]\ncpu = 1", "[stages.resources] in single brackets"),
        (STAGE + "[stages.packages]\nlib = '1'", "packages = ["),
        (STAGE + "[env]\nA = 'b'", "as [stages.env]"),
        (STAGE + "as_of = 'now'", "above the first [header]"),
    ],
)
def test_a_table_in_the_wrong_brackets_gets_the_right_ones(tmp_path, text, hint):
    (tmp_path / "job.toml").write_text(text)
    with pytest.raises(InputError, match=re.escape(hint)):
        load(Options(job=str(tmp_path / "job.toml")))
