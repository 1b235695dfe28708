"""Finds the decisive error in a log: of tests, a traceback, a crash, a compiler or a last line."""

import re
from signal import Signals

from matrix.failures.edgetpu import edgetpu_error
from matrix.failures.lines import (
    NEARBY,
    ErrorText,
    Lines,
    is_chatter,
    is_complaint,
    is_labelled_error,
    is_relay,
    relayed_exit_code,
    statements,
)
from matrix.failures.noise import without_noise
from matrix.failures.suites import failing_tests_in
from matrix.failures.tracebacks import Frame, Traceback, error_of_tracebacks, tracebacks_in

# The gist leaves the place out: it is often in generated code.
_DIAGNOSTIC = re.compile(
    r"""
    ^\S+?:\d++(?::\d++)?:\ (?:fatal\ )?(?P<located>(?:internal\ compiler\ )?error:\ .+)
    | ^loc\(.{0,2000}?\):\ (?P<mlir>error:\ .+)
    | (?:undefined\ reference\ to|multiple\ definition\ of)\ \S.*
    | (?<=ld:\ )(?:cannot\ find|error:)\ .+
    | ^Internal\ compiler\ error.* | ^LLVM\ ERROR:\ .+
    """,
    re.VERBOSE,
)
_SUGGESTION = re.compile(r"; did you mean .*| \[-W[\w=,+-]++\]$")
_QUOTES = str.maketrans(dict.fromkeys("\u2018\u2019`", "'"))
_FAULTHANDLER = "Fatal Python error: "
_FRAME = re.compile(r'  File "(?P<file>[^"<]*+)", line \S++ in (?P<function>.+)')
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "Killed": "SIGKILL",
}
_ANNOUNCEMENT = re.compile(
    rf"(?:^|{_FAULTHANDLER}|: line \d++: ++\d++ )(?P<words>{'|'.join(_SIGNALS)})(?:$|  | \(core)"
    r"|died with <Signals\.(?P<name>\w++)"
)
_THROWN = re.compile(r"terminate called after throwing an instance of '(.*)'")
_LAST_WORDS = re.compile(
    r"""
    (?:^F\d{4}\ |:\ F\ |^\[FATAL|^\[libprotobuf\ FATAL)[^\]]{0,300}+\]\ (?P<logged>.+)
    | (?:Check\ failed|CHECK\ failed|LLVM\ ERROR|terminate\ called|pure\ virtual\ method).*
    | Assertion\ (?:[`'"]|failed).* | UNREACHABLE\ executed.* | panicked\ at.* | OMP:\ Error.*
    | ^(?:free|malloc|realloc|munmap_chunk|malloc_consolidate)\(\):.*
    | ^(?:double\ free|corrupted\ |\*\*\*\ (?:stack\ smashing|buffer\ overflow)).*
    | ^Fatal\ Python\ error:\ (?!Aborted).*
    """,
    re.VERBOSE,
)
_REACH = 300
"""How many lines a native stack dump may put between the last words and the end."""
MAX_RELAYS = 4


def decisive_error(lines: Lines, exit_code: int | None, *, relays: int = 0) -> ErrorText | None:
    """The error that ended a program, or None if its log holds nothing but chatter."""
    if tests := failing_tests_in(lines):
        return tests
    tracebacks = tracebacks_in(lines)
    own = [traceback for traceback in tracebacks if not traceback.is_aside]
    if own and not own[-1].was_survived(exit_code):
        child = _childs_error(lines[: own[-1].start], own[-1].message[0], relays)
        return child or error_of_tracebacks(own)

    said = statements(_without_asides(lines, tracebacks))
    if said and (child := _childs_error(lines[: _last_index(lines, said[-1])], said[-1], relays)):
        return child
    if said and said[-1].startswith("error: "):
        return _plain(said[-1], exit_code)
    if signal := announced_signal(lines):
        return crash_in(lines, signal)
    if refusal := edgetpu_error(lines):
        return refusal
    if diagnostic := diagnostic_in(lines):
        return diagnostic
    if said:
        return _plain(_last_complaint(said), exit_code)
    if tracebacks:
        return error_of_tracebacks(tracebacks)
    indented = [line for line in lines if line[:1].isspace() and not is_chatter(line.strip())]
    return _plain(indented[-1], exit_code) if indented and is_complaint(indented[-1]) else None


def _childs_error(before: Lines, line: str, relays: int) -> ErrorText | None:
    """The error behind a line that says only that a child process failed."""
    if relays >= MAX_RELAYS or not is_relay(line):
        return None
    if signal := announced_signal([line]):
        return crash_in(before, signal)
    child = decisive_error(before, relayed_exit_code(line), relays=relays + 1)
    if child is None or is_complaint(child.gist) or announced_signal(before):
        return child
    # The child may have been silent, and this line mere progress: neither alone is safe.
    return ErrorText(f"{without_noise(line)}, after {child.gist}", f"{child.message}\n{line}")


def _without_asides(lines: Lines, tracebacks: list[Traceback]) -> Lines:
    asides = (traceback for traceback in tracebacks if traceback.is_aside)
    said_aside = {line for t in asides for line in (t.preamble, lines[t.start], t.message[0])}
    return [line for line in lines if line not in said_aside]


def _last_index(lines: Lines, line: str) -> int:
    return max(index for index, other in enumerate(lines) if other == line)


def _last_complaint(said: Lines) -> str:
    """The last line, unless it is harmless and closely follows one that calls itself an error."""
    if is_complaint(said[-1]):
        return said[-1]
    return next((line for line in reversed(said[-NEARBY:]) if is_labelled_error(line)), said[-1])


def _plain(line: str, exit_code: int | None) -> ErrorText:
    """The line may be mere progress, so an exit code that was chosen is part of the gist."""
    code = "" if exit_code in (0, 1, None) else f" (exit code {exit_code})"
    return ErrorText(without_noise(line) + code, line.strip())


def diagnostic_in(lines: Lines) -> ErrorText | None:
    """A compiler's or linker's first error, which others tend to follow; none if it went on."""
    found = [
        (index, match)
        for index, line in enumerate(lines)
        if not is_relay(line) and (match := _DIAGNOSTIC.search(line))
    ]
    if not found or len(_beside_excerpts(lines[found[-1][0] + 1 :])) > NEARBY:
        return None
    index, match = found[0]
    text = _SUGGESTION.sub("", match["located"] or match["mlir"] or match[0])
    return ErrorText(without_noise(text.translate(_QUOTES)), lines[index])


def _beside_excerpts(lines: Lines) -> list[str]:
    """The statements that are not the source or the operations which a diagnostic quotes."""
    return [line for line in statements(lines) if not line.startswith(("%", "^", '"', "}", "#"))]


def signal_name(number: int) -> str:
    """A signal's name, such as SIGSEGV."""
    try:
        return Signals(number).name
    except ValueError:
        return f"signal {number}"


def announced_signal(lines: Lines) -> str | None:
    """The signal that faulthandler, a shell or `subprocess` reports at the end of the log."""
    for line in reversed(statements(lines)[-NEARBY:]):
        if match := _ANNOUNCEMENT.search(line):
            return match["name"] or _SIGNALS[match["words"]]
    return None


def crash_in(lines: Lines, signal: str) -> ErrorText:
    """The error of a process that a signal killed: its last words, or where it stood."""
    # Only a deliberate death has last words. Before any other, such a line is a coincidence.
    if signal in ("SIGABRT", "SIGTRAP", "SIGILL") and (words := _last_words(lines)):
        return ErrorText(f"{signal}: {words.gist}", words.message)
    dump = _faulthandler_dump(lines)
    if frame := _innermost_frame(dump):
        return ErrorText(f"{signal} in {frame.place}", "\n".join(dump))
    return ErrorText(signal, "\n".join(dump) or f"killed by {signal}")


def _last_words(lines: Lines) -> ErrorText | None:
    dump = _faulthandler_dump(lines)
    if dump and not _ANNOUNCEMENT.search(dump[0]):
        return ErrorText(without_noise(dump[0]), "\n".join(dump))
    recent = lines[: len(lines) - len(dump)][-_REACH:]
    for index in reversed(range(len(recent))):
        line = recent[index]
        if thrown := _THROWN.search(line):
            what = [text for text in recent[index + 1 : index + 2] if "what():" in text]
            gist = ": ".join([thrown[1], *(text.partition("what():")[2] for text in what)])
            return ErrorText(without_noise(gist), "\n".join([line, *what]))
        if "what():" not in line and (match := _LAST_WORDS.search(line)):
            return ErrorText(without_noise(match["logged"] or match[0]), line)
    return None


def _faulthandler_dump(lines: Lines) -> Lines:
    for index in reversed(range(len(lines))):
        if _FAULTHANDLER in lines[index]:
            return lines[index:]
    return []


def _innermost_frame(dump: Lines) -> Frame | None:
    """The innermost frame of the thread that died: where the others stood is chance."""
    is_current = False
    for line in dump:
        if not line.startswith(" "):
            is_current = line.startswith(("Current thread", "Stack (most recent"))
        elif is_current and (frame := _FRAME.fullmatch(line)):
            return Frame(frame["file"], frame["function"])
    return None
