"""One run's use of one node, apart from the attempts: its cache, its engine and its transfers."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from matrix.cache.directory import Cache
from matrix.cache.files import File
from matrix.digest import digest
from matrix.envs import sources
from matrix.envs.index_settings import IndexSettings
from matrix.envs.uv import Uv
from matrix.errors import InfrastructureError, InputError
from matrix.executor.execute import Execution, execute, prepare
from matrix.executor.resources import NodeResources, lock_devices
from matrix.executor.task import TaskSpec
from matrix.executor.transfer import (
    CacheEntry,
    ChunkReader,
    ChunkWriter,
    missing_entries,
    pack,
    unpack,
)
from matrix.sandbox.kinds import open_sandbox
from matrix.sandbox.launch import GrantedDevices

Payload = Sequence[CacheEntry] | str
"""Entries of the cache, or an image."""
CODE_ON_NODES = ("cache", "envs", "executor", "sandbox")


class NodeWorker:
    def __init__(self, uv: Uv) -> None:
        self.uv = uv
        self._outlets: dict[str, ChunkReader] = {}
        self._inlets: dict[str, ChunkWriter] = {}

    def missing(self, entries: Sequence[CacheEntry]) -> list[CacheEntry]:
        """The others stay until the run ends."""
        return missing_entries(self.uv.cache, entries)

    def prepare(self, spec: TaskSpec, links: tuple[File, ...] = ()) -> None:
        """`links` stand for the driver's `--find-links` folders."""
        uv = self.uv
        if links:
            folder = sources.folder(uv.cache, sources.keep_local(uv.cache, links))
            uv = replace(
                uv, indexes=replace(uv.indexes, find_links=(*uv.indexes.pages, str(folder)))
            )
        try:
            prepare(uv, spec)
        except InputError as error:
            # The driver has found the input sound, so it is this node that lacks something.
            raise InfrastructureError(str(error)) from error

    def layers(self, image: str) -> list[str]:
        """What tells two builds of an image apart; empty if the engine has none."""
        from matrix.sandbox import docker

        return docker.image_layers(image)

    def open_outlet(self, transfer: str, cargo: Payload) -> None:
        if isinstance(cargo, str):
            from matrix.sandbox import docker

            self._outlets[transfer] = ChunkReader(partial(docker.save_image, cargo))
        else:
            self._outlets[transfer] = ChunkReader(partial(pack, self.uv.cache, cargo))

    def open_inlet(self, transfer: str, cargo: Payload) -> None:
        if isinstance(cargo, str):
            from matrix.sandbox import docker

            self._inlets[transfer] = ChunkWriter(docker.load_image)
        else:
            self._inlets[transfer] = ChunkWriter(partial(unpack, self.uv.cache, cargo))

    def read(self, transfer: str) -> bytes:
        return self._outlets[transfer].read()

    def write(self, transfer: str, chunk: bytes) -> bool:
        return self._inlets[transfer].write(chunk)

    def end(self, transfer: str) -> None:
        for conduit in (self._outlets.pop(transfer, None), self._inlets.pop(transfer, None)):
            if conduit:
                conduit.close()


@dataclass(frozen=True)
class NodeState:
    machine: NodeResources
    uv: Uv
    """The node's own cache and sandbox, which the driver only hands back with each task."""
    artefacts: set[str]
    locks: set[str]


class NodeAgent:
    """Ray ends it with its driver. Its lifeline then goes, and with that the run's stages."""

    _site: NodeWorker
    """From `open` on."""

    def __init__(self) -> None:
        self._stack = ExitStack()

    def introduce(self) -> tuple[str, bool]:
        """Its code, and whether it has an engine. Every release must answer this alike."""
        from matrix.sandbox.docker import engine_answers

        return code_digest(), engine_answers()

    def open(self, kind: str, indexes: IndexSettings) -> NodeState:
        cache = Cache.default()
        cache.lease()
        cache.clean_up()
        sandbox = self._stack.enter_context(
            open_sandbox(kind, cache.folder("runs"), lambda _: None)
        )
        self._site = NodeWorker(Uv(cache, sandbox, indexes))
        built = cache.folder("environments").glob("*.whole")
        return NodeState(
            machine=NodeResources.here(contained=sandbox.is_container),
            uv=self._site.uv,
            artefacts={entry.name for entry in os.scandir(cache.folder("artefacts"))},
            locks={marker.name.partition("-")[0] for marker in built},
        )

    def call(self, method: str, *arguments: object) -> object:
        return getattr(self._site, method)(*arguments)

    def chunk(self, transfer: str) -> tuple[bytes, int]:
        """Two results, so that the driver can wait for a chunk without fetching it."""
        chunk = self._site.read(transfer)
        return chunk, len(chunk)

    def do(self, errand: Callable[[], object]) -> object:
        return errand()

    def close(self) -> None:
        self._stack.close()


def run_attempt(
    uv: Uv,
    spec: TaskSpec,
    uid: str,
    inputs: Mapping[str, str],
    devices: GrantedDevices,
    shares: Mapping[str, float],
) -> Execution:
    import ray

    # Where Ray itself counts the GPUs, others use them too, and its choice stands.
    if chosen := tuple(map(str, ray.get_gpu_ids())):
        devices = replace(devices, gpus=chosen, names=chosen)
    with lock_devices(uv.cache.folder("devices"), shares):
        return execute(uv, spec, uid, inputs, devices)


def code_digest() -> str:
    """Nodes with different code could judge one attempt differently."""
    package = Path(__file__).parents[1]
    files = sorted(file for name in CODE_ON_NODES for file in (package / name).glob("*.py"))
    return digest([file.read_text() for file in files])
