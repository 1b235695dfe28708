"""Sweep the versions of an ML toolchain, and name the release that broke it.

The public names are those in `__all__`. Every module below is internal.
"""

import sys
from typing import TYPE_CHECKING, Any

from matrix.errors import MatrixError, require_linux

if TYPE_CHECKING:
    from matrix.api import Run, attempts, bisect, compare, findings, pivot, plan, results, run

__all__ = [
    "MatrixError",
    "Run",
    "attempts",
    "bisect",
    "compare",
    "findings",
    "pivot",
    "plan",
    "results",
    "run",
]


def __getattr__(name: str) -> Any:
    # pandas takes most of a second to import, which the command line should not pay.
    if name not in __all__:
        raise AttributeError(f"module 'matrix' has no attribute {name!r}")
    # Reading a database needs only file locks, which Windows lacks.
    if name in ("run", "bisect", "compare", "plan") or sys.platform == "win32":
        require_linux()
    from matrix import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
