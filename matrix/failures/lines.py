"""A log as lines, and what a line is when read alone: chatter, a complaint or a relay."""

import re
from collections.abc import Sequence
from typing import NamedTuple

Lines = Sequence[str]

MAX_LINES = 100_000
MAX_LINE_LENGTH = 20_000
MAX_CHARACTERS = 8_000_000
NEARBY = 10
"""A program that says more lines than this after an error has survived it."""

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\n]*+(?:\x07|\x1b\\)|\(B)")
_CHATTER = re.compile(
    r"""
    \W*+$
    | (?:\S++\ )?\w*Warning:
    | (?:\S++\ ){0,3}?(?:\S*?[-:\[])?(?:WARNING|WARN|INFO|DEBUG)\b
    | (?:\S++\ )?(?i:warning|note|hint|remark):
    | [IWE]\d{4}\ \d\d:
    | [-\d]++\ [:.\d]++:?\ (?:[IWE]\ |\[[IWV]:)
    | (?i:(?:see|for\ more|more\ info|learn\ more|please|visit)\b.{0,200}?)?https?://\S++$
    | Extension\ modules:
    """,
    re.VERBOSE,
)
_LABELLED = re.compile(r"(?:\S++ ){0,3}?\[?(?:(?i:error|fatal|panic)[:\]]|ERROR\b|FAIL|FATAL\b)")
_COMPLAINT = re.compile(
    r"error|fatal|fail|abort|cannot|can't|could not|unable|invalid|unsupported|missing|wrong"
    r"|mismatch|differ|expected|denied|undefined|multiple definition|\bno\b|\bnot\b|\btoo\b",
    re.IGNORECASE,
)
_VAGUE = re.compile(r"(?i)(?:\w++:? ){0,3}(?:fail|failed|failure|error|error occurred)[.!]?")
_RELAY = re.compile(
    r"""
    (?:(?:exit|return)\ (?:code|status)|exited\ with(?:\ code|\ status)?)
        :?\ (?P<code>-?\d{1,3})\W*+$
    | died\ with\ <Signals
    | ^(?:g?make(?:\[\d+\])?|scons):\ (?:\*\*\*|Leaving|building\ terminated)
    | ^ninja:\ build\ stopped | ^compilation\ terminated | ^\d+\ errors?\ generated
    | ld\ returned\ \d+\ exit\ status | linker\ command\ failed | Failed\ unexpectedly\ in\ Scons
    """,
    re.VERBOSE,
)


class ErrorText(NamedTuple):
    """What one reader of logs takes for the decisive error."""

    gist: str
    """The part that tells this fault from others, already without noise."""
    message: str
    """The error as it was written."""


def without_escapes(text: str) -> str:
    """The text without a terminal's colour and control sequences."""
    return _ESCAPE.sub("", text)


def last_lines(log: str) -> list[str]:
    """The end of a log, without colour. Its bounds bound the cost of every reader."""
    lines: list[str] = []
    room = MAX_CHARACTERS
    for raw in reversed(log.rstrip().rsplit("\n", MAX_LINES)[-MAX_LINES:]):
        # A terminal shows only what follows the last carriage return of a progress bar.
        shown = raw.rstrip().rpartition("\r")[2]
        lines.append(without_escapes(shown[:MAX_LINE_LENGTH]).rstrip())
        room -= len(lines[-1])
        if room < 0:
            break
    return lines[::-1]


def is_chatter(line: str) -> bool:
    """Whether it is blank, a warning, a library's logging or a link."""
    return _CHATTER.match(line) is not None


def statements(lines: Lines) -> list[str]:
    """The lines that say something of their own: no chatter, and no indented detail."""
    return [line for line in lines if not line[:1].isspace() and not is_chatter(line)]


def is_labelled_error(line: str) -> bool:
    """Whether it begins by calling itself an error, as with `error:` or `FATAL`."""
    return _LABELLED.match(line) is not None


def is_complaint(line: str) -> bool:
    """Whether it has a word that suggests a failure."""
    return _COMPLAINT.search(line) is not None


def is_vague(line: str) -> bool:
    """Whether it says that something failed, but not how."""
    return _VAGUE.fullmatch(line) is not None


def is_relay(line: str) -> bool:
    """Whether it says only that a child process failed, whose own error is then further up."""
    return _RELAY.search(line) is not None


def relayed_exit_code(line: str) -> int | None:
    """The child's exit code, if the line relays one."""
    match = _RELAY.search(line)
    return int(match["code"]) if match and match["code"] else None
