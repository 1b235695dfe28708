"""Ends that share no Python. The interpreters are conda-forge's."""

import pytest

from tests.conftest import Command

OLD, NEW = "cp310", "cp311"


@pytest.fixture
def bisect(tmp_path, index):
    flags = ["--index-url", index.url, "--sandbox", "process"]
    matrix = Command(tmp_path, flags, {"MATRIX_DB": ""})

    def run(releases, check):
        for minor, pythons in enumerate(releases):
            for python in pythons:
                index.add("lib", f"1.{minor}", tag=f"{python}-{python}-manylinux2014_x86_64")
        ends = ("--good", "lib==1.0", "--bad", f"lib==1.{len(releases) - 1}")
        return matrix("bisect", *ends, "--", "python", "-c", f"import lib, sys; assert {check}")

    return run


@pytest.mark.parametrize(
    ("check", "boundary"),
    [
        ("lib.VERSION < '1.1'", ("break", "lib", "1.0", "1.1")),
        ("lib.VERSION < '1.4'", ("break", "lib", "1.3", "1.4")),
        ("sys.version_info < (3, 11)", ("break", "python", "3.10", "3.11")),
    ],
)
def test_releases_that_have_both_tell_the_interpreter_from_the_package(bisect, check, boundary):
    result = bisect([[OLD], [OLD], [OLD, NEW], [NEW], [NEW]], check)
    assert (result.code, result.boundaries) == (0, [boundary])


def test_with_no_release_that_has_both_neither_is_blamed(bisect):
    result = bisect([[OLD], [OLD], [NEW], [NEW]], "lib.VERSION < '1.2'")
    assert (result.code, result.findings) == (1, [])
    assert "between lib=1.1 python=3.10 and lib=1.2 python=3.11" in " ".join(result.notes)
