"""What Ray runs on a node: one agent for each run on a cluster, and one task for each attempt."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from matrix.cache.layout import Cache
from matrix.cache.lock import Indexes
from matrix.cache.uv import Uv
from matrix.devices.grant import holding
from matrix.devices.machine import Machine
from matrix.digest import digest
from matrix.sandbox.choice import open_sandbox
from matrix.sandbox.launch import Devices
from matrix.worker.execute import Outcome, Spec, execute
from matrix.worker.site import Site

CODE_ON_NODES = ("cache", "devices", "sandbox", "worker")


@dataclass(frozen=True)
class Inventory:
    machine: Machine
    uv: Uv
    """The node's own cache and sandbox, which the driver only hands back with each task."""
    artefacts: set[str]
    locks: set[str]


class Agent:
    """Ray ends it with its driver. Its lifeline then goes, and with that the run's stages."""

    _site: Site
    """From `open` on."""

    def __init__(self) -> None:
        self._stack = ExitStack()

    def introduce(self) -> tuple[str, bool]:
        """Its code, and whether it has an engine. Every release must answer this alike."""
        from matrix.sandbox.docker import engine_answers

        return code(), engine_answers()

    def open(self, kind: str, indexes: Indexes) -> Inventory:
        cache = Cache.default()
        cache.lease()
        cache.clear_up()
        sandbox = self._stack.enter_context(
            open_sandbox(kind, cache.folder("runs"), lambda _: None)
        )
        self._site = Site(Uv(cache, sandbox, indexes))
        built = cache.folder("environments").glob("*.whole")
        return Inventory(
            machine=Machine.here(contained=kind == "docker"),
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


def attempt(
    uv: Uv,
    spec: Spec,
    uid: str,
    inputs: Mapping[str, str],
    devices: Devices,
    shares: Mapping[str, float],
) -> Outcome:
    import ray

    # Where Ray itself counts the GPUs, others use them too, and its choice stands.
    if chosen := tuple(map(str, ray.get_gpu_ids())):
        devices = replace(devices, gpus=chosen, names=chosen)
    with holding(uv.cache.folder("devices"), shares):
        return execute(uv, spec, uid, inputs, devices)


def code() -> str:
    """Nodes with different code could judge one attempt differently."""
    package = Path(__file__).parents[1]
    files = sorted(file for name in CODE_ON_NODES for file in (package / name).glob("*.py"))
    return digest([file.read_text() for file in files])
