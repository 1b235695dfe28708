"""Calls a function when the process ends, as a forked worker does without `atexit`."""

import atexit
import os
from typing import Any, Callable

from ..switches._switch import unless_unsupported


def at_exit(tool: str, report: Callable[[], None]) -> None:
    """Have it called at a normal exit and at `os._exit`. Its errors do not change the ending."""
    leave = os._exit

    def guarded() -> None:
        with unless_unsupported(tool):
            report()

    def _exit(status: int) -> Any:
        guarded()
        leave(status)

    atexit.register(guarded)
    os._exit = _exit
