"""The module `matrix_step`, against which a user's own step is written, and that step's launcher.

All that is in `__all__` is public.
"""

import importlib
import sys
from pathlib import Path

from ._step import (
    Option,
    Package,
    Step,
    fail,
    find,
    need,
    options,
    output,
    record,
    skip,
    timed,
    unplaceable,
)

__all__ = [
    "Option",
    "Package",
    "Step",
    "fail",
    "find",
    "need",
    "options",
    "output",
    "record",
    "skip",
    "timed",
    "unplaceable",
]

if __name__ == "__main__":
    sys.modules["matrix_step"] = sys.modules[__name__]
    sys.path.insert(0, str(Path(__file__).with_name("own")))
    importlib.import_module(".own." + sys.argv.pop(1), __package__).main()
