"""Gives an attempt its status and its signature. Equal signatures mean the same failure."""

import hashlib
import re
from dataclasses import dataclass
from itertools import takewhile
from textwrap import shorten

from matrix.failures.decisive import announced_signal, crash_in, decisive_error, signal_name
from matrix.failures.lines import MAX_LINE_LENGTH, ErrorText, Lines, last_lines, without_escapes
from matrix.failures.noise import without_noise
from matrix.failures.status import Status
from matrix.failures.suites import why_untested
from matrix.sandbox.launch import Ending
from matrix.steps._step import MISMATCH_EXIT, SKIP_EXIT, UNPLACEABLE_EXIT

RULES = 3
"""Raised whenever the rules change, so that stored attempts are judged again."""

MAX_SIGNATURE = 400
MAX_MESSAGE = 2000

_LIMITS = {
    Status.TIMEOUT: ErrorText("timeout", "ran longer than its time limit"),
    Status.OOM: ErrorText("out of memory", "used more than its memory limit"),
}
STEP_EXITS = {MISMATCH_EXIT: Status.MISMATCH, UNPLACEABLE_EXIT: Status.UNPLACEABLE}
NO_SPACE = re.compile(r"No space left on device|ENOSPC|database or disk is full")
OVER_QUOTA = re.compile(r"(?i:quota exceeded)|EDQUOT")
ENDED = re.compile(r"\n\[matrix (ended the stage: .*)\]\n\Z")


@dataclass(frozen=True)
class Fault:
    """What went wrong in an attempt or a cell that did not pass."""

    signature: str
    """One line without paths, addresses, counters or other noise."""
    message: str
    """The decisive error as it was written."""


def is_disk_full(ending: Ending) -> bool:
    """Whether the disk filled up. Then there is no status: even a pass may have lost outputs.

    A program's own word counts only where the disk bears it out: it may have removed its files
    since, but it may also have written to /dev/full, or be quoting a server.
    """
    said = ending.log[-4000:] if ending.exit_code != 0 else ""
    return bool(
        ending.disk_full
        or (ending.disk_was_low and NO_SPACE.search(said))
        or ((ending.disk_was_low or ending.disk_has_quota) and OVER_QUOTA.search(said))
    )


def status_of(ending: Ending, *, is_step: bool, fail_if_log: str | None) -> Status:
    """The status of an attempt that has just ended."""
    if ending.timed_out:
        return Status.TIMEOUT
    if ending.out_of_memory:
        return Status.OOM
    if ending.signal is not None:
        return Status.CRASH
    if is_step and ending.exit_code in STEP_EXITS:
        return STEP_EXITS[ending.exit_code]
    if fail_if_log and matching_line(ending.log, fail_if_log) is not None:
        return Status.FAIL
    if ending.exit_code == SKIP_EXIT:
        return Status.SKIP
    if not ENDED.search(ending.log[-200:]) and why_untested(ending.log, ending.exit_code):
        return Status.SKIP
    return Status.PASS if ending.exit_code == 0 else Status.FAIL


def rejudge(
    status: Status, log: str, *, exit_code: int | None, signal: int | None, fail_if_log: str | None
) -> tuple[Status, Fault | None]:
    """The status and fault that today's rules give to a stored attempt.

    Only a pass or a failure can change: the other statuses rest on more than is stored.
    """
    ending = Ending(log=log, exit_code=exit_code, signal=signal)
    if status in (Status.PASS, Status.FAIL):
        today = status_of(ending, is_step=False, fail_if_log=fail_if_log)
        status = today if today is Status.SKIP else status
    return status, fault_for(status, ending, fail_if_log)


def fault_for(status: Status, ending: Ending, fail_if_log: str | None) -> Fault | None:
    """What went wrong, or None for a pass."""
    if status is Status.PASS:
        return None
    if not status.is_reusable:
        return untested_fault(ending.log.strip().rpartition("\n")[2].removeprefix(f"{status}: "))
    if ended := ENDED.search(ending.log[-200:]):
        return Fault(signature=ended[1], message=ended[1])
    code, signal = ending.exit_code, ending.signal
    return fault_of(status, ending.log, exit_code=code, signal=signal, fail_if_log=fail_if_log)


def untested_fault(reason: str) -> Fault:
    """The fault of something that could not be tested: the reason itself, and its gist."""
    because = re.search(r"\bBecause .*?(?=\n\n|$)", reason, re.DOTALL)
    gist = because[0] if because else reason.partition("\n")[0]
    if not because and (build := re.search(r"Failed to (download and )?build `.*`", reason)):
        said = reason[build.end() :].partition("\nhint:")[0].strip().splitlines()
        gist = ": ".join([build[0], *(line.strip().removeprefix("cause: ") for line in said[-1:])])
    return Fault(signature=shorten(gist, 300, placeholder=" ..."), message=reason)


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
        error = _LIMITS[status]
    elif status is Status.SKIP and (untested := why_untested(log, exit_code)):
        error = untested
    elif fail_if_log and exit_code == 0 and (line := matching_line(log, fail_if_log)):
        error = ErrorText(without_noise(line), line)
    else:
        error = _error_in(last_lines(log), status, exit_code, signal)
    silence = f"exit code {exit_code}"
    return Fault(
        signature=_bounded(_printable(error.gist) or silence),
        message=_encodable(error.message.strip()[:MAX_MESSAGE]) or silence,
    )


def _error_in(lines: Lines, status: Status, exit_code: int | None, signal: int | None) -> ErrorText:
    if signal is not None:
        return crash_in(lines, signal_name(signal))
    if status is Status.CRASH and (announced := announced_signal(lines)):
        return crash_in(lines, announced)
    if status in (Status.MISMATCH, Status.SKIP):
        for at, line in reversed(list(enumerate(lines))):
            if line.startswith(f"{status}: "):
                # A judge lists each output's figures below, which are no part of the signature.
                below = lines[at + 1 :] if status is Status.MISMATCH else ()
                figures = takewhile(lambda other: other.startswith("  "), below)
                return ErrorText(without_noise(line), "\n".join([line, *figures]))
    return decisive_error(lines, exit_code) or ErrorText("", "")


def matching_line(log: str, pattern: str) -> str | None:
    """The line in which the first match starts; of a huge line, the part around the match.

    Colour does not hide a match: the user wrote the pattern from what a terminal showed.
    """
    search = re.compile(pattern, re.MULTILINE).search
    match = search(log) or search(without_escapes(log))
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
