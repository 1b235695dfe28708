import json
import sqlite3

import pytest
from markdown_it import MarkdownIt

from matrix.repro.release_notes import notes_in


def test_a_finding_is_shown_with_its_evidence_and_the_dates_of_its_releases(project):
    shown = project.plain("show", "1").stdout
    assert "1.0 passed" in shown
    assert "lib 1.0 (2020-01-01) -> 1.1 (2020-01-31)   the cause" in shown


def test_a_bug_report_needs_no_index_and_keeps_a_log_as_text(planted, project, monkeypatch):
    monkeypatch.setattr(planted[2], "refusal", ("/", 403))
    shown = project.plain("show", "1", "--markdown")
    assert shown.code == 0
    assert "release dates are left out" in shown.stderr
    html = MarkdownIt("commonmark").enable("table").render(shown.stdout)
    assert "``` | &lt;b&gt;no&lt;/b&gt; rank 4" in html
    assert "<b>" not in html
    assert "<td><code>1.1</code></td>" in html
    for wanted in ("MODE=strict python use.py", "lib.load()", "lib==1.1", "<environment>/lib"):
        assert wanted in shown.stdout
    assert project.variables["MATRIX_CACHE"] not in shown.stdout


def test_a_bug_report_has_the_script_that_a_test_runner_found_and_counts_the_others(matrix, index):
    index.history("lib", ["def load(): pass", "def load(): 1 / 0"])
    test = "import unittest, lib\nclass T(unittest.TestCase):\n    def test(self): lib.load()\n"
    matrix.write("test_mine.py", test)
    matrix.write("mine.py", "unrelated = 1")
    matrix.write("case.py", "also_unrelated = 1")  # The traceback has unittest's own case.py.
    assert matrix("run", "--axis", "lib=all", "--", "python", "-m", "unittest").findings
    assert matrix.plain("explain", 1).code == 0
    report = matrix.plain("show", "1", "--markdown").stdout
    assert report.startswith("# `Regression in lib 1.0 -> 1.1: ")
    assert test in report and "unrelated" not in report and "2 more scripts" in report
    assert "lib.load, which the error names" in report and "sides differ" not in report


def test_the_database_holds_each_list_of_files_once_and_no_secret(project):
    connection = sqlite3.connect(project.folder / "results/matrix.db")
    everything = "\n".join(connection.iterdump())
    assert "SESAME" in everything
    assert "open-sesame" not in everything
    assert "index-password" not in everything
    uses = connection.execute("SELECT spec FROM works WHERE stage = 'use'").fetchall()
    assert len(uses) >= 2
    assert len({json.loads(spec)["files"] for (spec,) in uses}) == 1


@pytest.mark.parametrize(
    ("fields", "link"),
    [
        ("Project-URL: Code, https://github.com/a/b\nProject-URL: Changelog, https://b.test/log",
         "https://b.test/log"),
        ("Home-page: https://b.test\nDownload-URL: https://github.com/a/b.c/tags",
         "https://github.com/a/b.c/releases"),
        ("Home-page: https://github.com/a/b.git", "https://github.com/a/b/releases"),
        ("Project-URL: Funding, https://github.com/sponsors/a", None),
        ("Project-URL: Changelog, javascript:alert(1)", None),
        ("Project-URL: Changelog, https://b.test/><script>", None),
    ],
)  # fmt: skip
def test_release_notes_are_found_in_a_packages_metadata(fields, link):
    assert notes_in(f"Metadata-Version: 2.1\nName: b\n{fields}\n".encode()) == link
