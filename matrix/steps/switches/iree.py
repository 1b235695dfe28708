"""IREE's switches: flags of `iree-compile`, added wherever Python starts that program."""

import functools
import os
import re
import subprocess
import sys
from typing import Any, Dict, List, Sequence

from ._switch import (
    LEVEL,
    OPTION,
    PASS,
    REQUEST,
    Switch,
    Tool,
    applied,
    is_discovering,
    offer,
    unless_unsupported,
    wanted,
)

NAME = "iree"
OPTIMIZATION, PASS_LIMIT = "--iree-opt-level", "--opt-bisect-limit"
LEVELS = ("O0", "O1", "O2", "O3")
FLAG = re.compile(r"--iree-(opt|global-opt|dispatch-creation|flow|scheduling|llvmcpu|input)-.*")
CHANGES_THE_RESULT = re.compile(
    r"link|debug|list|instrument|fail-on|experimental|strip|warn|precision|f32-to-f16"
)
"""These are no optimisations, or give a program that does something else."""
LIST_FLAGS = "from iree.compiler.api import Session; print(*Session().get_flags(), sep='\\n')"


def _patch(module: Any) -> None:
    start = module.Popen.__init__

    @functools.wraps(start)
    def __init__(self: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        # Only the binary: the script of the same name is Python, and comes here to start it.
        is_list = isinstance(args, (list, tuple)) and len(args) > 1
        if is_list and str(args[0]).endswith("_mlir_libs/iree-compile"):
            args = _with_switches([os.fsdecode(word) for word in args])
        start(self, args, *more, **kwargs)

    module.Popen.__init__ = __init__


def _with_switches(command: List[str]) -> List[str]:
    if is_discovering() and "--help-hidden" not in command:
        with unless_unsupported(NAME):
            _discover(command)
    for switch in wanted(NAME):
        command = [word for word in command if word.partition("=")[0] != switch.name]
        command += _words(switch)
        applied(switch)
    return command


def _words(switch: Switch) -> List[str]:
    quiet = ["--opt-bisect-verbose=false"] * (switch.name == PASS_LIMIT)
    return [f"{switch.name}={switch.value}", *quiet]


def _discover(command: List[str]) -> None:
    flags = _values([*_output(sys.executable, "-c", LIST_FLAGS).splitlines(), *command])
    for name, value in sorted(flags.items()):
        is_flag = value in ("true", "false") and FLAG.fullmatch(name)
        if is_flag and not CHANGES_THE_RESULT.search(name):
            turns_off = (value == "true") != ("disable" in name)
            other = "false" if value == "true" else "true"
            offer(Switch(NAME, name, other), PASS if turns_off else OPTION)
    usage = _output(command[0], "--help-hidden")
    for level in LEVELS if OPTIMIZATION + "=" in usage else ():
        if level != flags.get(OPTIMIZATION, LEVELS[0]):
            offer(Switch(NAME, OPTIMIZATION, level), LEVEL)
    # The limit counts LLVM's passes, which only that back end has.
    if "--opt-bisect-verbose" in usage and any("llvm-cpu" in word for word in command):
        offer(Switch(NAME, PASS_LIMIT, "0"), LEVEL)


def _values(words: Sequence[str]) -> Dict[str, str]:
    parts = (word.partition("=") for word in words if word.startswith("--"))
    return {name: value if equals else "true" for name, equals, value in parts}


@functools.lru_cache(maxsize=None)
def _output(*command: str) -> str:
    variables = {**os.environ, REQUEST: ""}
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=variables)
    return done.stdout.decode(errors="replace")


def _snippet(switches: Sequence[Switch]) -> str:
    return " ".join(["iree-compile ...", *(word for s in switches for word in _words(s))])


TOOL = Tool(
    name=NAME,
    packages=["iree-base-compiler", "iree-compiler"],
    snippet=_snippet,
    after_import={"subprocess": _patch},
)
