"""The process that runs one Ray node. When it ends, all below it ends and its files go."""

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
from matrix.executor import ray_internals
from matrix.executor.resources import usable_memory

PR_SET_CHILD_SUBREAPER = 36
LABEL = "matrix"
"""Marks the nodes whose GPUs Ray knows nothing of."""


def main() -> NoReturn:
    """Start the node, print its cluster's address as JSON, and wait until a part of it dies."""
    temp_dir, config = Path(sys.argv[1]), json.loads(sys.argv[2])
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    liveness.hold(temp_dir / "lifeline")
    # Ray's processes inherit our standard output, and the starter waits for the end of it.
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: _shut_down(temp_dir))
    if config["ends_with_parent"]:
        threading.Thread(target=lambda: (os.read(0, 1), _shut_down(temp_dir)), daemon=True).start()
    try:
        with answer:
            try:
                address, vital = _start(temp_dir, config)
            except Exception as error:  # Ray raises plain Exception when a start times out.
                json.dump({"error": str(error)}, answer)
                raise
            json.dump({"address": address}, answer)
        while os.wait()[0] not in vital:
            pass
    finally:
        _shut_down(temp_dir)


def _start(temp_dir: Path, config: dict[str, Any]) -> tuple[str, set[int]]:
    return ray_internals.start_node(
        node_ip_address=config["ip"],
        gcs_address=config["head"],
        gcs_server_port=None if config["head"] else config["port"],
        num_cpus=config["cpu"],
        num_gpus=0,
        memory=usable_memory(),
        # Left to itself, Ray asks a metadata address for Google Cloud's TPUs.
        resources={"TPU": 0},
        labels={LABEL: "node"},
        object_store_memory=256 << 20,
        temp_dir=str(temp_dir),
        no_monitor=True,
        include_log_monitor=False,
    )


def _shut_down(temp_dir: Path) -> NoReturn:
    # Parents come first, so no worker lives to report the end of its stage as a crash.
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)
        # A process has gone only once it is reaped: until then its other threads may hold a port.
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    shutil.rmtree(temp_dir, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
