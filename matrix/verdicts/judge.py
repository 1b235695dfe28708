"""The status of an attempt, from how its command ended."""

import re
from textwrap import shorten

from matrix.sandbox.launch import Ending
from matrix.steps._step import MISMATCH_EXIT, SKIP_EXIT, UNPLACEABLE_EXIT
from matrix.verdicts.signature import Fault, fault_of, matching_line
from matrix.verdicts.status import Status
from matrix.verdicts.untested import why_untested

STEP_EXITS = {MISMATCH_EXIT: Status.MISMATCH, UNPLACEABLE_EXIT: Status.UNPLACEABLE}
NO_SPACE = re.compile(r"No space left on device|ENOSPC|database or disk is full")
OVER_QUOTA = re.compile(r"(?i:quota exceeded)|EDQUOT")
ENDED = re.compile(r"\n\[matrix (ended the stage: .*)\]\n\Z")


def is_disk_full(ending: Ending) -> bool:
    """If so, the ending has no status: even a pass may have lost part of its outputs.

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
    return status, explain(status, ending, fail_if_log)


def explain(status: Status, ending: Ending, fail_if_log: str | None) -> Fault | None:
    """What went wrong, or None for a pass."""
    if status is Status.PASS:
        return None
    if not status.is_reusable:
        return obstacle(ending.log.strip().rpartition("\n")[2].removeprefix(f"{status}: "))
    if ended := ENDED.search(ending.log[-200:]):
        return Fault(signature=ended[1], message=ended[1])
    return fault_of(
        status,
        ending.log,
        exit_code=ending.exit_code,
        signal=ending.signal,
        fail_if_log=fail_if_log,
    )


def obstacle(reason: str) -> Fault:
    """The fault of something that could not be tested: the reason itself, and its gist."""
    because = re.search(r"\bBecause .*?(?=\n\n|$)", reason, re.DOTALL)
    gist = because[0] if because else reason.partition("\n")[0]
    return Fault(signature=shorten(gist, 300, placeholder=" ..."), message=reason)
