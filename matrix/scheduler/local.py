"""A Ray of this run's own, which listens on loopback and sends nothing off the machine."""

import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import chdir
from pathlib import Path

from matrix import host
from matrix.errors import InfrastructureError

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Despite its name, this is what keeps every socket on loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    # A stage has its own limit; Ray's monitor would kill whichever worker is newest.
    "RAY_memory_monitor_refresh_ms": "0",
    "no_grpc_proxy": "127.0.0.1,localhost",
}


class LocalRay:
    """Start and stop it from one long-lived thread: Ray's processes die with that thread."""

    def __init__(self, capacity: Mapping[str, float]) -> None:
        self._capacity = dict(capacity)
        self._home: Path | None = None

    def start(self) -> None:
        # Under /tmp whatever TMPDIR says, because the paths of Ray's sockets must be short.
        self._home = Path(tempfile.mkdtemp(prefix="matrix-ray-", dir="/tmp"))
        # Unless its HOME has this file, Ray asks cloud metadata addresses where it is running.
        (self._home / "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(SETTINGS, HOME=str(self._home), RAY_AUTH_TOKEN=secrets.token_hex(32))
        try:
            # Ray puts the current folder on its workers' path, where a user's file could shadow us.
            with chdir(self._home):
                self._init(self._home)
        except Exception as error:  # Ray raises plain Exception when a start times out.
            raise InfrastructureError(f"Ray did not start: {error}") from error
        finally:
            del os.environ["HOME"]
            os.environ.update({k: v for k, v in host.VARIABLES.items() if k == "HOME"})

    def stop(self) -> None:
        if self._home:
            import ray

            ray.shutdown()

    def remove_files(self) -> None:
        if self._home:
            shutil.rmtree(self._home, ignore_errors=True)

    def _init(self, home: Path) -> None:
        import ray

        resources = dict(self._capacity)
        ray.init(
            address="local",
            num_cpus=int(resources.pop("cpu")),
            num_gpus=int(resources.pop("gpu", 0)),
            _memory=int(resources.pop("memory")),
            # Left to itself, Ray asks a metadata address for Google Cloud's TPUs.
            resources={**resources, "TPU": 0},
            object_store_memory=256 << 20,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _node_ip_address="127.0.0.1",
            _temp_dir=str(home),
        )
