"""Deaths by a signal: what native code said before it aborted, or where Python was."""

import re
from signal import Signals

from matrix.verdicts.lines import NEARBY, Clue, Lines, statements
from matrix.verdicts.noise import without_noise
from matrix.verdicts.tracebacks import Frame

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


def signal_name(number: int) -> str:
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


def crash_in(lines: Lines, signal: str) -> Clue:
    # Only a deliberate death has last words. Before any other, such a line is a coincidence.
    if signal in ("SIGABRT", "SIGTRAP", "SIGILL") and (words := _last_words(lines)):
        return Clue(f"{signal}: {words.gist}", words.message)
    dump = _faulthandler_dump(lines)
    if frame := _innermost_frame(dump):
        return Clue(f"{signal} in {frame.place}", "\n".join(dump))
    return Clue(signal, "\n".join(dump) or f"killed by {signal}")


def _last_words(lines: Lines) -> Clue | None:
    dump = _faulthandler_dump(lines)
    if dump and not _ANNOUNCEMENT.search(dump[0]):
        return Clue(without_noise(dump[0]), "\n".join(dump))
    recent = lines[: len(lines) - len(dump)][-_REACH:]
    for index in reversed(range(len(recent))):
        line = recent[index]
        if thrown := _THROWN.search(line):
            what = [text for text in recent[index + 1 : index + 2] if "what():" in text]
            gist = ": ".join([thrown[1], *(text.partition("what():")[2] for text in what)])
            return Clue(without_noise(gist), "\n".join([line, *what]))
        if "what():" not in line and (match := _LAST_WORDS.search(line)):
            return Clue(without_noise(match["logged"] or match[0]), line)
    return None


def _faulthandler_dump(lines: Lines) -> Lines:
    for index in reversed(range(len(lines))):
        if _FAULTHANDLER in lines[index]:
            return lines[index:]
    return []


def _innermost_frame(dump: Lines) -> Frame | None:
    """Of the thread that died: where the others stood is chance."""
    is_current = False
    for line in dump:
        if not line.startswith(" "):
            is_current = line.startswith(("Current thread", "Stack (most recent"))
        elif is_current and (frame := _FRAME.fullmatch(line)):
            return Frame(frame["file"], frame["function"])
    return None
