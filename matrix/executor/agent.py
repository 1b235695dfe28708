"""What runs on a node for a driver: the attempts, and the upkeep of its cache and images."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from matrix.cache import size_limit
from matrix.cache.directory import Cache
from matrix.cache.files import File
from matrix.digest import digest
from matrix.envs import sources
from matrix.envs.index_settings import IndexSettings
from matrix.envs.installer import Installer
from matrix.errors import InfrastructureError, InputError
from matrix.executor import transfer
from matrix.executor.execute import Execution, execute, prepare
from matrix.executor.resources import NodeResources, lock_devices
from matrix.executor.task import TaskSpec
from matrix.executor.transfer import CacheEntry, ChunkReader, ChunkWriter
from matrix.sandbox.kinds import open_sandbox
from matrix.sandbox.launch import GrantedDevices

Payload = Sequence[CacheEntry] | str
"""What one transfer carries: cache entries, or the image of this name."""
PACKAGE = Path(__file__).parents[1]


class NodeWorker:
    """Builds environments and makes transfers on one node. `Node.call` names its methods."""

    def __init__(self, installer: Installer) -> None:
        self.installer = installer
        self._readers: dict[str, ChunkReader] = {}
        self._writers: dict[str, ChunkWriter] = {}

    def missing(self, entries: Sequence[CacheEntry]) -> list[CacheEntry]:
        """The entries that the node's cache lacks. The others stay until the run ends."""
        return transfer.missing_entries(self.installer.cache, entries)

    def prepare(self, spec: TaskSpec, links: tuple[File, ...] = ()) -> None:
        """Build a task's environment. `links` stand for the driver's `--find-links` folders."""
        installer = self.installer
        if links:
            folder = sources.folder(installer.cache, sources.keep_local(installer.cache, links))
            indexes = replace(installer.indexes, find_links=(*installer.indexes.pages, str(folder)))
            installer = replace(installer, indexes=indexes)
        try:
            prepare(installer, spec)
        except InputError as error:
            # The driver has found the input sound, so it is this node that lacks something.
            raise InfrastructureError(str(error)) from error

    def layers(self, image: str) -> list[str]:
        """What tells two builds of an image apart; empty if the engine has none."""
        from matrix.sandbox import docker

        return docker.image_layers(image)

    def open_reader(self, transfer_id: str, payload: Payload) -> None:
        """Begin to send a payload."""
        if isinstance(payload, str):
            from matrix.sandbox import docker

            self._readers[transfer_id] = ChunkReader(partial(docker.save_image, payload))
        else:
            self._readers[transfer_id] = ChunkReader(
                partial(transfer.pack, self.installer.cache, payload)
            )

    def open_writer(self, transfer_id: str, payload: Payload) -> None:
        """Begin to receive a payload."""
        if isinstance(payload, str):
            from matrix.sandbox import docker

            self._writers[transfer_id] = ChunkWriter(docker.load_image)
        else:
            self._writers[transfer_id] = ChunkWriter(
                partial(transfer.unpack, self.installer.cache, payload)
            )

    def read(self, transfer_id: str) -> bytes:
        """The next chunk to send; empty at the end."""
        return self._readers[transfer_id].read()

    def write(self, transfer_id: str, chunk: bytes) -> bool:
        """Take the next chunk. Returns whether more is to come."""
        return self._writers[transfer_id].write(chunk)

    def end(self, transfer_id: str) -> None:
        """Close this node's side of a transfer, finished or not."""
        for stream in (self._readers.pop(transfer_id, None), self._writers.pop(transfer_id, None)):
            if stream:
                stream.close()


@dataclass(frozen=True)
class NodeState:
    """What a node has when a run opens it: resources, attempts' outputs and built environments."""

    resources: NodeResources
    installer: Installer
    """The node's own cache and sandbox, which the driver only hands back with each task."""
    artefacts: set[str]
    locks: set[str]


class NodeAgent:
    """The Ray actor that holds a `NodeWorker` and a sandbox on a cluster's node.

    Ray ends it with its driver. That frees its liveness file, which ends the run's stages.
    """

    _worker: NodeWorker
    """Set by `open`."""

    def __init__(self) -> None:
        self._stack = ExitStack()

    def introduce(self) -> tuple[str, bool]:
        """Its code's digest, and whether it has an engine. Every release must answer this alike."""
        from matrix.sandbox.docker import engine_answers

        return code_digest(), engine_answers()

    def open(self, kind: str, indexes: IndexSettings) -> NodeState:
        """Open the node's cache and a sandbox of this kind for the run."""
        cache = Cache.default()
        cache.lease()
        cache.clean_up()
        self._stack.enter_context(size_limit.watch(cache))
        opening = open_sandbox(kind, cache.folder("runs"), lambda _: None)
        sandbox = self._stack.enter_context(opening)
        self._worker = NodeWorker(Installer(cache, sandbox, indexes))
        built = cache.folder("environments").glob("*.whole")
        return NodeState(
            resources=NodeResources.here(contained=sandbox.is_container),
            installer=self._worker.installer,
            artefacts={entry.name for entry in os.scandir(cache.folder("artefacts"))},
            locks={marker.name.partition("-")[0] for marker in built},
        )

    def call(self, method: str, *arguments: object) -> object:
        """Call a method of the `NodeWorker`."""
        return getattr(self._worker, method)(*arguments)

    def chunk(self, transfer_id: str) -> tuple[bytes, int]:
        """The next chunk and its size, so that the driver can wait for it without fetching it."""
        chunk = self._worker.read(transfer_id)
        return chunk, len(chunk)

    def apply(self, function: Callable[[], object]) -> object:
        """Call a function on this node."""
        return function()

    def close(self) -> None:
        """Close the sandbox, which ends the run's stages on this node."""
        self._stack.close()


def run_attempt(
    installer: Installer,
    spec: TaskSpec,
    uid: str,
    inputs: Mapping[str, str],
    devices: GrantedDevices,
    shares: Mapping[str, float],
) -> Execution:
    """The Ray task of one attempt: lock its devices against other runs, and execute it."""
    import ray

    # Where Ray itself counts the GPUs, others use them too, and its choice stands.
    if chosen := tuple(map(str, ray.get_gpu_ids())):
        devices = replace(devices, gpus=chosen, names=chosen)
    with lock_devices(installer.cache.folder("devices"), shares):
        return execute(installer, spec, uid, inputs, devices)


def code_digest(package: Path = PACKAGE) -> str:
    """A digest of every module of matrix. Different code could judge one attempt differently."""
    files = sorted(package.rglob("*.py"))
    return digest([(str(file.relative_to(package)), file.read_text("utf-8")) for file in files])
