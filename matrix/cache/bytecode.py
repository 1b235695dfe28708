"""Gives an environment its bytecode, compiling each distinct source file once for all of them.

A read-only environment cannot cache bytecode, and without it importing TensorFlow takes several
times as long. The environment's own interpreter runs this file, so it must work on Python 3.6.
It compiles packages' code and runs none.
"""

import hashlib
import os
import py_compile
import random
import sys
import warnings
from contextlib import suppress
from importlib.util import MAGIC_NUMBER, cache_from_source
from typing import Any, Dict


def main() -> None:
    environment, store = sys.argv[1:]
    warnings.simplefilter("ignore")
    folders = []
    for parent, inner, files in os.walk(os.path.join(environment, "lib")):
        inner[:] = [name for name in inner if name != "tests"]
        folders.append((parent, [name for name in files if name.endswith(".py")]))
    # Or two environments that are built at once would compile the same files in step.
    random.shuffle(folders)
    for parent, sources in folders:
        if sources:
            os.makedirs(os.path.join(parent, "__pycache__"), exist_ok=True)
        for name in sources:
            # Wheels hold templates and Python 2 files; one without bytecode still imports.
            with suppress(py_compile.PyCompileError, FileExistsError, FileNotFoundError):
                share(os.path.join(parent, name), store)


def share(source: str, store: str) -> None:
    with open(source, "rb") as file:
        key = hashlib.sha256(MAGIC_NUMBER + file.read())
    options: Dict[str, Any] = {}
    if hasattr(py_compile, "PycInvalidationMode"):
        options["invalidation_mode"] = py_compile.PycInvalidationMode.CHECKED_HASH
    else:
        key.update(str(os.path.getmtime(source)).encode())
    compiled = os.path.join(store, key.hexdigest()[:2], key.hexdigest()[2:32])
    if not os.path.exists(compiled):
        py_compile.compile(source, compiled, doraise=True, **options)
    os.link(compiled, cache_from_source(source))


if __name__ == "__main__":
    main()
