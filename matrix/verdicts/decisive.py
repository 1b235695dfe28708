"""Choose the error that ended a program among everything that it printed."""

from matrix.verdicts.compilers import diagnostic_in
from matrix.verdicts.crashes import announced_signal, crash_in
from matrix.verdicts.lines import (
    NEARBY,
    Clue,
    Lines,
    is_chatter,
    is_complaint,
    is_labelled_error,
    is_relay,
    relayed_exit_code,
    statements,
)
from matrix.verdicts.noise import without_noise
from matrix.verdicts.suites import failing_tests_in
from matrix.verdicts.tracebacks import Traceback, clue_of, tracebacks_in

MAX_RELAYS = 4


def decisive_error(lines: Lines, exit_code: int | None, *, relays: int = 0) -> Clue | None:
    """None if the log holds nothing but chatter."""
    if tests := failing_tests_in(lines):
        return tests
    tracebacks = tracebacks_in(lines)
    own = [traceback for traceback in tracebacks if not traceback.is_aside]
    if own and not own[-1].was_survived(exit_code):
        last = own[-1]
        return _childs_error(lines[: last.start], last.message[0], relays) or clue_of(own)

    said = statements(_without_asides(lines, tracebacks))
    if said and (child := _childs_error(lines[: _last_index(lines, said[-1])], said[-1], relays)):
        return child
    if said and said[-1].startswith("error: "):
        return _plain(said[-1], exit_code)
    if signal := announced_signal(lines):
        return crash_in(lines, signal)
    if diagnostic := diagnostic_in(lines):
        return diagnostic
    if said:
        return _plain(_last_complaint(said), exit_code)
    if tracebacks:
        return clue_of(tracebacks)
    indented = [line for line in lines if line[:1].isspace() and not is_chatter(line.strip())]
    return _plain(indented[-1], exit_code) if indented and is_complaint(indented[-1]) else None


def _childs_error(before: Lines, line: str, relays: int) -> Clue | None:
    """The error behind a line that says only that a child process failed."""
    if relays >= MAX_RELAYS or not is_relay(line):
        return None
    if signal := announced_signal([line]):
        return crash_in(before, signal)
    child = decisive_error(before, relayed_exit_code(line), relays=relays + 1)
    if child is None or is_complaint(child.gist) or announced_signal(before):
        return child
    # The child may have been silent, and this line mere progress: neither alone is safe.
    return Clue(f"{without_noise(line)}, after {child.gist}", f"{child.message}\n{line}")


def _without_asides(lines: Lines, tracebacks: list[Traceback]) -> Lines:
    said_aside = {
        line
        for traceback in tracebacks
        if traceback.is_aside
        for line in (traceback.preamble, lines[traceback.start], traceback.message[0])
    }
    return [line for line in lines if line not in said_aside]


def _last_index(lines: Lines, line: str) -> int:
    return max(index for index, other in enumerate(lines) if other == line)


def _last_complaint(said: Lines) -> str:
    """The last line, unless it is harmless and closely follows one that calls itself an error."""
    if is_complaint(said[-1]):
        return said[-1]
    return next((line for line in reversed(said[-NEARBY:]) if is_labelled_error(line)), said[-1])


def _plain(line: str, exit_code: int | None) -> Clue:
    """The line may be mere progress, so an exit code that was chosen is part of the gist."""
    code = "" if exit_code in (0, 1, None) else f" (exit code {exit_code})"
    return Clue(without_noise(line) + code, line.strip())
