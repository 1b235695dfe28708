"""Finds the Pythons that are on this machine already, for when none can be fetched."""

import re
import sys
from pathlib import Path

from matrix import host

NAME = re.compile(r"python3(\.\d+)?")


def executables() -> list[Path]:
    """Those on PATH, matrix's own, and those that uv and pyenv have installed, in that order."""
    given, home = host.VARIABLES, Path(host.VARIABLES.get("HOME") or Path.home())
    data = Path(given.get("XDG_DATA_HOME") or home / ".local/share")
    managed = (
        Path(given.get("UV_PYTHON_INSTALL_DIR") or data / "uv/python"),
        Path(given.get("PYENV_ROOT") or home / ".pyenv") / "versions",
    )
    folders = [
        # A shim is slow to start, and stands for one of the versions below.
        *(Path(p) for p in given.get("PATH", "").split(":") if p[:1] == "/" and "shims" not in p),
        Path(sys.base_prefix, "bin"),
        *(folder for top in managed for folder in sorted(top.glob("*/bin"), reverse=True)),
    ]
    found = (path for folder in folders for path in sorted(folder.glob("python3*")))
    return list(dict.fromkeys(path.resolve() for path in found if NAME.fullmatch(path.name)))
