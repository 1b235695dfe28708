"""The process that is one Ray node. Whenever it ends, all below it ends and its files go."""

import ctypes
import json
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from matrix import liveness
from matrix.executor.resources import usable_memory

PR_SET_CHILD_SUBREAPER = 36
NO_AGENTS = [
    *(f"--{agent}_agent_command=sh -c cat" for agent in ("dashboard", "runtime_env")),
    *(f"--{port}_port=1" for port in ("metrics_agent", "metrics_export", "runtime_env_agent")),
    "--dashboard_agent_listen_port=1",
]
"""The agents serve dashboards and `runtime_env`. A raylet insists only that something runs in
their place, and that it need not wait to hear their ports."""
LABEL = "matrix"
"""Marks the nodes whose GPUs Ray knows nothing of."""


def main() -> NoReturn:
    home, brief = Path(sys.argv[1]), json.loads(sys.argv[2])
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    liveness.hold(home / "lifeline")
    # Ray's processes inherit our standard output, and the starter waits for the end of it.
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: _end(home))
    if brief["is_tied"]:
        threading.Thread(target=lambda: (os.read(0, 1), _end(home)), daemon=True).start()
    try:
        with answer:
            try:
                node = _start(home, brief)
            except Exception as error:  # Ray raises plain Exception when a start times out.
                json.dump({"error": str(error)}, answer)
                raise
            json.dump({"address": node.address}, answer)
        vital = {info.process.pid for infos in node.all_processes.values() for info in infos}
        while os.wait()[0] not in vital:
            pass
    finally:
        _end(home)


def _start(home: Path, brief: dict[str, Any]) -> Any:
    """Not `ray start`, whose five further Python processes cost several times the rest."""
    from ray._private import services
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig

    class Lean(Node):  # type: ignore[misc]
        def start_api_server(self, **_: object) -> None:
            """Even with no dashboard, this asks cloud metadata addresses where it is running."""

    def without_agents(command: list[str], *more: object, **options: object) -> object:
        is_raylet = command[0] == services.RAYLET_EXECUTABLE
        return start_process(command + NO_AGENTS * is_raylet, *more, **options)

    start_process, services.start_ray_process = services.start_ray_process, without_agents
    parameters = RayParams(
        node_ip_address=brief["ip"],
        gcs_address=brief["head"],
        gcs_server_port=None if brief["head"] else brief["port"],
        num_cpus=brief["cpu"],
        num_gpus=0,
        memory=usable_memory(),
        # Left to itself, Ray asks a metadata address for Google Cloud's TPUs.
        resources={"TPU": 0},
        labels={LABEL: "node"},
        object_store_memory=256 << 20,
        temp_dir=str(home),
        no_monitor=True,
        include_log_monitor=False,
        resource_isolation_config=ResourceIsolationConfig(enable_resource_isolation=False),
    )
    return Lean(parameters, head=not brief["head"], shutdown_at_exit=False, spawn_reaper=True)


def _end(home: Path) -> NoReturn:
    # Parents come first, so no worker lives to report the end of its stage as a crash.
    while family := [p for p in psutil.Process().children(recursive=True) if _is_alive(p)]:
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)
    shutil.rmtree(home, ignore_errors=True)
    os._exit(0)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    main()
