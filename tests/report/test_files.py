from itertools import pairwise
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from matrix import host
from matrix.cache import written
from matrix.cache.directory import Cache
from matrix.errors import InputError
from tests.db import planted


def report(db, name, *words):
    planted.printed(db, "report", "--output", db.parent / name, *words)
    return (db.parent / name).read_text()


def rendered(markdown):
    html = MarkdownIt("commonmark").enable("table").render(markdown.replace("\uffff", ""))
    return ElementTree.fromstring(f"<body>{html}</body>")


def words_of(element):
    return "".join(element.itertext())


def test_markdown_has_the_findings_first_then_the_changes_and_the_grid(tmp_path):
    page = rendered(report(planted.nights(tmp_path / "nights.db"), "deep/summary.md"))
    assert "Going from onnx 1.15.0 to 1.16.0 breaks check" in words_of(page.find("ul"))
    titles = [words_of(title) for title in page.iter("h3")]
    assert titles == ["Findings", "Notes", "Since run 2", "Cells of check"]
    assert "onnx 1.15.0 -> 1.16.0" in words_of(page.find("pre"))
    assert [[words_of(cell) for cell in row] for row in page.iter("tr")] == [
        ["opset", "onnx 1.9.0", "onnx 1.10.0", "onnx 1.14.1", "onnx 1.16.0"],
        ["9", "pass 0.09 ms", "fail [1]", "pass 2.09 ms", "pass 3.09 ms"],
        ["13", "pass 0.13 ms", "pass 1.13 ms", "pass 2.13 ms", "fail [2]"],
    ]
    assert written.is_remembered(Cache.default(), tmp_path / "deep/summary.md")


def test_users_text_is_only_ever_code_in_markdown(tmp_path):
    page = rendered(report(planted.hostile(tmp_path / "hostile.db"), "summary.md"))
    assert not {element.tag for element in page.iter()} & {"a", "img", "script"}
    in_code = sum(words_of(code).count("@someone") for code in page.iter("code"))
    assert in_code == words_of(page).count("@someone") > 8
    assert words_of(page.find("table")).count("`a|b`") == 1


def test_markdown_fits_in_a_comment(tmp_path):
    world = planted.Planted(tmp_path / "many.db")
    world.begin({"lib": [str(n) for n in range(200)]})
    cells = [(str(n), world.cell({"lib": str(n)}, "fail", f"{n} {'x' * 900}")) for n in range(200)]
    for before, after in pairwise(cells):
        world.finding("lib", before, after, kind="change")
    text = report(world.done(), "summary.md")
    assert 60_000 < len(text) < 65_536
    assert "too long for a comment" in words_of(rendered(text)[-1])


def test_junit_fails_only_on_what_is_unexpected_and_is_well_formed_whatever_the_text(tmp_path):
    root = ElementTree.fromstring(report(planted.hostile(tmp_path / "hostile.db"), "junit.xml"))
    counts = {name: root.get(name) for name in ("tests", "failures", "errors")}
    assert counts == {"tests": "4", "failures": "1", "errors": "0"}
    assert sum(int(suite.get("skipped")) for suite in root) == 1
    # What Jenkins's junit-10.xsd allows.
    totals = {"name", "time", "tests", "failures", "errors"}
    allowed = {
        "testsuites": totals,
        "testsuite": {*totals, "skipped", "timestamp"},
        "testcase": {"name", "time", "classname"},
    }
    for element in root.iter():
        assert set(element.attrib) <= allowed.get(element.tag, {"type", "message"})
    (failure,) = root.iter("failure")
    assert failure.text.startswith("the log of check\n=cmd")
    assert "</script><img" in failure.get("message")
    assert "lib 1.0 -> 2.0" in root.findtext("testsuite/system-out")


@pytest.mark.parametrize(
    ("ending", "finished", "message"),
    [
        (("error", "the index is down"), True, "the index is down"),
        (("unresolvable", "no wheel"), True, "No cell could be tested."),
        (("pass",), False, "It has not finished."),
        (None, False, "It has not finished."),
    ],
)
def test_a_run_that_showed_nothing_is_not_green_in_junit(tmp_path, ending, finished, message):
    world = planted.Planted(tmp_path / "bad.db")
    world.begin({"lib": ["1"]}, finished=finished)
    if ending:
        world.cell({"lib": "1"}, *ending)
    root = ElementTree.fromstring(report(world.done(), "junit.xml"))
    assert message in next(root.iter("error")).get("message")


@pytest.mark.parametrize(
    ("name", "message"),
    [("nights.db", r"\.html, \.md or \.xml"), ("nights.db/a.md", "another path")],
)
def test_a_wrong_output_is_a_clear_error(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        report(planted.nights(tmp_path / "nights.db"), name)


@pytest.mark.parametrize("name", ["README.md", "index.html", "pom.xml"])
def test_only_a_report_or_an_empty_file_is_replaced(tmp_path, name):
    db, path = planted.nights(tmp_path / "nights.db"), tmp_path / name
    path.touch()
    assert report(db, name, "--run", "1") != report(db, name)
    path.write_text(mine := f"Mine, which quotes a report:\n\n{path.read_text()}")
    with pytest.raises(InputError, match="is not a report"):
        report(db, name)
    assert path.read_text() == mine


def test_a_job_summary_gets_markdown_after_what_it_has(tmp_path, monkeypatch):
    monkeypatch.setitem(host.VARIABLES, "GITHUB_STEP_SUMMARY", str(tmp_path / "step_summary_1"))
    (tmp_path / "step_summary_1").write_text("Built.\n")
    text = report(planted.nights(tmp_path / "nights.db"), "step_summary_1")
    assert text.startswith("Built.\n## matrix: ")
