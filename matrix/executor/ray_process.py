"""Starts a Ray node in a process of its own, with the variables and the token that Ray reads."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from matrix import host, liveness
from matrix.errors import InfrastructureError

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    # A stage has its own limit; Ray's monitor would kill whichever worker is newest.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_grpc_enable_http_proxy": "0",
    "RAY_worker_niceness": "0",
    # Despite its name, this makes Ray keep to the address that it is given, such as loopback.
    # Otherwise it finds one itself, by opening a socket towards Google.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
# Whatever TMPDIR says, because the paths of Ray's sockets must be short.
TEMP_ROOT, PREFIX = Path("/tmp"), "matrix-ray-"


def ray_variables(token: str | None) -> dict[str, str]:
    """The environment variables for Ray, which must be set before it is imported."""
    return {
        **SETTINGS,
        "RAY_AUTH_MODE": "token" if token else "disabled",
        **({"RAY_AUTH_TOKEN": token} if token else {}),
    }


@cache
def private_token() -> str:
    """The token for this process's local Ray. It is cached: Ray reads it only once."""
    return secrets.token_hex(32)


def token_file() -> Path:
    """The file in which Ray's own tools keep a cluster's token."""
    return Path(host.VARIABLES.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()


def cluster_token() -> str | None:
    """The user's cluster token, if any, from where Ray's own tools take it."""
    saved = token_file().read_text() if token_file().is_file() else ""
    return (host.VARIABLES.get("RAY_AUTH_TOKEN") or saved).strip() or None


def make_cluster_token() -> str:
    """Make a new token, and save it where only this user can read it."""
    token_file().parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(token_file(), os.O_CREAT | os.O_WRONLY | os.O_TRUNC, 0o600)
    with os.fdopen(descriptor, "w") as file:
        file.write(token := secrets.token_hex(32))
    return token


class RayProcess:
    """A `ray_daemon` process, whose node is a head unless it is given a `head` to join."""

    def __init__(
        self,
        *,
        ip: str,
        cpu: int,
        token: str | None,
        head: str | None = None,
        port: int = 0,
        ends_with_parent: bool = True,
    ) -> None:
        _clean_up_after_dead_runs()
        self.temp_dir = Path(tempfile.mkdtemp(prefix=PREFIX, dir=TEMP_ROOT))
        config = {"ip": ip, "cpu": cpu, "head": head, "port": port}
        config["ends_with_parent"] = ends_with_parent
        command = [sys.executable, "-Pm", "matrix.executor.ray_daemon"]
        with (self.temp_dir / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*command, self.temp_dir, json.dumps(config)],
                env=host.VARIABLES | ray_variables(token),
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )

    def address(self) -> str:
        """Wait until the node is up, and return its cluster's address."""
        assert self.process.stdout, "it was started with a pipe"
        answer = json.loads(self.process.stdout.read() or "{}")
        if "address" not in answer:
            raise InfrastructureError(f"Ray did not start. {answer.get('error', '')}".strip())
        return str(answer["address"])

    def stop(self) -> None:
        """End a node that `ends_with_parent`, and wait until it has gone."""
        assert self.process.stdin, "it was started with a pipe"
        self.process.stdin.close()
        self.process.wait()


def _clean_up_after_dead_runs() -> None:
    for liveness_file in TEMP_ROOT.glob(f"{PREFIX}*/lifeline"):
        with suppress(OSError):
            if liveness_file.stat().st_uid == os.getuid() and not liveness.is_held(liveness_file):
                shutil.rmtree(liveness_file.parent)
