"""Starts a Ray node on this machine."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from matrix import host, lifelines
from matrix.errors import InfrastructureError
from matrix.scheduler import settings

# Whatever TMPDIR says, because the paths of Ray's sockets must be short.
HOMES, PREFIX = Path("/tmp"), "matrix-ray-"


class Daemon:
    def __init__(
        self,
        *,
        ip: str,
        cpu: int,
        token: str | None,
        head: str | None = None,
        port: int = 0,
        is_tied: bool = True,
    ) -> None:
        """A head, unless it is given one to join. If tied, it ends when this process does."""
        _clear_up_after_the_dead()
        self.home = Path(tempfile.mkdtemp(prefix=PREFIX, dir=HOMES))
        brief = {"ip": ip, "cpu": cpu, "head": head, "port": port, "is_tied": is_tied}
        with (self.home / "log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-Pm", "matrix.scheduler.daemon", self.home, json.dumps(brief)],
                env=host.VARIABLES | settings.variables(token),
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )

    def address(self) -> str:
        """The cluster's, once this node is up."""
        assert self.process.stdout, "it was started with a pipe"
        answer = json.loads(self.process.stdout.read() or "{}")
        if "address" not in answer:
            raise InfrastructureError(f"Ray did not start. {answer.get('error', '')}".strip())
        return str(answer["address"])

    def stop(self) -> None:
        assert self.process.stdin, "it was started with a pipe"
        self.process.stdin.close()
        self.process.wait()


def _clear_up_after_the_dead() -> None:
    for lifeline in HOMES.glob(f"{PREFIX}*/lifeline"):
        with suppress(OSError):
            if lifeline.stat().st_uid == os.getuid() and not lifelines.is_held(lifeline):
                shutil.rmtree(lifeline.parent)
