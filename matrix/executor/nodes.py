"""Nodes as the driver sees them: the local one, a cluster's, and the group that a run uses."""

import asyncio
import os
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from typing import Any, Protocol, TypeVar

from matrix.cache import artefacts
from matrix.envs.index_settings import IndexSettings
from matrix.envs.installer import Installer
from matrix.errors import InfrastructureError, MatrixError
from matrix.executor import ray_process
from matrix.executor.agent import NodeAgent, NodeState, NodeWorker, run_attempt
from matrix.executor.devices import ResourceDemand
from matrix.executor.execute import Execution
from matrix.executor.placement import NodeCapacity, Shares
from matrix.executor.ray_head import RayNode, attach, detach
from matrix.executor.ray_process import RayProcess
from matrix.executor.resources import NodeResources, grant_devices
from matrix.executor.task import TaskSpec

LOOPBACK = "127.0.0.1"
T = TypeVar("T")


class Node(NodeCapacity, ABC):
    """A node that the driver can call and run attempts on, with what it is known to have cached."""

    def __init__(self, resources: NodeResources, installer: Installer) -> None:
        super().__init__(resources)
        self.installer = installer
        self.host = resources.name
        """The name of its machine, which other nodes and the driver may share."""
        self.artefacts: set[str] = set()
        self.locks: set[str] = set()
        self.builders = asyncio.Semaphore(min(max(int(resources.cpu), 2), 8))
        self._done: dict[Hashable, asyncio.Future[None]] = {}
        self._pending: set[asyncio.Future[Any]] = set()

    @abstractmethod
    async def call(self, method: str, *arguments: object) -> Any:
        """Call a method of the node's `NodeWorker`."""

    async def reopen(self) -> None:
        """Get the node ready again, if it was released."""

    async def chunk(self, transfer: str) -> object:
        """The next chunk of a transfer from this node, in a form that another's `write` takes."""
        return await self.call("read", transfer)

    def holds(self, uid: str) -> bool:
        """Whether this attempt's outputs can be had from this node."""
        return self.is_alive and uid in self.artefacts

    async def once(self, key: Hashable, function: Callable[[], Awaitable[None]]) -> None:
        """Await the function once for each key. After a fault, the next caller tries again."""
        if key not in self._done:
            self._done[key] = asyncio.ensure_future(function())
        future = self._done[key]
        try:
            await (future if future.done() else asyncio.shield(future))
        except InfrastructureError:
            if self._done.get(key) is future:
                del self._done[key]
            raise

    async def run(
        self,
        spec: TaskSpec,
        uid: str,
        inputs: Mapping[str, str],
        demand: ResourceDemand,
        shares: Shares,
    ) -> Execution:
        """Execute an attempt as a Ray task, on the shares that it was granted."""
        await self.reopen()
        devices = [device for device in self.resources.devices if device.name in shares]
        gpus = sum(shares[device.name] for device in devices if "gpu" in device.kinds)
        held = {device.name: shares[device.name] for device in devices}
        arguments = (self.installer, spec, uid, inputs, grant_devices(demand.kind, devices), held)
        function = self._remote_function(demand.cpu, demand.memory, gpus)
        execution: Execution = await self._wait(function.remote(*arguments))
        if execution.ending.exit_code == 0:
            self.artefacts.add(uid)
        return execution

    def mark_dead(self) -> None:
        """Give the node up and fail the calls that wait: Ray may never answer for one cut off."""
        self.is_alive = False
        for answer in self._pending:
            answer.cancel()

    def _remote_function(self, cpu: float, memory: float, gpus: float) -> Any:
        return _remote_attempt(cpu, memory, 0, None)

    async def _wait(self, reference: Any) -> Any:
        from ray.exceptions import ActorDiedError, RayError

        answer = asyncio.ensure_future(reference)
        self._pending.add(answer)
        try:
            if self.is_alive:
                return await answer
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
        except ActorDiedError:
            self.mark_dead()
        except RayError as error:
            raise as_matrix_error(error, self.name) from None
        finally:
            self._pending.remove(answer)
            answer.cancel()
        raise InfrastructureError(f"the node {self.name} died or was cut off.")


class LocalNode(Node):
    """The driver as a node. Its cache is the source of files, even if it executes no attempts."""

    def __init__(self, installer: Installer, threads: Executor) -> None:
        super().__init__(NodeResources.here(), installer)
        self._worker, self._threads = NodeWorker(installer), threads

    async def call(self, method: str, *arguments: object) -> Any:
        return await self.in_thread(lambda: getattr(self._worker, method)(*arguments))

    async def in_thread(self, function: Callable[[], T]) -> T:
        """Call a blocking function in one of the driver's threads."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, function)
        except OSError as error:
            raise InfrastructureError(f"the cache cannot be used: {error}") from error

    def holds(self, uid: str) -> bool:
        return artefacts.is_kept(self.installer.cache, uid)


class RemoteNode(Node):
    """A cluster's node, reached through its `NodeAgent`."""

    def __init__(
        self, actor: Any, state: NodeState, ray_node: RayNode, settings: tuple[str, IndexSettings]
    ) -> None:
        super().__init__(state.resources, state.installer)
        self.actor = actor
        """None while the node is released."""
        self.ray_node, self.host, self._settings = ray_node, ray_node.host, settings
        self.artefacts, self.locks = state.artefacts, state.locks
        self._used_at = time.monotonic()
        self._changing = asyncio.Lock()

    @property
    def idle_seconds(self) -> float:
        """For how long it has had no call and no attempt."""
        return 0 if self._pending else time.monotonic() - self._used_at

    async def release(self) -> None:
        """End its agent: Ray takes no node that has an actor for idle. Any use starts another."""
        async with self._changing:
            if self.actor and self.idle_seconds:
                actor, self.actor = self.actor, None
                self._done.clear()  # Without the agent, nothing keeps `gc` from its cache.
                with suppress(MatrixError):
                    await self._wait(actor.close.remote())
                end_agent(actor)

    async def reopen(self) -> None:
        async with self._changing:
            if not self.actor:
                actor = start_agent(self.ray_node.id)
                state = await self._wait(actor.open.remote(*self._settings))
                self.actor, self.installer = actor, state.installer

    async def call(self, method: str, *arguments: object) -> Any:
        await self.reopen()
        return await self._wait(self.actor.call.remote(method, *arguments))

    async def chunk(self, transfer: str) -> object:
        """A reference, so that the bytes go from node to node and not through the driver."""
        await self.reopen()
        chunk, size = self.actor.chunk.options(num_returns=2).remote(transfer)
        await self._wait(size)
        return chunk

    def _remote_function(self, cpu: float, memory: float, gpus: float) -> Any:
        return _remote_attempt(cpu, memory, 0 if self.ray_node.is_ours else gpus, self.ray_node.id)

    async def _wait(self, reference: Any) -> Any:
        try:
            return await super()._wait(reference)
        finally:
            self._used_at = time.monotonic()


def start_agent(ray_id: str) -> Any:
    """Start a `NodeAgent` on this node, and return its handle."""
    import ray

    actor_class: Any = ray.remote(num_cpus=0, max_concurrency=64)(NodeAgent)
    return actor_class.options(scheduling_strategy=node_affinity(ray_id)).remote()


def end_agent(actor: Any) -> None:
    """End a `NodeAgent` now, whoever still has its handle."""
    import ray

    ray.kill(actor)


def as_matrix_error(error: Exception, node: str) -> MatrixError:
    """The error of ours that Ray wrapped, or else an infrastructure error that names the node."""
    cause = getattr(error, "cause", None) or error
    if isinstance(cause, MatrixError):
        return cause
    return InfrastructureError(f"on {node}: {str(cause).strip() or type(cause).__name__}")


def node_affinity(ray_id: str) -> Any:
    """Ray's strategy for this node only. If it is gone, a task fails and does not wait for ever."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(ray_id, soft=False)


@cache
def _remote_attempt(cpu: float, memory: float, gpus: float, ray_id: str | None) -> Any:
    import ray

    return ray.remote(
        max_retries=0,  # Retries are the driver's: a silent one would hide a crash.
        max_calls=0,
        num_cpus=cpu,
        num_gpus=gpus,
        memory=memory,
        scheduling_strategy=node_affinity(ray_id) if ray_id else "DEFAULT",
    )(run_attempt)


class Workload(Protocol):
    """A run's attempts, as a `NodeGroup` sees them. The `Executor` is one."""

    def nodes_changed(self) -> None:
        """Take note that nodes may have come or gone."""

    def waiting(self) -> Counter[ResourceDemand]:
        """How many attempts of each demand could start on a new node."""

    def needs(self, node: Node) -> bool:
        """Whether the node must not leave."""


class NodeGroup(Protocol):
    """The nodes of one run: a `LocalRay` or a `Cluster`."""

    @property
    def is_autoscaled(self) -> bool:
        """Whether nodes may come when they are asked for, and leave when they are idle."""

    @property
    def nodes(self) -> Sequence[Node]:
        """Every node so far. Those that have died stay, and new ones are added."""

    def find_devices(self) -> None:
        """See to it that each node's resources list its devices."""

    def start(self, workload: Workload) -> None:
        """Begin to get ready for attempts. It may be called again and again."""

    async def grow(self, demand: ResourceDemand) -> bool:
        """Ask an autoscaler for a node that suits the demand. Returns whether one has come."""

    async def ready(self) -> None:
        """Wait until attempts can be submitted."""


class LocalRay:
    """The driver alone, with its own Ray on loopback, started only if an attempt needs it."""

    is_autoscaled = False

    def __init__(self, driver: LocalNode) -> None:
        self.nodes = [driver]
        self._has_found_devices = False
        self._daemon: RayProcess | None = None
        self._attached: Future[None] = Future()

    def find_devices(self) -> None:
        if not self._has_found_devices:
            (driver,), self._has_found_devices = self.nodes, True
            driver.resources = NodeResources.here(contained=driver.installer.sandbox.is_container)

    async def grow(self, demand: ResourceDemand) -> bool:
        return False

    def start(self, workload: Workload) -> None:
        if not self._daemon:
            token = ray_process.private_token()
            os.environ.update(ray_process.ray_variables(token))
            self._daemon = RayProcess(
                ip=LOOPBACK, cpu=int(self.nodes[0].resources.cpu), token=token
            )
            self._attached = ThreadPoolExecutor(1).submit(_attach, self._daemon)

    async def ready(self) -> None:
        if not self._attached.done():
            await asyncio.shield(asyncio.wrap_future(self._attached))
        self._attached.result()

    def close(self) -> None:
        """Leave Ray and stop it, if it was started."""
        if self._daemon:
            # Ray ends a driver whose node goes away under it.
            if wait([self._attached], timeout=60).done:
                detach()
            self._daemon.stop()


def _attach(daemon: RayProcess) -> None:
    import ray  # noqa: F401  While the node starts.

    attach(daemon.address(), daemon.temp_dir)
