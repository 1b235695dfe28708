"""Containers: the calling user, no network, no capabilities, a read-only root and limits."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import docker
import requests
from docker.errors import APIError, DockerException
from docker.types import DeviceRequest, Mount
from filelock import FileLock

from matrix import host
from matrix.errors import InfrastructureError
from matrix.sandbox import images
from matrix.sandbox.launch import SUPERVISOR, Ending, Launch

OWNER_LABEL = "matrix.run"
PROCESS_LIMIT = 4096
GRACE_SECONDS = 120


@cache
def _client() -> docker.DockerClient:
    return docker.from_env(environment=host.VARIABLES, timeout=GRACE_SECONDS, max_pool_size=64)


@contextmanager
def engine() -> Iterator[docker.DockerClient]:
    try:
        yield _client()
    except (DockerException, requests.RequestException) as error:
        raise InfrastructureError(f"the Docker engine failed: {error}") from error


def engine_answers() -> bool:
    with suppress(InfrastructureError), engine() as client:
        return bool(client.ping())
    return False


@dataclass(frozen=True)
class DockerSandbox:
    lifeline: Path
    kind = "docker"

    def identify(self, image: str) -> str:
        with engine() as client:
            return images.identify(client, image)

    def provide(self, image: str) -> None:
        with engine() as client, FileLock(self.lifeline.with_name("images.lock")):
            images.provide(client, image)

    def run(self, launch: Launch) -> Ending:
        with engine() as client:
            # Not auto_remove: the engine would drop the container before we can read OOMKilled.
            container = client.containers.create(**self.settings(launch))
            try:
                container.start()
                container.wait(timeout=launch.timeout + GRACE_SECONDS)
                if ending := launch.ending():
                    return ending
                container.reload()
                if container.attrs["State"]["OOMKilled"]:
                    return Ending(log=launch.log(), signal=9, out_of_memory=True)
                said = container.logs(tail=20).decode(errors="replace")
                raise InfrastructureError(f"the container ended without a result. {said}".strip())
            finally:
                container.remove(force=True, v=True)

    def clear_up(self, lifeline: Path) -> None:
        with suppress(InfrastructureError), engine() as client:
            mine = f"{OWNER_LABEL}={lifeline.name}"
            for container in client.api.containers(all=True, filters={"label": mine}):
                with suppress(APIError):
                    client.api.remove_container(container["Id"], force=True, v=True)

    def settings(self, launch: Launch) -> dict[str, Any]:
        brief = launch.brief(lifeline=self.lifeline, contained=True)
        readable = dict.fromkeys([SUPERVISOR, self.lifeline, *launch.readable])
        gpus = list(launch.devices.gpus)
        return {
            "image": images.tag(launch.image),
            "entrypoint": [str(launch.python), "-I", "-S", str(SUPERVISOR)],
            "command": [str(brief), "--init"],
            "environment": {"LANG": "C.UTF-8"}
            | ({} if gpus else {"NVIDIA_VISIBLE_DEVICES": "void"}),
            "mounts": [
                Mount("/tmp", str(launch.scratch / "tmp"), type="bind"),
                *(Mount(str(p), str(p), type="bind") for p in (launch.scratch, *launch.writable)),
                *(Mount(str(p), str(p), type="bind", read_only=True) for p in readable),
            ],
            "user": f"{os.getuid()}:{os.getgid()}",
            "network_mode": "host" if launch.network else "none",
            "read_only": True,
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges"],
            "mem_limit": launch.memory,
            "memswap_limit": launch.memory,
            "shm_size": launch.memory,
            "pids_limit": PROCESS_LIMIT,
            "init": True,
            "use_config_proxy": False,
            "labels": {OWNER_LABEL: self.lifeline.name},
            "devices": list(launch.devices.paths),
            "group_add": [str(Path(path).stat().st_gid) for path in launch.devices.paths],
            "device_requests": [DeviceRequest(device_ids=gpus, capabilities=[["gpu"]])]
            if gpus
            else [],
        }
