"""How a side ended, in terms that a repro's script can check without the rules of signatures."""

import re
from collections.abc import Iterator, Sequence

from matrix.db.read import Row
from matrix.errors import InputError
from matrix.handover import script
from matrix.handover.case import Side
from matrix.handover.privacy import Privacy
from matrix.verdicts.judge import ENDED
from matrix.verdicts.status import Status

LIMITS = {Status.TIMEOUT: script.TIMEOUT, Status.OOM: script.OUT_OF_MEMORY}
LOG_END = 1 << 20
GLUE = re.compile(r"\W*(from|in|after|exit|code|\d+)?\W*")
"""What a signature adds to the words of a log, and which the log can only have by chance."""


def recorded(side: Side, privacy: Privacy, *, varies: bool) -> Row:
    """The ending, the words that every log of that failure has, and what its last exception may be.

    Of a failure that `varies` from run to run, only the ending is known.
    """
    if not side.failures:
        if side.name == "cell" and side.cell["status"] != Status.PASS:
            raise side.untested()
        return _only(script.PASS)
    attempt = side.failures[0]
    status = Status(attempt["status"])
    if not status.is_reusable:
        raise side.untested()
    if ENDED.search(attempt["log"]):
        raise InputError(
            f"in cell {side.cell['cell']} matrix {attempt['signature']}. "
            "A repro's script has no such limit, and would let it loose on another machine."
        )
    if status in LIMITS or varies:
        return _only(LIMITS.get(status) or _ending(attempt))
    start = 0 if _ending(attempt) == script.MATCH else -LOG_END
    logs = [failure["log"][start:] for failure in side.failures]
    said = phrases(privacy.hide(attempt["signature"]), logs)
    exception = script.last_exception(logs[0])
    # Without words to look for, even the lack of an exception tells this failure from others.
    is_telling = not said or (exception and exception in attempt["signature"])
    return {
        "ending": _ending(attempt),
        "phrases": said,
        "exceptions": list(dict.fromkeys(map(script.last_exception, logs))) if is_telling else [],
        "silent": not any(log.strip() for log in logs),
    }


def _only(ending: str) -> Row:
    return {"ending": ending, "phrases": [], "exceptions": [], "silent": False}


def phrases(signature: str, logs: Sequence[str]) -> list[str]:
    """The longest stretches of a signature that all of the logs have word for word."""
    parts = re.split(r"<\w+>", signature)
    found = (
        phrase for part in parts for phrase in _stretches(part, logs) if not GLUE.fullmatch(phrase)
    )
    return list(dict.fromkeys(found))


def _stretches(text: str, logs: Sequence[str]) -> Iterator[str]:
    def is_said(words: str) -> bool:
        return all(script.says(log, words.strip()) for log in logs)

    stretch = ""
    for token in re.findall(r"\s*(?:\w+|\S)", text):
        if is_said(stretch + token):
            stretch += token
        else:
            yield stretch.strip()
            stretch = token if is_said(token) else ""
    yield stretch.strip()


def _ending(attempt: Row) -> str:
    if attempt["signal"]:
        return f"signal {attempt['signal']}"
    return f"exit code {attempt['exit_code']}" if attempt["exit_code"] else script.MATCH
