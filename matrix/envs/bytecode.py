"""Gives an environment its bytecode, compiling each distinct source file once for all of them.

A read-only environment cannot cache bytecode, and without it importing TensorFlow takes several
times as long. The environment's own interpreter runs this file, so it must work on Python 3.6.
It compiles packages' code and runs none.
"""

import os
import py_compile
import random
import re
import struct
import sys
import warnings
from base64 import urlsafe_b64encode
from contextlib import suppress
from glob import escape, glob
from hashlib import sha256
from importlib.util import MAGIC_NUMBER
from typing import Any, Dict

OPTIONS: Dict[str, Any] = {}
if hasattr(py_compile, "PycInvalidationMode"):
    OPTIONS["invalidation_mode"] = py_compile.PycInvalidationMode.CHECKED_HASH


def main() -> None:
    environment, store = sys.argv[1:]
    warnings.simplefilter("ignore")
    hashes, folders = recorded_hashes(environment), []
    for parent, inner, files in os.walk(f"{environment}/lib"):
        inner[:] = [name for name in inner if name not in ("tests", "include")]
        folders.append((parent, [name[:-3] for name in files if name.endswith(".py")]))
    # Or two environments that are built at once would compile the same files in step.
    random.shuffle(folders)
    for parent, modules in folders:
        if modules:
            os.makedirs(f"{parent}/__pycache__", exist_ok=True)
            shipped = set(os.listdir(f"{parent}/__pycache__"))
        for module in modules:
            source = f"{parent}/{module}.py"
            target = f"{parent}/__pycache__/{module}.{sys.implementation.cache_tag}.pyc"
            if os.path.basename(target) in shipped:
                if is_current(target, source):
                    continue
                os.unlink(target)
            # Wheels hold templates and Python 2 files; one without bytecode still imports.
            with suppress(py_compile.PyCompileError, FileExistsError, FileNotFoundError):
                known = source in hashes and stored_path(store, source, hashes[source])
                os.link(known if known and is_whole(known) else compiled(store, source), target)


def is_current(bytecode: str, source: str) -> bool:
    """Whether Python would use the bytecode that a package came with. Much of conda's is stale."""
    with suppress(OSError), open(bytecode, "rb") as file:
        header, about = file.read(16), os.stat(source)
        if OPTIONS and header[4:8] != bytes(4):  # It is checked by its source's hash.
            return True
        stamp = struct.pack("<II", int(about.st_mtime) & 0xFFFFFFFF, about.st_size & 0xFFFFFFFF)
        return header.startswith(MAGIC_NUMBER + bytes(4 * bool(OPTIONS)) + stamp)
    return False


def recorded_hashes(environment: str) -> Dict[str, str]:
    """The hashes that the wheels' RECORD files give their sources, which saves reading them.

    A wrong hash does no harm: nothing is stored under it, and Python checks bytecode on import.
    """
    hashes = {}
    for record in glob(f"{escape(environment)}/lib/*/site-packages/*.dist-info/RECORD"):
        packages = os.path.dirname(os.path.dirname(record))
        with suppress(OSError), open(record, encoding="utf-8", errors="replace") as file:
            for path, found in re.findall(r"^(.+\.py),sha256=([\w-]{43}),", file.read(), re.M):
                hashes[f"{packages}/{path}"] = found
    return hashes


def compiled(store: str, source: str) -> str:
    with open(source, "rb") as file:
        path = stored_path(store, source, urlsafe_b64encode(sha256(file.read()).digest()).decode())
    if not is_whole(path):
        new = f"{path}.{os.getpid()}.new"
        py_compile.compile(source, new, doraise=True, **OPTIONS)
        size = os.path.getsize(new)
        os.utime(new, (size, size))
        os.replace(new, path)
    return path


def is_whole(path: str) -> bool:
    """Whether a stored file is intact. Its time is set to its size, so that any damage shows."""
    with suppress(FileNotFoundError):
        about = os.stat(path)
        return about.st_mtime == about.st_size > 0
    return False


def stored_path(store: str, source: str, content: str) -> str:
    """Where a source's bytecode is stored. Python 3.6 ties it to the source's time as well."""
    time = "" if OPTIONS else os.path.getmtime(source)
    return f"{store}/{MAGIC_NUMBER.hex()}/{content[0]}/{content[1:32]}{time}"


if __name__ == "__main__":
    main()
