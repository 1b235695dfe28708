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
from matrix.executor import ray_internals
from matrix.executor.resources import usable_memory

PR_SET_CHILD_SUBREAPER = 36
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
                address, vital = _start(home, brief)
            except Exception as error:  # Ray raises plain Exception when a start times out.
                json.dump({"error": str(error)}, answer)
                raise
            json.dump({"address": address}, answer)
        while os.wait()[0] not in vital:
            pass
    finally:
        _end(home)


def _start(home: Path, brief: dict[str, Any]) -> tuple[str, set[int]]:
    return ray_internals.start_node(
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
    )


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
