"""Bundles of a planted index. A run from one has an empty cache, and the index counts requests."""

import json
import sys

import pytest

ENDS = ("--good", "tool==1.0", "--bad", "tool==1.4", "--", "python", "-c", "import tool")


@pytest.fixture
def requests_to(index):
    asked, answer = [], index.answer
    index.answer = lambda path: (asked.append(path), answer(path))[1]
    return asked


@pytest.fixture
def elsewhere(tmp_path_factory):
    """The variables of another machine: an empty cache, and a database of its own."""
    folder = tmp_path_factory.mktemp("elsewhere")
    return {"MATRIX_CACHE": str(folder / "cache"), "MATRIX_DB": str(folder / "there.db")}


def plant(index):
    """tool 1.3 is the first to be dated after lib 2.0, which is what breaks it."""
    index.add("lib", "1.0", day="2019-01-01")
    index.add("lib", "2.0", "raise ValueError('planted')", day="2020-03-20")
    for minor in range(5):
        index.add("tool", f"1.{minor}", "import lib", ["lib"])


def keys(matrix, **variables):
    query = "SELECT DISTINCT key FROM attempts WHERE status != 'error'"
    return {
        row["key"] for row in json.loads(matrix.plain("query", "--json", query, **variables).stdout)
    }


def test_a_bundled_bisection_gives_the_connected_finding_and_merges_back(
    matrix, index, requests_to, elsewhere
):
    plant(index)
    connected = matrix("bisect", *ENDS)
    assert connected.boundaries == [("break", "tool", "1.2", "1.3")]
    assert [cause["package"] for cause in connected.findings[0]["cause"]] == ["lib"]

    requests_to.clear()
    again = matrix("bisect", *ENDS, UV_OFFLINE="1")
    assert (again.code, again.executed, again.boundaries) == (0, 0, connected.boundaries)
    assert requests_to == []

    # The cache and the database are warm, and must hide nothing from the bundle.
    made = matrix("bundle", "--output", "kit", *ENDS)
    assert (made.files, made.new_files) == (7, 7)
    assert "To add: 7 files" in made.stderr

    requests_to.clear()
    index.close()
    flags = ("--json", "--bundle", "kit", "--sandbox", matrix.flags[3], "--python", sys.executable)
    bundled = matrix.plain("bisect", *flags, *ENDS, **elsewhere)
    assert (bundled.code, bundled.boundaries) == (0, connected.boundaries), bundled.notes
    assert bundled.findings[0]["cause"] == connected.findings[0]["cause"]
    sides = [cell["key"] for cell in connected.swept]
    assert [cell["key"] for cell in bundled.swept] == sides
    assert matrix.plain("merge", elsewhere["MATRIX_DB"]).code == 0
