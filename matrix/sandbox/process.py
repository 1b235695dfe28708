"""The process sandbox: a container's limits and folders, but the host's system and network."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from matrix.errors import InfrastructureError, Unplaceable
from matrix.sandbox import images
from matrix.sandbox.launch import SUPERVISOR, Ending, HostCommand, Launch

# Not the user's PATH: a `pytest` found there would test the user's own environment.
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_idle: list[subprocess.Popen[str]] = []


@dataclass(frozen=True)
class ProcessSandbox:
    """The `Sandbox` that runs each command as a plain process under the supervisor."""

    liveness_file: Path
    kind: ClassVar[str] = "process"
    is_container: ClassVar[bool] = False

    @staticmethod
    def why_unusable() -> str | None:
        return None

    @contextmanager
    def interactive(self, launch: Launch, *, tty: bool) -> Iterator[HostCommand]:
        config = launch.write_config(liveness_file=self.liveness_file, contained=False)
        command = [sys.executable, "-I", "-S", str(SUPERVISOR), str(config), "--enter"]
        yield command, {"PATH": SYSTEM_PATH}

    def identify(self, image: str) -> str:
        # The host stands in for a base, but not for an image whose very contents are in question.
        if image not in images.BASES:
            raise Unplaceable(f"the image {image} needs Docker, and this run uses plain processes.")
        return "host"

    def provide(self, image: str) -> None:
        """Nothing to build: the host's own system is all there is."""

    def run(self, launch: Launch) -> Ending:
        config = launch.write_config(liveness_file=self.liveness_file, contained=False)
        with launch.hold_liveness_file():
            said = _supervise(config)
        if ending := launch.ending():
            return ending
        raise InfrastructureError(f"the supervisor ended without a result. {said}".strip())

    def clean_up(self, liveness_file: Path) -> bool:
        """Nothing to remove: each supervisor clears up once the liveness file is free."""
        return True


def _supervise(config: Path) -> str:
    """Have an idle or new supervisor server run a command. Each ends when this process does."""
    try:
        server = _idle.pop()
    except IndexError:
        server = subprocess.Popen(
            [sys.executable, "-I", "-S", SUPERVISOR],
            env={"PATH": SYSTEM_PATH},
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # It must outlive a killed worker, to end the stage.
        )
    assert server.stdin and server.stdout, "it was started with pipes"
    print(json.dumps(str(config)), file=server.stdin, flush=True)
    if said := server.stdout.readline():
        _idle.append(server)
    return said
