"""Compile a program with Nuitka, run it, and compare what it prints with the interpreter."""

import ast
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from typing import List, NamedTuple

from ._children import call, end_unless_zero
from ._step import (
    Option,
    Package,
    Step,
    fail,
    mismatch,
    options,
    output,
    record,
    record_size,
    skip,
    timed,
    unplaceable,
)

STEP = Step(
    packages=[Package(["nuitka"])],
    options={
        "program": Option(Path, required=True),
        "mode": Option(str, "plain", choices=["module", "plain", "standalone"]),
        "args": Option(str, ""),
        "flags": Option(str, ""),
    },
    images={"": "compilers"},
)
MODE_FLAGS = {"module": ["--module"], "plain": [], "standalone": ["--standalone"]}
IMPORT_AND_CALL = """
import importlib, sys
sys.path[:0] = {folders!r}
module = importlib.import_module({name!r})
if hasattr(module, "main"):
    sys.exit(module.main())
"""


class ProgramRun(NamedTuple):
    """How one run of the program ended, what it printed and how long it took."""

    code: int
    printed: bytes
    milliseconds: float


def main() -> None:
    settings = options()
    program, mode, args = Path(settings.program), settings.mode, shlex.split(settings.args)
    _require_tools(mode)
    if mode == "module" and _runs_only_as_script(program):
        skip(f"importing {program.name} would not run it: as a module it needs a function main()")
    interpreted = _importer(program) if mode == "module" else [sys.executable, str(program)]
    expected = _run(interpreted + args)
    if expected.code != 0:
        skip(f"{program.name} fails in the interpreter too, with status {expected.code}")
    record(interpreter_ms=expected.milliseconds)

    artefact = _compile(program, mode, shlex.split(settings.flags))
    actual = _run(_command(program, mode, artefact) + args)
    print(actual.printed.decode("ascii", "backslashreplace"), end="")
    end_unless_zero(actual.code)
    record(latency_ms=actual.milliseconds)
    output("stdout.txt").write_bytes(actual.printed)
    if actual.printed != expected.printed:
        if _run(interpreted + args).printed != expected.printed:
            skip(f"{program.name} prints something else each time, in the interpreter too")
        mismatch(_first_difference(actual.printed, expected.printed))


def _require_tools(mode: str) -> None:
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        unplaceable("Nuitka needs a C compiler: install gcc, or use --sandbox docker")
    if mode == "standalone" and not shutil.which("patchelf"):
        unplaceable("a standalone program needs patchelf: install it, or use --sandbox docker")
    if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
        unplaceable("this interpreter has no Python.h: install its headers, or give --python X.Y")
    folders = [Path(sys.base_prefix, "lib"), *map(sysconfig.get_config_var, ("LIBDIR", "LIBPL"))]
    if mode != "module" and not any(any(Path(f).glob("libpython*")) for f in folders if f):
        # conda-forge's 3.15 comes without it.
        unplaceable("this interpreter has no libpython to link with: give --python 3.14 or older")


def _runs_only_as_script(program: Path) -> bool:
    """Whether it has an `if __name__ == "__main__"` with no `main` to call instead."""
    try:
        statements = ast.parse(program.read_bytes()).body
    except SyntaxError:
        return False  # The interpreter's own run reports it.
    tests = [ast.dump(each.test) for each in statements if isinstance(each, ast.If)]
    functions = [each.name for each in statements if isinstance(each, ast.FunctionDef)]
    return any("'__main__'" in test for test in tests) and "main" not in functions


def _compile(program: Path, mode: str, flags: List[str]) -> Path:
    nuitka = [sys.executable, "-m", "nuitka"]
    folder = output("compiled")
    own_flags = [*MODE_FLAGS[mode], "--remove-output", f"--output-dir={folder}"]
    # conda-forge's interpreters claim a static libpython that they lack. Old releases do not ask.
    if b"--static-libpython" in subprocess.run([*nuitka, "--help"], stdout=subprocess.PIPE).stdout:
        own_flags.append("--static-libpython=no")
    if mode == "standalone":
        # Older releases bundle libpython only if ldd finds it, and look beside the environment's
        # interpreter, where it is not. The binary itself must run without this help.
        nuitka = ["env", "LD_LIBRARY_PATH=" + str(Path(sys.base_prefix, "lib")), *nuitka]
    with timed("compile_seconds"):
        call([*nuitka, *own_flags, *flags, program])
    patterns = {"module": ["*.so"], "plain": ["*.bin", "*.exe"], "standalone": ["*.dist"]}[mode]
    artefact = _first(folder, patterns)
    record_size(artefact)
    return artefact


def _command(program: Path, mode: str, artefact: Path) -> List[str]:
    if mode == "module":
        return _importer(program, artefact.parent)
    if mode == "plain":
        return [str(artefact)]
    return [str(_first(artefact, ["*.bin", "*.exe", program.stem]))]


def _first(folder: Path, patterns: List[str]) -> Path:
    found = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    if not found:
        fail("Nuitka exited 0, but wrote no " + " or ".join(patterns))
    return found[0]


def _importer(program: Path, *first: Path) -> List[str]:
    folders = [str(folder) for folder in (*first, program.parent)]
    return [sys.executable, "-c", IMPORT_AND_CALL.format(folders=folders, name=program.stem)]


def _run(command: List[str]) -> ProgramRun:
    # A fixed seed, so that sets print in the same order on both sides.
    variables = {"PYTHONHASHSEED": "0", **os.environ}
    start = time.perf_counter()
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=variables)
    return ProgramRun(done.returncode, done.stdout, 1000 * (time.perf_counter() - start))


def _first_difference(actual: bytes, expected: bytes) -> str:
    lines = [text.decode(errors="replace").splitlines(True) for text in (actual, expected)]
    for got, want in itertools.zip_longest(*lines, fillvalue=""):
        if got != want:
            return f"the compiled program printed {got!r} where the interpreter printed {want!r}"
    return "the compiled program printed other bytes than the interpreter"


if __name__ == "__main__":
    main()
