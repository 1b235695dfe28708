"""The Docker sandbox: the calling user, no network, no capabilities, a read-only root, limits."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, Any, ClassVar, Self

import docker
import requests
from docker.context import ContextAPI
from docker.errors import APIError, DockerException, ImageNotFound
from docker.types import DeviceRequest, Mount
from filelock import FileLock

from matrix import host
from matrix.errors import InfrastructureError
from matrix.sandbox import images
from matrix.sandbox.images import tag
from matrix.sandbox.launch import SUPERVISOR, Ending, HostCommand, Launch

OWNER_LABEL = "matrix.run"
HOSTS = Path(__file__).with_name("hosts")
THREAD_LIMIT = 8192
PING_SECONDS = 20
USB_DEVICES = "c 189:* rw"
GRACE_SECONDS = 120
CHUNK = 1 << 20


@cache
def _client(timeout: int) -> docker.DockerClient:
    """A client of the engine that the `docker` command would use."""
    variables, context = host.VARIABLES, host.VARIABLES.get("DOCKER_CONTEXT")
    # The SDK finds no context without a config.json, and then takes the default engine unasked.
    if context and not variables.get("DOCKER_HOST") and not ContextAPI.get_context(context):
        asked = host.call(["docker", "context", "inspect", "--format={{.Endpoints.docker.Host}}"])
        if asked.returncode:
            raise InfrastructureError(f"DOCKER_CONTEXT={context}: {asked.stderr.strip()}")
        variables = variables | {"DOCKER_HOST": asked.stdout.strip()}
    return docker.from_env(environment=variables, timeout=timeout, max_pool_size=64)


@dataclass(frozen=True, kw_only=True)
class EngineFeatures:
    """The ways in which engines differ that decide how a container must be made."""

    is_rootless: bool
    remaps_users: bool
    has_selinux: bool
    limits_memory: bool

    @classmethod
    def of(cls, info: dict[str, Any]) -> Self:
        """Read the features from the answer to `docker info`."""
        options = {option.split(",")[0] for option in info.get("SecurityOptions") or ()}
        is_rootless = "name=rootless" in options or bool(info.get("Rootless"))  # Podman's word.
        return cls(
            is_rootless=is_rootless,
            remaps_users="name=userns" in options,
            has_selinux="name=selinux" in options,
            # Only version 2 lets a user have cgroups.
            limits_memory=bool(info.get("MemoryLimit", True))
            and not (is_rootless and info.get("CgroupVersion") == "1"),
        )

    @property
    def user(self) -> str:
        """The calling user, as a container names it. A rootless engine maps that user to root."""
        return "0:0" if self.is_rootless else f"{os.getuid()}:{os.getgid()}"

    def host_config(self, memory: int) -> dict[str, Any]:
        """The settings that let a container use our mounts, and the limits that can be had."""
        limits = {"mem_limit": memory, "memswap_limit": memory, "pids_limit": THREAD_LIMIT}
        return {
            # Not `:z`, which would relabel the user's own interpreter and files for good.
            "security_opt": ["no-new-privileges", *["label=disable"] * self.has_selinux],
            **({"userns_mode": "host"} if self.remaps_users else {}),
            **(limits if self.limits_memory else {}),
        }


@cache
def engine_features() -> EngineFeatures:
    """The features of the engine in use, asked for once."""
    with engine() as client:
        return EngineFeatures.of(client.info())


@contextmanager
def engine(timeout: int = GRACE_SECONDS) -> Iterator[docker.DockerClient]:
    """A Docker client, whose errors within the block become infrastructure errors."""
    try:
        yield _client(timeout)
    except (DockerException, requests.RequestException) as error:
        raise InfrastructureError(f"the Docker engine failed: {error}") from error


def engine_answers() -> bool:
    """Whether a Docker engine can be reached."""
    with suppress(InfrastructureError), engine(PING_SECONDS) as client:
        return bool(client.ping())
    return False


def _wait(client: docker.DockerClient, container: str, seconds: float) -> None:
    """Wait for the container in short spells, or a hung engine would cost the whole time limit."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(requests.ConnectionError, requests.Timeout):
            client.api.wait(container, timeout=PING_SECONDS)
            return
        with engine(PING_SECONDS) as quick:
            quick.ping()
    raise InfrastructureError("the container outlived its time limit.")


@dataclass(frozen=True)
class DockerSandbox:
    """The `Sandbox` that runs each command in a container of its own."""

    liveness_file: Path
    _ids: dict[str, str] = field(default_factory=dict, compare=False)
    """An image stays as the run first saw it, even if its tag moves."""
    kind: ClassVar[str] = "docker"
    is_container: ClassVar[bool] = True

    @staticmethod
    def why_unusable() -> str | None:
        return None if engine_answers() else "no Docker engine answers"

    @contextmanager
    def interactive(self, launch: Launch, *, tty: bool) -> Iterator[HostCommand]:
        # The SDK cannot hand a container the terminal, with its raw mode and its changes of size.
        if not shutil.which("docker"):
            raise InfrastructureError(
                "there is no `docker` command. Install it, or --sandbox process."
            )
        with self.container(launch, "--enter", stdin_open=True, tty=tty) as container:
            yield ["docker", "start", "--attach", "--interactive", container], host.VARIABLES

    def identify(self, image: str) -> str:
        if image not in self._ids:
            with engine() as client:
                self._ids[image] = images.identify(client, image)
        return self._ids[image]

    def provide(self, image: str) -> None:
        with engine() as client, FileLock(self.liveness_file.with_name("images.lock")):
            images.provide(client, image)

    def run(self, launch: Launch) -> Ending:
        with (
            engine() as client,
            launch.hold_liveness_file(),
            launch.heartbeat(self.liveness_file),
            self.container(launch, "--init") as container,
        ):
            client.api.start(container)
            _wait(client, container, launch.timeout + GRACE_SECONDS)
            if ending := launch.ending():
                return ending
            if client.api.inspect_container(container)["State"]["OOMKilled"]:
                return Ending(log=launch.log(), signal=9, out_of_memory=True)
            said = client.api.logs(container, tail=20).decode(errors="replace")
            raise InfrastructureError(f"the container ended without a result. {said}".strip())

    @contextmanager
    def container(
        self, launch: Launch, mode: str, *, stdin_open: bool = False, tty: bool = False
    ) -> Iterator[str]:
        """Create a container that will start the supervisor in this mode, and yield its id."""
        features = engine_features()
        config = launch.write_config(
            liveness_file=self.liveness_file, contained=True, has_cgroup=features.limits_memory
        )
        gpus = ",".join(launch.devices.gpus)
        with engine() as client:
            container = client.api.create_container(
                self._ids.get(launch.image) or tag(launch.image),
                entrypoint=[str(launch.python), "-I", "-S", str(SUPERVISOR)],
                command=[str(config), mode],
                environment={"LANG": "C.UTF-8", "NVIDIA_VISIBLE_DEVICES": gpus or "void"},
                user=features.user,
                labels={OWNER_LABEL: self.liveness_file.name},
                # Setting up the network "none" is two fifths of what a container costs the engine.
                # Left out, the container has the same loopback of its own, but no /etc/hosts.
                network_disabled=not launch.network,
                use_config_proxy=False,
                host_config=client.api.create_host_config(**self._host_config(launch)),
                stdin_open=stdin_open,
                tty=tty,
            )["Id"]
            try:
                yield container
            finally:
                # Not auto_remove: the engine would drop the container before we can read OOMKilled.
                # If the engine has gone, the run's clean-up or the next run's will do it.
                with suppress(DockerException, requests.RequestException):
                    client.api.remove_container(container, force=True, v=True)

    def clean_up(self, liveness_file: Path) -> bool:
        if not engine_answers():
            return False
        with suppress(InfrastructureError), engine() as client:
            mine = f"{OWNER_LABEL}={liveness_file.name}"
            for container in client.api.containers(all=True, filters={"label": mine}):
                with suppress(APIError):
                    client.api.remove_container(container["Id"], force=True, v=True)
            return True
        return False

    def _host_config(self, launch: Launch) -> dict[str, Any]:
        readable = dict.fromkeys([SUPERVISOR, self.liveness_file, *launch.readable])
        gpus = list(launch.devices.gpus)
        # A bus is mounted, because a device on it gets a new file when it starts.
        buses = [Path(path) for path in launch.devices.paths if Path(path).is_dir()]
        files = [Path(path) for path in launch.devices.paths if Path(path) not in buses]
        on_buses = [file for bus in buses for file in bus.glob("*/*")]
        groups = {path.stat().st_gid for path in (*files, *on_buses)}
        writable = (launch.scratch, *launch.writable, *buses)
        return {
            "mounts": [
                Mount("/tmp", str(launch.scratch / "tmp"), type="bind"),
                *[Mount("/etc/hosts", str(HOSTS), "bind", read_only=True)] * (not launch.network),
                *(Mount(str(p), str(p), type="bind") for p in writable),
                *(Mount(str(p), str(p), type="bind", read_only=True) for p in readable),
            ],
            "network_mode": "host" if launch.network else "none",
            "read_only": True,
            "cap_drop": ["ALL"],
            **engine_features().host_config(launch.memory),
            "shm_size": launch.memory,
            "init": True,
            "devices": list(map(str, files)),
            "device_cgroup_rules": [USB_DEVICES] * bool(buses),
            "group_add": list(map(str, groups)),
            "device_requests": [DeviceRequest(device_ids=gpus, capabilities=[["gpu"]])]
            if gpus
            else [],
        }


def image_layers(image: str) -> list[str]:
    """An image's layers and time of making, which unlike its id are alike in every image store."""
    with engine() as client:
        try:
            about = client.images.get(tag(image)).attrs
        except ImageNotFound:
            return []
    return [*about["RootFS"]["Layers"], about.get("Created", "")]


def image_size(image: str) -> int:
    """An image's bytes, with those of the images that it is built on."""
    with engine() as client:
        return int(client.images.get(tag(image)).attrs["Size"])


def save_image(image: str, stream: IO[bytes]) -> None:
    """Write an image to the stream, as `docker save` does."""
    with engine() as client:
        stream.writelines(client.api.get_image(tag(image), CHUNK))


def load_image(stream: IO[bytes]) -> None:
    """Give the engine an image that `save_image` wrote."""
    with engine() as client:
        for step in client.api.load_image(iter(lambda: stream.read(CHUNK), b"")):  # type: ignore[no-untyped-call]
            if "error" in step:
                raise InfrastructureError(f"the engine refused an image: {step['error']}")
