"""Reads the output of pytest and unittest: which tests failed, or why none ran."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from matrix.failures.lines import NEARBY, ErrorText, Lines, is_complaint, last_lines, statements
from matrix.failures.tracebacks import error_of_tracebacks, gist_of, tracebacks_in
from matrix.sandbox.launch import PYTEST_FOUND_NOTHING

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
_UNITTEST_FAILED = re.compile(r"FAILED \((?:failures|errors)=")
PYTEST_USAGE_EXIT, NO_TESTS_EXIT = 4, 5
"""pytest's exit codes. unittest shares the second from Python 3.12 on."""
NOT_A_RESULT = {"skipped", "deselected", "xfailed", "warning", "warnings", "subtests skipped"}

# Cheap to look for, since every passing attempt's log comes through here.
_HINTS = (
    *("skipped", "deselected", "xfailed", "no tests", "warning", "%]", "Ran "),
    *("pytest", "[matrix did not run"),
)
_PYTEST_TOTALS = re.compile(
    r"(?:=++ )?(?P<totals>no tests (?:ran|collected)(?: \(\d++ deselected\))?(?:, \d++ \w++)*+"
    r"|\d++ (?:subtests )?(?:passed|failed|skipped|deselected|x(?:failed|passed)|warnings?|errors?)"
    r"(?:, \d++ (?:subtests )?\w++)*+) in [\d.]++(?:s| seconds)(?: \([^)]*+\))?(?: =++)?"
)
_PYTEST_PROGRESS = re.compile(r"([.sxXFE]++) ++\[ *+\d++%\]")
_PYTEST_REASON = re.compile(r"SKIPPED \[\d++\] |ERROR: ")
_CONFTEST_SKIP = re.compile(r"(?:_pytest\.outcomes\.)?Skipped: .*")
_UNITTEST_RAN = re.compile(r"Ran (\d++) tests? in [\d.]++s")
_UNITTEST_END = re.compile(r"(OK|NO TESTS RAN|FAILED)(?: \(.*\))?")
_UNITTEST_PASS = re.compile(r"(?:^|\.\.\. )ok$|^[sx]*+\.[.sx]*+$")
_RELAYED = re.compile(rf"(?:\*\*\* .*Error|non-zero exit status) {NO_TESTS_EXIT}\.?$")
_REFUSED = re.compile(r"\[matrix did not run (?P<name>\S+): (?P<reason>.*)\]")
_RUNNERS = r"pytest|pip[\d.]*+|python\d[\d.]*+"
_NOT_FOUND = re.compile(
    rf"error: cannot run ({_RUNNERS}): No such file or directory"
    rf"|.*: '?\W?({_RUNNERS})\W?'?: (?:(?:command )?not found|No such file or directory)"
    r"|\S*/python[\d.]*+: No module named (pytest|pip)"
)


class _TestFailure(NamedTuple):
    """A failing test, with its report or else its line of the summary."""

    test: str
    report: Lines
    summary: str = ""


def failing_tests_in(lines: Lines) -> ErrorText | None:
    """The names and errors of the failing tests, if the log has any."""
    failures = [*_pytest_failures(lines)] or [*_unittest_failures(lines)]
    if not failures:
        return None
    failures.sort()
    errors = [(failure.test, _error_of(failure)) for failure in failures[:MAX_EXPLAINED]]
    # Names come first, so that a cut signature still holds as many of them as fit.
    tests = ", ".join(failure.test for failure in failures)
    gists = "; ".join(dict.fromkeys(error.gist for _, error in errors if error.gist))
    message = "\n".join(f"FAILED {test} - {error.message}".rstrip(" -") for test, error in errors)
    return ErrorText(f"FAILED {tests}: {gists}".rstrip(": "), message)


def _pytest_failures(lines: Lines) -> Iterator[_TestFailure]:
    parts = dict(_sections(lines, _PYTEST_PART))
    summary = [_PYTEST_SUMMARY.fullmatch(line) for line in parts.get("short test summary info", [])]
    for word, part in _PYTEST_PARTS.items():
        named = [match for match in summary if match and match[1] == word]
        reports = _sections(parts.get(part, []), _PYTEST_TITLE)
        if len(named) == len(reports):
            # Both are in the order of running, and only the summary names the test's file.
            for match, (_, report) in zip(named, reports, strict=True):
                yield _TestFailure(match[2], report)
        elif named:
            yield from (_TestFailure(match[2], [], match[3] or "") for match in named)
        else:
            yield from (_TestFailure(title, report) for title, report in reports)


def _unittest_failures(lines: Lines) -> Iterator[_TestFailure]:
    if not any(_UNITTEST_FAILED.match(line) for line in lines):
        return
    for title, report in _sections(lines, _UNITTEST_TITLE):
        method, _, rest = title.partition(" (")
        case, _, subtest = rest.partition(")")
        # Python 3.11 began to repeat the method's name after its class.
        test = f"{case.removesuffix('.' + method)}.{method}{subtest}"
        yield _TestFailure(test, list(takewhile(lambda line: not line.startswith("Ran "), report)))


def _sections(lines: Lines, title: re.Pattern[str]) -> list[tuple[str, list[str]]]:
    sections: list[tuple[str, list[str]]] = []
    for line in lines:
        if match := title.fullmatch(line):
            sections.append((match[1], []))
        elif sections:
            sections[-1][1].append(line)
    return sections


def _error_of(failure: _TestFailure) -> ErrorText:
    report = list(takewhile(lambda line: not _PYTEST_OUTPUT.match(line), failure.report))
    if marked := _last_marked_block(report):
        return ErrorText(gist_of(marked), marked[0])
    if tracebacks := tracebacks_in(report):
        return ErrorText(error_of_tracebacks(tracebacks).gist, tracebacks[-1].message[0])
    # The summary is cut to the terminal's width, where only the exception's type is safe.
    summary = failure.summary
    whole = summary.rpartition(":")[0].partition(":")[0] if summary.endswith("...") else summary
    return ErrorText(gist_of([whole]), summary)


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


class _TestSession(NamedTuple):
    """One run of a test runner."""

    end: int
    """The index of its last line in the log."""
    totals: str
    has_results: bool
    has_failures: bool


def why_untested(log: str, exit_code: int | None) -> ErrorText | None:
    """Why an attempt that exited is no evidence about its versions, or None if it is."""
    if exit_code == 0 and not any(hint in log for hint in _HINTS):
        return None
    lines = last_lines(log)
    sessions = sorted([*_pytest_sessions(lines), *_unittest_sessions(lines)])
    missing = _missing_program(lines, exit_code, has_tests=bool(sessions))
    return missing or _no_tests(lines, sessions, exit_code)


def _missing_program(lines: Lines, exit_code: int | None, *, has_tests: bool) -> ErrorText | None:
    """A missing test runner, pip or Python. Any other may be a script that a release dropped."""
    for line in reversed(lines):
        if refused := _REFUSED.search(line):
            return _lacking(refused["name"], refused["reason"])
    ending = [line for line in lines[-3:] if not line.startswith(("make:", "make["))][-1:]
    for line in lines[-NEARBY:]:
        if missing := _NOT_FOUND.fullmatch(line[:500]):
            name = next(filter(None, missing.groups()))
            # As in `pytest | tee log`, which hides the exit code.
            is_hidden = exit_code == 0 and name == "pytest" and not has_tests
            if is_hidden or (exit_code and line in ending):
                return _lacking(name)
    return None


def _lacking(name: str, reason: str = "") -> ErrorText:
    if "/" in name:
        gist = f'{name} asks for another Python: run it as "python {name}"'
    elif re.fullmatch(r"(python|pypy)[\d.]*t?", name):
        gist = f'the environment has no {name}: write "python", and choose it with --python'
    else:
        package = "pip" if re.fullmatch(r"pip[\d.]*", name) else name.replace("py.test", "pytest")
        gist = f"the environment has no {name}: add its package, as in --with {package}"
    return ErrorText(gist, f"{gist}." + f" It was not run, since {reason}." * bool(reason))


def _no_tests(
    lines: Lines, sessions: list[_TestSession], exit_code: int | None
) -> ErrorText | None:
    if exit_code and lines and _CONFTEST_SKIP.fullmatch(lines[-1]):
        return ErrorText("no test ran", f"no test ran: {lines[-1]}")
    if not sessions or sessions[-1].has_results or any(s.has_failures for s in sessions):
        return None
    last = sessions[-1]
    if exit_code == 0:
        is_untested = not any(session.has_results for session in sessions)
    else:
        is_untested = _is_runners_exit(statements(lines[last.end + 1 :]), exit_code)
    if not is_untested:
        return None
    reasons = [line for line in lines if _PYTEST_REASON.match(line)][-3:]
    message = "\n".join([f"no test ran to a result: {last.totals}", *reasons])
    return ErrorText("no test ran", message)


def _is_runners_exit(later: Lines, exit_code: int | None) -> bool:
    """Whether the exit code is the runner's own, and not that of something which failed later."""
    if any(map(_RELAYED.search, later[-2:])):
        return True
    if exit_code == PYTEST_USAGE_EXIT:
        return all(line.startswith(("ERROR: ", "(no ")) for line in later)
    return exit_code == NO_TESTS_EXIT and len(later) <= NEARBY and not any(map(is_complaint, later))


def _pytest_sessions(lines: Lines) -> Iterator[_TestSession]:
    marks, end = "", 0
    for index, line in enumerate(lines):
        if match := _PYTEST_TOTALS.fullmatch(line):
            kinds = set(re.findall(r"\d+ ([a-z ]+)", match["totals"]))
            has_failures = bool(kinds & {"failed", "error", "errors"})
            yield _TestSession(index, match["totals"], bool(kinds - NOT_A_RESULT), has_failures)
            marks = ""
        elif match := _PYTEST_PROGRESS.fullmatch(line):
            marks, end = marks + match[1], index
    # With -qq there are no totals.
    if marks:
        totals = f"{len(marks)} skipped or xfailed"
        yield _TestSession(end, totals, bool(marks.strip("sx")), bool({*marks} & {*"FE"}))
    if lines and lines[-1] == PYTEST_FOUND_NOTHING:
        yield _TestSession(len(lines) - 1, "pytest collected none", False, False)


def _unittest_sessions(lines: Lines) -> Iterator[_TestSession]:
    start = 0
    for index, line in enumerate(lines[:-2]):
        ran = _UNITTEST_RAN.fullmatch(line)
        if ran and (end := _UNITTEST_END.fullmatch(lines[index + 2])):
            idle = sum(map(int, re.findall(r"(?:skipped|expected failures)=(\d+)", end[0])))
            # A skipped class or subtest counts among the skipped, but not among those that ran.
            has_passed = any(map(_UNITTEST_PASS.search, lines[start:index]))
            has_results = int(ran[1]) > idle or (int(ran[1]) > 0 and has_passed)
            totals = f"{line.partition(' in ')[0]}, {end[0]}"
            yield _TestSession(index + 2, totals, has_results, end[1] == "FAILED")
            start = index
