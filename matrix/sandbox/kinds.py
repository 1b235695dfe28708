"""Which sandbox a run uses, and the lifeline that ties its stages to the driver."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from matrix import liveness
from matrix.errors import InfrastructureError
from matrix.sandbox.launch import Sandbox
from matrix.sandbox.process import ProcessSandbox

if TYPE_CHECKING:
    from matrix.sandbox.docker import DockerSandbox


@contextmanager
def open_sandbox(kind: str, folder: Path, notice: Callable[[str], None]) -> Iterator[Sandbox]:
    """The sandbox of one run. Nothing that it launched outlives the block, or the driver."""
    make = _choose(kind, notice)
    liveness_file = folder / f"{make.kind}-{secrets.token_hex(8)}"
    sandbox = make(liveness_file)
    _clean_up_after_dead_runs(sandbox, folder)
    descriptor = liveness.hold(liveness_file)
    try:
        yield sandbox
    finally:
        os.close(descriptor)
        if sandbox.clean_up(liveness_file):
            liveness_file.unlink(missing_ok=True)


def _clean_up_after_dead_runs(sandbox: Sandbox, folder: Path) -> None:
    """A killed driver's stages end by themselves, but their containers stay until removed."""
    for liveness_file in liveness.within(folder):
        is_ours = liveness_file.name.startswith(sandbox.kind)
        if is_ours and not liveness.is_held(liveness_file) and sandbox.clean_up(liveness_file):
            liveness_file.unlink(missing_ok=True)


def _choose(kind: str, notice: Callable[[str], None]) -> "type[DockerSandbox | ProcessSandbox]":
    if kind == "process":
        notice("Stages run as plain processes, which cannot be cut off from the network.")
        return ProcessSandbox
    from matrix.sandbox.docker import DockerSandbox, engine_answers

    if engine_answers():
        return DockerSandbox
    if kind == "docker":
        raise InfrastructureError("no Docker engine answers. Start one, or use --sandbox process.")
    notice(
        "No Docker engine answers, so stages run as plain processes, "
        "which cannot be cut off from the network."
    )
    return ProcessSandbox
