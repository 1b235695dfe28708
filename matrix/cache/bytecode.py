"""Gives an environment its bytecode, compiling each distinct source file once for all of them.

A read-only environment cannot cache bytecode, and without it importing TensorFlow takes several
times as long. The environment's own interpreter runs this file, so it must work on Python 3.6.
It compiles packages' code and runs none.
"""

import hashlib
import os
import py_compile
import sys
import warnings
from contextlib import suppress
from importlib.util import MAGIC_NUMBER, cache_from_source
from pathlib import Path
from typing import Any, Dict


def main() -> None:
    environment, store = Path(sys.argv[1]), Path(sys.argv[2])
    warnings.simplefilter("ignore")
    for source in environment.glob("lib/*/site-packages/**/*.py"):
        if "tests" not in source.relative_to(environment).parts:
            # Wheels hold templates and Python 2 files; one without bytecode still imports.
            with suppress(py_compile.PyCompileError, OSError):
                share(source, store)


def share(source: Path, store: Path) -> None:
    key = hashlib.sha256(MAGIC_NUMBER + source.read_bytes())
    options: Dict[str, Any] = {}
    if hasattr(py_compile, "PycInvalidationMode"):
        options["invalidation_mode"] = py_compile.PycInvalidationMode.CHECKED_HASH
    else:
        key.update(str(source.stat().st_mtime).encode())
    compiled = store / key.hexdigest()[:2] / key.hexdigest()[2:32]
    if not compiled.exists():
        py_compile.compile(str(source), str(compiled), doraise=True, **options)
    target = Path(cache_from_source(str(source)))
    target.parent.mkdir(exist_ok=True)
    os.link(compiled, target)


if __name__ == "__main__":
    main()
