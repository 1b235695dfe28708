"""Which sandbox a run uses, and the lifeline that ties its stages to the driver."""

import fcntl
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from matrix.errors import InfrastructureError
from matrix.sandbox.launch import Sandbox
from matrix.sandbox.process import ProcessSandbox


@contextmanager
def open_sandbox(kind: str, folder: Path, notice: Callable[[str], None]) -> Iterator[Sandbox]:
    """The sandbox of one run. Nothing that it launched outlives the block, or the driver."""
    lifeline = folder / secrets.token_hex(8)
    sandbox = _choose(kind, lifeline, notice)
    try:
        with lifeline.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield sandbox
    finally:
        lifeline.unlink(missing_ok=True)
        sandbox.clear_up()


def _choose(kind: str, lifeline: Path, notice: Callable[[str], None]) -> Sandbox:
    if kind == "process":
        notice("Stages run as plain processes, which cannot be cut off from the network.")
        return ProcessSandbox(lifeline)
    from matrix.sandbox.docker import DockerSandbox, engine_answers

    if engine_answers():
        return DockerSandbox(lifeline)
    if kind == "docker":
        raise InfrastructureError("no Docker engine answers. Start one, or use --sandbox process.")
    notice(
        "No Docker engine answers, so stages run as plain processes, "
        "which cannot be cut off from the network."
    )
    return ProcessSandbox(lifeline)
