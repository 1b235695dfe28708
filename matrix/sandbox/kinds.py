"""Chooses and opens a run's sandbox, with the liveness file that ties its stages to the run."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from matrix import liveness
from matrix.errors import InfrastructureError

if TYPE_CHECKING:
    from matrix.sandbox.launch import Sandbox

SANDBOXES = {
    "docker": "matrix.sandbox.docker:DockerSandbox",
    "process": "matrix.sandbox.process:ProcessSandbox",
}
"""Each kind's class, the best first. Only the one that is used is imported."""


@contextmanager
def open_sandbox(kind: str, folder: Path, notice: Callable[[str], None]) -> Iterator["Sandbox"]:
    """Open the sandbox of one run. Nothing that it launched outlives the block, or the driver."""
    make = _choose(kind, notice)
    liveness_file = folder / f"{make.kind}-{secrets.token_hex(8)}"
    sandbox = make(liveness_file)
    # A killed driver's stages end by themselves, but their containers stay until removed.
    for old in liveness.within(folder):
        if old.name.startswith(make.kind) and not liveness.is_held(old) and sandbox.clean_up(old):
            old.unlink(missing_ok=True)
    descriptor = liveness.hold(liveness_file)
    try:
        yield sandbox
    finally:
        os.close(descriptor)
        if sandbox.clean_up(liveness_file):
            liveness_file.unlink(missing_ok=True)


def sandbox_class(kind: str) -> "type[Sandbox]":
    """The class of one of `SANDBOXES`."""
    found: type[Sandbox] = resolve_name(SANDBOXES[kind])
    return found


def _choose(kind: str, notice: Callable[[str], None]) -> "type[Sandbox]":
    """The class of this kind, or for `auto` of the first kind that this node can use."""
    lacks = []
    for chosen in map(sandbox_class, SANDBOXES if kind == "auto" else [kind]):
        if reason := chosen.why_unusable():
            lacks.append(reason)
            continue
        if not chosen.is_container:
            said = ", so ".join([*lacks, "stages run as plain processes"])
            notice(f"{said[0].upper()}{said[1:]}, which cannot be cut off from the network.")
        return chosen
    raise InfrastructureError(f"{lacks[0]}. Start one, or use --sandbox process.")
