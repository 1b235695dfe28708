"""From an attempt's log to its signature: equal signatures mean the same failure."""

import hashlib
import re
from dataclasses import dataclass

from matrix.verdicts.crashes import announced_signal, crash_in, signal_name
from matrix.verdicts.decisive import decisive_error
from matrix.verdicts.lines import MAX_LINE_LENGTH, Clue, Lines, last_lines, without_escapes
from matrix.verdicts.noise import without_noise
from matrix.verdicts.status import Status
from matrix.verdicts.untested import why_untested

RULES = 2
"""Raised whenever the rules change, so that stored attempts are judged again."""

MAX_SIGNATURE = 400
MAX_MESSAGE = 2000

_LIMITS = {
    Status.TIMEOUT: Clue("timeout", "ran longer than its time limit"),
    Status.OOM: Clue("out of memory", "used more than its memory limit"),
}


@dataclass(frozen=True)
class Fault:
    signature: str
    """One line without paths, addresses, counters or other noise."""
    message: str
    """The decisive error as it was written."""


def fault_of(
    status: Status,
    log: str,
    *,
    exit_code: int | None,
    signal: int | None,
    fail_if_log: str | None = None,
) -> Fault:
    """The fault of an attempt that did not pass. `log` is its stdout and stderr, in order."""
    if status in _LIMITS:
        clue = _LIMITS[status]
    elif status is Status.SKIP and (untested := why_untested(log, exit_code)):
        clue = untested
    elif fail_if_log and exit_code == 0 and (line := matching_line(log, fail_if_log)):
        clue = Clue(without_noise(line), line)
    else:
        clue = _clue_in(last_lines(log), status, exit_code, signal)
    silence = f"exit code {exit_code}"
    return Fault(
        signature=_bounded(_printable(clue.gist) or silence),
        message=_encodable(clue.message.strip()[:MAX_MESSAGE]) or silence,
    )


def _clue_in(lines: Lines, status: Status, exit_code: int | None, signal: int | None) -> Clue:
    if signal is not None:
        return crash_in(lines, signal_name(signal))
    if status is Status.CRASH and (announced := announced_signal(lines)):
        return crash_in(lines, announced)
    if status in (Status.MISMATCH, Status.SKIP):
        for line in reversed(lines):
            if line.startswith(f"{status}: "):
                return Clue(without_noise(line), line)
    return decisive_error(lines, exit_code) or Clue("", "")


def matching_line(log: str, pattern: str) -> str | None:
    """The line in which the first match starts; of a huge line, the part around the match.

    Colour does not hide a match: the user wrote the pattern from what a terminal showed.
    """
    match = re.search(pattern, log, re.MULTILINE) or re.search(
        pattern, without_escapes(log), re.MULTILINE
    )
    if match is None:
        return None
    start = match.start() + len(match[0]) - len(match[0].lstrip("\r\n"))
    before = match.string[max(start - MAX_MESSAGE, 0) : start].rpartition("\n")[2]
    after = match.string[start : start + MAX_LINE_LENGTH].partition("\n")[0]
    return without_escapes(after if len(before) == MAX_MESSAGE else before + after)


def _printable(gist: str) -> str:
    # Noise moves the point at which a huge line was cut, so its end must not count.
    kept = gist[: MAX_LINE_LENGTH // 2]
    return "".join(character if character.isprintable() else " " for character in kept).strip()


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _bounded(signature: str) -> str:
    """A digest stands for what is cut, so that errors which differ only late still differ."""
    if len(signature) <= MAX_SIGNATURE:
        return signature
    ending = f"... [{hashlib.sha256(signature.encode()).hexdigest()[:8]}]"
    return signature[: MAX_SIGNATURE - len(ending)] + ending
