"""Gets a node what an attempt needs. Nodes share no disk, so all of it travels through Ray."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from matrix.cache.files import File, restore, snapshot
from matrix.envs import conda_packages, sources
from matrix.envs.interpreters import interpreter_of
from matrix.errors import InfrastructureError, InputsLost
from matrix.executor.agent import Payload
from matrix.executor.execute import provide_image
from matrix.executor.nodes import LocalNode, Node
from matrix.executor.task import Task, TaskSpec
from matrix.executor.transfer import CacheEntry
from matrix.formatting import count
from matrix.progress import Progress


@dataclass(frozen=True)
class Provisioner:
    """Builds environments on nodes, and copies files, images and attempts' outputs to them."""

    driver: LocalNode
    nodes: Sequence[Node]
    progress: Progress
    building: set[object] = field(default_factory=set)
    """A mark for each environment that is being built."""
    _repairs: Counter[Node] = field(default_factory=Counter)
    """Each node's count is in its keys for `Node.once`, so that after damage it does all again."""

    def holds(self, uid: str) -> bool:
        """Whether any node, or the driver, has this attempt's outputs."""
        return any(node.holds(uid) for node in (*self.nodes, self.driver))

    async def provide(self, node: Node, task: Task, inputs: Iterable[str]) -> None:
        """Get the node a task's environment and files, and the outputs of the attempts `inputs`."""
        spec, repairs = task.spec, self._repairs[node]
        node.locks.add(spec.lock.digest)
        build = partial(self._build_environment, node, spec, task.label)
        await node.once((spec.lock.digest, spec.image, repairs), build)
        await self.provide_image(node, spec.image)
        for files in (spec.files, *spec.tools) if node is not self.driver else ():
            await node.once((files, repairs), partial(self._send_files, node, files))
        for uid in inputs:
            await node.once((uid, repairs), partial(self.fetch_artefact, node, uid))

    async def provide_image(self, node: Node, image: str) -> None:
        """Get the node an image, if stages run in containers. Only the driver builds one."""
        if self.driver.installer.sandbox.is_container:
            await node.once(("image", image), partial(self._provide_image, node, image))

    async def repair(self, node: Node, spec: TaskSpec) -> None:
        """Store damaged files again, and have the next `provide` check all that the node holds."""
        contents = [entry.name for files in (spec.files, *spec.tools) for entry in _entries(files)]
        await self.driver.in_thread(lambda: restore(self.driver.installer.cache, contents))
        self._repairs[node] += 1

    async def _build_environment(self, node: Node, spec: TaskSpec, label: str) -> None:
        """Have the node build it from the lock. Only what no index has comes from the driver."""
        links: tuple[File, ...] = ()
        if node is not self.driver:
            await self.provide_image(node, spec.image)
            links = await self.driver.in_thread(partial(self._links, spec))
            wheels = await self.driver.in_thread(partial(self._wheels, spec))
            builds = await self.driver.in_thread(partial(self._builds, spec))
            await self._send(node, [*_entries([*links, *builds]), *wheels])
        async with node.builders:
            packages = count(len(spec.lock.packages), "package")
            self.building.add(mark := object())
            try:
                with self.progress.doing(f"fetching and installing {packages} for {label}"):
                    await node.call("prepare", spec, links)
            finally:
                self.building.remove(mark)

    async def _provide_image(self, node: Node, image: str) -> None:
        if node is self.driver:
            with self.progress.doing(f"building the image {image}"):
                await self.driver.in_thread(partial(provide_image, self.driver.installer, image))
            return
        await self.provide_image(self.driver, image)
        ours, theirs = await asyncio.gather(*(n.call("layers", image) for n in (self.driver, node)))
        if theirs != ours:
            with self.progress.doing(f"sending the image {image} to {node.name}"):
                await _transfer(self.driver, node, image)

    async def fetch_artefact(self, node: Node, uid: str) -> None:
        """Copy an attempt's outputs to this node from any that has them, unless it has them."""
        entries = [CacheEntry("artefacts", uid)]
        for source in (node, *self.nodes, self.driver):
            if source is node or source.holds(uid):
                if await source.call("missing", entries):
                    source.artefacts.discard(uid)
                    continue
                if source is not node:
                    await _transfer(source, node, entries)
                node.artefacts.add(uid)
                return
        raise InputsLost("the output of an earlier stage was lost.")

    async def _send_files(self, node: Node, files: Iterable[File]) -> None:
        await self._send(node, _entries(files))

    async def _send(self, node: Node, entries: Sequence[CacheEntry]) -> None:
        if entries and (missing := await node.call("missing", entries)):
            await _transfer(self.driver, node, missing)

    def _wheels(self, spec: TaskSpec) -> list[CacheEntry]:
        """The wheels built from commits and local projects: every node gets the same build."""
        installer = self.driver.installer
        python = partial(interpreter_of, installer.cache, spec.lock, installer.indexes)
        urls = filter(sources.is_source, spec.lock.packages.values())
        built = (sources.wheel(installer, url, python(), spec.image) for url in urls)
        return [CacheEntry("wheels", wheel.parent.name) for wheel in built]

    def _builds(self, spec: TaskSpec) -> list[File]:
        """The lock's conda packages whose channel is a folder."""
        files = conda_packages.locked_files(spec.lock)
        return list(
            filter(
                None, (conda_packages.stored_copy(self.driver.installer.cache, f) for f in files)
            )
        )

    def _links(self, spec: TaskSpec) -> tuple[File, ...]:
        """The lock's files in `--find-links` folders, or all if a build may want its tools."""
        wanted = {
            file.name: file
            for file, package in self.driver.installer.indexes.local_files.items()
            if spec.lock.from_source or spec.lock.packages.get(package, "/") in file.name
        }
        return snapshot(self.driver.installer.cache, wanted)


def _entries(files: Iterable[File]) -> list[CacheEntry]:
    return sorted({CacheEntry("files", file.content) for file in files if file.content})


async def _transfer(source: Node, target: Node, payload: Payload) -> None:
    transfer_id = secrets.token_hex(8)
    try:
        await source.call("open_reader", transfer_id, payload)
        await target.call("open_writer", transfer_id, payload)
        # Only a node that is reached through Ray can be handed a reference.
        chunk = partial(source.call, "read") if isinstance(target, LocalNode) else source.chunk
        while await target.call("write", transfer_id, await chunk(transfer_id)):
            pass
    finally:
        for node in (source, target):
            with suppress(InfrastructureError):
                await node.call("end", transfer_id)
