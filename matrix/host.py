"""The host that this process runs on: its variables, its programs and the files we ship."""

import logging
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from matrix.errors import InfrastructureError

logger = logging.getLogger(__name__)
VARIABLES = dict(os.environ)
"""The variables as the user set them. Starting Ray changes `os.environ`."""
DIE_WITH_PARENT = ("setpriv", "--pdeathsig=KILL") if shutil.which("setpriv") else ()
"""Before a command, this makes it die with us, so that it cannot write under a later run."""
VECTOR_FLAGS = ("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_fp16", "amx_tile")
_calls: set[subprocess.Popen[str]] = set()


def call(
    command: Sequence[str | Path],
    *,
    variables: Mapping[str, str] = VARIABLES,
    timeout: float | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run a program to its end and capture its output. `end_calls` can interrupt it."""
    logger.debug("calling %s", shlex.join(map(str, command)))
    try:
        process = subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="surrogateescape",
        )
    except OSError as error:
        raise InfrastructureError(f"cannot run {command[0]}: {error.strerror}.") from error
    _calls.add(process)
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.kill()  # With no wait: one that hangs in a driver may never end.
        raise InfrastructureError(f"{command[0]} gave no answer in {timeout} s.") from None
    _calls.discard(process)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def end_calls() -> None:
    """End the programs that an interrupted run was still waiting for."""
    for process in list(_calls):
        process.kill()


@cache
def cpu_model() -> str:
    """The processor's name, with the vector extensions by which runtimes choose their kernels."""
    with Path("/proc/cpuinfo").open(errors="replace") as file:
        facts = dict(re.findall(r"^(model name|flags)\s*: (.*)", file.read(1 << 14), re.M))
    extensions = [flag for flag in VECTOR_FLAGS if flag in facts.get("flags", "").split()]
    name = " ".join(facts.get("model name", os.uname().machine).split())
    return name + f" ({', '.join(extensions)})" * bool(extensions)


def shipped(folder: str) -> Path:
    """The path of `jobs` or `images`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return (package / "shipped" if (package / "shipped").is_dir() else package.parent) / folder


def redact(text: str) -> str:
    """The text without the credentials of any URL in it. An ssh user is no secret."""
    return re.sub(r"(?<=://)(?<!ssh://)[^/\s]+@", "", text)
