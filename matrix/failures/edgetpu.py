"""Finds the reason in a log of edgetpu_compiler, which ends all its failures in the same words."""

import re
from itertools import takewhile

from matrix.failures.lines import ErrorText, Lines, statements
from matrix.failures.noise import without_noise

BANNER = "Edge TPU Compiler version"
FAILED = "Compilation failed!"
ABORTED = "Internal compiler error. Aborting!"
_ROUTINE = re.compile(
    r"""
    Started\ a\ compilation\ timeout | Compilation\ child\ process\ completed
    | Searching\ for\ valid\ delegate | Try\ to\ compile\ segment | Intermediate\ tensors:
    | ERROR:\ Restored\ (original|previous)\ execution\ plan
    """,
    re.VERBOSE,
)
_PLACE = re.compile(r"^loc\(.*?\): |(?<=Node number )\d+ ")
"""Where in the model it happened, which changes as the model is reduced."""


def edgetpu_error(lines: Lines) -> ErrorText | None:
    """The compiler's first complaint and its verdict, if the log ends in one of its failures."""
    said = statements(lines)
    banners = [at for at, line in enumerate(said) if line.startswith(BANNER)]
    if not banners or said[-1] not in (FAILED, ABORTED):
        return None
    # With -d it goes on to ever smaller parts of the model. Only the first try is of the whole.
    first_try = takewhile(lambda line: line != FAILED, said[banners[-1] + 1 :])
    reasons = [line for line in first_try if not _ROUTINE.match(line)] or [FAILED]
    gists = (without_noise(_PLACE.sub("", line)) for line in (reasons[0], reasons[-1]))
    return ErrorText("; ".join(dict.fromkeys(gists)), "\n".join(reasons))
