"""Which sandbox a run uses, and the lifeline that ties its stages to the driver."""

import fcntl
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from matrix.errors import InfrastructureError
from matrix.sandbox.launch import Sandbox
from matrix.sandbox.process import ProcessSandbox


@contextmanager
def open_sandbox(kind: str, folder: Path, notice: Callable[[str], None]) -> Iterator[Sandbox]:
    """The sandbox of one run. Nothing that it launched outlives the block, or the driver."""
    lifeline = folder / secrets.token_hex(8)
    sandbox = _choose(kind, lifeline, notice)
    _clear_up_after_the_dead(sandbox, folder)
    try:
        with lifeline.with_suffix(".new").open("w") as file:
            # Locked before it has its name, or another run could take it for a dead one's.
            fcntl.flock(file, fcntl.LOCK_EX)
            Path(file.name).rename(lifeline)
            yield sandbox
    finally:
        sandbox.clear_up(lifeline)
        lifeline.unlink(missing_ok=True)


def _clear_up_after_the_dead(sandbox: Sandbox, folder: Path) -> None:
    """A killed driver's stages end by themselves, but their containers stay until removed."""
    for lifeline in folder.iterdir() if sandbox.kind == "docker" else ():
        if not lifeline.suffix:
            with suppress(BlockingIOError, FileNotFoundError), lifeline.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                sandbox.clear_up(lifeline)
                lifeline.unlink()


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
