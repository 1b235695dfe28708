"""What IREE's compiling and running steps agree on."""

import sys
from pathlib import Path
from typing import Optional, Sequence

from ._step import Option

COMPILER = ["iree-base-compiler", "iree-compiler"]
RUNTIME = ["iree-base-runtime", "iree-runtime"]
BACKEND = Option(str, "llvm-cpu", choices=["llvm-cpu", "vulkan-spirv", "cuda"])


def release(names: Sequence[str]) -> Optional[str]:
    """The series, such as 3.7, of whichever package is installed. None for a bare build folder."""
    for name in names:
        for folder in sys.path:
            for record in Path(folder).glob(name.replace("-", "_") + "-*.dist-info"):
                return ".".join(record.stem.split("-")[1].split(".")[:2])
    return None
