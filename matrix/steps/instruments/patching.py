"""How an instrument gets into a method of its tool, and into the end of the process."""

import atexit
import functools
import os
from typing import Any, Callable

from ..switches._switch import unless_unsupported


def at_exit(tool: str, report: Callable[[], None]) -> None:
    """Have it called at exit, even by `os._exit` as in a forked worker. It fails no stage."""
    leave = os._exit

    def guarded() -> None:
        with unless_unsupported(tool):
            report()

    def _exit(status: int) -> Any:
        guarded()
        leave(status)

    atexit.register(guarded)
    os._exit = _exit


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method by a function that is given the method first."""
    method = getattr(owner, name, None)
    if method:
        setattr(owner, name, functools.wraps(method)(lambda *a, **k: wrapper(method, *a, **k)))
