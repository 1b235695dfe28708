"""The failing tests of pytest and unittest, each with its error."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from matrix.verdicts import exceptions
from matrix.verdicts.lines import Clue, Lines
from matrix.verdicts.tracebacks import clue_of, tracebacks_in

MAX_EXPLAINED = 200
"""Beyond this many failing tests, their names tell faults apart well enough."""

_PYTEST_PART = re.compile(
    r"=++ (FAILURES|ERRORS|X?PASSES|XFAILURES|.*(?:summary|summary info|durations|coverage)) =++"
)
_PYTEST_TITLE = re.compile(r"_++ (?!_ )(.+?) _++")
_PYTEST_SUMMARY = re.compile(r"(FAILED|ERROR) ([^\s\[]++(?:\[.*?\])?)(?: - (.*))?")
_PYTEST_PARTS = {"FAILED": "FAILURES", "ERROR": "ERRORS"}
_PYTEST_OUTPUT = re.compile(r"-++ Captured ")
_UNITTEST_TITLE = re.compile(r"(?:FAIL|ERROR): (\S++ \([\w.]++\).*)")
_UNITTEST_END = re.compile(r"FAILED \((?:failures|errors)=")


class _Failure(NamedTuple):
    test: str
    report: Lines
    summary: str = ""


def failing_tests_in(lines: Lines) -> Clue | None:
    failures = [*_pytest_failures(lines)] or [*_unittest_failures(lines)]
    if not failures:
        return None
    failures.sort()
    errors = [(failure.test, _error_of(failure)) for failure in failures[:MAX_EXPLAINED]]
    # Names come first, so that a cut signature still holds as many of them as fit.
    tests = ", ".join(failure.test for failure in failures)
    gists = "; ".join(dict.fromkeys(error.gist for _, error in errors if error.gist))
    message = "\n".join(f"FAILED {test} - {error.message}".rstrip(" -") for test, error in errors)
    return Clue(f"FAILED {tests}: {gists}".rstrip(": "), message)


def _pytest_failures(lines: Lines) -> Iterator[_Failure]:
    parts = dict(_sections(lines, _PYTEST_PART))
    summary = [_PYTEST_SUMMARY.fullmatch(line) for line in parts.get("short test summary info", [])]
    for word, part in _PYTEST_PARTS.items():
        named = [match for match in summary if match and match[1] == word]
        reports = _sections(parts.get(part, []), _PYTEST_TITLE)
        if len(named) == len(reports):
            # Both are in the order of running, and only the summary names the test's file.
            for match, (_, report) in zip(named, reports, strict=True):
                yield _Failure(match[2], report)
        elif named:
            yield from (_Failure(match[2], [], match[3] or "") for match in named)
        else:
            yield from (_Failure(title, report) for title, report in reports)


def _unittest_failures(lines: Lines) -> Iterator[_Failure]:
    if not any(_UNITTEST_END.match(line) for line in lines):
        return
    for title, report in _sections(lines, _UNITTEST_TITLE):
        method, _, rest = title.partition(" (")
        case, _, subtest = rest.partition(")")
        # Python 3.11 began to repeat the method's name after its class.
        test = f"{case.removesuffix('.' + method)}.{method}{subtest}"
        yield _Failure(test, list(takewhile(lambda line: not line.startswith("Ran "), report)))


def _sections(lines: Lines, title: re.Pattern[str]) -> list[tuple[str, list[str]]]:
    sections: list[tuple[str, list[str]]] = []
    for line in lines:
        if match := title.fullmatch(line):
            sections.append((match[1], []))
        elif sections:
            sections[-1][1].append(line)
    return sections


def _error_of(failure: _Failure) -> Clue:
    report = list(takewhile(lambda line: not _PYTEST_OUTPUT.match(line), failure.report))
    if marked := _last_marked_block(report):
        return Clue(exceptions.gist_of(marked), marked[0])
    if tracebacks := tracebacks_in(report):
        return Clue(clue_of(tracebacks).gist, tracebacks[-1].message[0])
    # The summary is cut to the terminal's width, where only the exception's type is safe.
    summary = failure.summary
    whole = summary.rpartition(":")[0].partition(":")[0] if summary.endswith("...") else summary
    return Clue(exceptions.gist_of([whole]), summary)


def _last_marked_block(report: Lines) -> Lines:
    """The last exception of a report, which pytest marks with `E` in the margin."""
    block: list[str] = []
    for line in reversed(report):
        if line == "E" or line.startswith("E   "):
            block.append(line[1:].strip())
        elif block:
            break
    # A syntax error shows its place first and the exception last.
    return block[:1] if block and block[-1].startswith('File "') else block[::-1]
