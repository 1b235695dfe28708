"""The driver's hold on a node: this machine, or one that it reaches through an agent."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any, Protocol

from matrix.cache import artefacts
from matrix.envs.uv import Uv
from matrix.errors import InfrastructureError, MatrixError
from matrix.executor import ray_process
from matrix.executor.devices import ResourceDemand
from matrix.executor.execute import Execution
from matrix.executor.node import NodeState, NodeWorker, run_attempt
from matrix.executor.placement import NodeCapacity, Shares
from matrix.executor.ray_head import attach, detach
from matrix.executor.ray_process import RayProcess
from matrix.executor.resources import NodeResources, grant_devices
from matrix.executor.task import TaskSpec

LOOPBACK = "127.0.0.1"


class Node(NodeCapacity, ABC):
    def __init__(self, machine: NodeResources, uv: Uv) -> None:
        super().__init__(machine)
        self.uv = uv
        self.artefacts: set[str] = set()
        self.locks: set[str] = set()
        self.builders = asyncio.Semaphore(min(max(int(machine.cpu), 2), 8))
        self._done: dict[Hashable, asyncio.Future[None]] = {}
        self._pending: set[asyncio.Future[Any]] = set()

    @abstractmethod
    async def call(self, method: str, *arguments: object) -> Any:
        """A method of the node's `Site`."""

    async def chunk(self, transfer: str) -> object:
        """The next chunk of an outlet, in a form that another node's `write` takes."""
        return await self.call("read", transfer)

    def holds(self, uid: str) -> bool:
        return self.is_alive and uid in self.artefacts

    async def once(self, key: Hashable, work: Callable[[], Awaitable[None]]) -> None:
        """Do this once in the run, for all who ask. After a fault, the next to ask tries again."""
        if key not in self._done:
            self._done[key] = asyncio.ensure_future(work())
        doing = self._done[key]
        try:
            await (doing if doing.done() else asyncio.shield(doing))
        except InfrastructureError:
            if self._done.get(key) is doing:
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
        devices = [device for device in self.machine.devices if device.name in shares]
        gpus = sum(shares[device.name] for device in devices if "gpu" in device.kinds)
        outcome: Execution = await self._wait(
            self._task(demand.cpu, demand.memory, gpus).remote(
                *(self.uv, spec, uid, inputs, grant_devices(demand.kind, devices)),
                {device.name: shares[device.name] for device in devices},
            )
        )
        if outcome.ending.exit_code == 0:
            self.artefacts.add(uid)
        return outcome

    def lose(self) -> None:
        """Ray may never answer for a node that is cut off."""
        self.is_alive = False
        for answer in self._pending:
            answer.cancel()

    def _task(self, cpu: float, memory: float, gpus: float) -> Any:
        return _attempt(cpu, memory, 0, None)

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
            self.lose()
        except RayError as error:
            raise as_matrix_error(error, self.machine.name) from None
        finally:
            self._pending.remove(answer)
            answer.cancel()
        raise InfrastructureError(f"the node {self.machine.name} died or was cut off.")


class LocalNode(Node):
    """The driver's own machine."""

    def __init__(self, uv: Uv, threads: Executor) -> None:
        super().__init__(NodeResources.here(), uv)
        self._site, self._threads = NodeWorker(uv), threads

    async def call(self, method: str, *arguments: object) -> Any:
        return await self.in_thread(lambda: getattr(self._site, method)(*arguments))

    async def in_thread(self, work: Callable[[], Any]) -> Any:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except OSError as error:
            raise InfrastructureError(f"the cache cannot be used: {error}") from error

    def holds(self, uid: str) -> bool:
        return artefacts.is_kept(self.uv.cache, uid)


class RemoteNode(Node):
    def __init__(
        self, actor: Any, inventory: NodeState, *, ray_id: str, ray_counts_gpus: bool
    ) -> None:
        super().__init__(inventory.machine, inventory.uv)
        self.actor, self.ray_id, self._ray_counts_gpus = actor, ray_id, ray_counts_gpus
        self.artefacts, self.locks = inventory.artefacts, inventory.locks

    async def call(self, method: str, *arguments: object) -> Any:
        return await self._wait(self.actor.call.remote(method, *arguments))

    async def chunk(self, transfer: str) -> object:
        """A reference, so that the bytes go from node to node and not through the driver."""
        chunk, size = self.actor.chunk.options(num_returns=2).remote(transfer)
        await self._wait(size)
        return chunk

    def _task(self, cpu: float, memory: float, gpus: float) -> Any:
        return _attempt(cpu, memory, gpus * self._ray_counts_gpus, self.ray_id)


def as_matrix_error(error: Exception, node: str) -> MatrixError:
    cause = getattr(error, "cause", None) or error
    if isinstance(cause, MatrixError):
        return cause
    return InfrastructureError(f"on {node}: {str(cause).strip() or type(cause).__name__}")


def node_affinity(ray_id: str) -> Any:
    """Hard affinity: if the node is gone the task fails, where otherwise it would wait for ever."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(ray_id, soft=False)


@cache
def _attempt(cpu: float, memory: float, gpus: float, ray_id: str | None) -> Any:
    import ray

    return ray.remote(
        max_retries=0,  # Retries are the driver's: a silent one would hide a crash.
        max_calls=0,
        num_cpus=cpu,
        num_gpus=gpus,
        memory=memory,
        scheduling_strategy=node_affinity(ray_id) if ray_id else "DEFAULT",
    )(run_attempt)


class NodeGroup(Protocol):
    @property
    def nodes(self) -> Sequence[Node]:
        """Those that have died stay, and new ones are added."""

    def find_devices(self) -> None: ...

    def start(self, on_change: Callable[[], None]) -> None:
        """Begin to get ready for attempts. It may be called again and again."""

    async def ready(self) -> None: ...


class LocalRay:
    """A Ray of this run's own, on loopback. A run that executes nothing never starts it."""

    def __init__(self, home: LocalNode) -> None:
        self.nodes = [home]
        self._has_looked = False
        self._daemon: RayProcess | None = None
        self._attached: Future[None] = Future()

    def find_devices(self) -> None:
        if not self._has_looked:
            (home,), self._has_looked = self.nodes, True
            home.machine = NodeResources.here(contained=home.uv.sandbox.is_container)

    def start(self, on_change: Callable[[], None]) -> None:
        if not self._daemon:
            token = ray_process.private_token()
            os.environ.update(ray_process.ray_variables(token))
            self._daemon = RayProcess(ip=LOOPBACK, cpu=int(self.nodes[0].machine.cpu), token=token)
            self._attached = ThreadPoolExecutor(1).submit(_attach, self._daemon)

    async def ready(self) -> None:
        if not self._attached.done():
            await asyncio.shield(asyncio.wrap_future(self._attached))
        self._attached.result()

    def close(self) -> None:
        if self._daemon:
            # Ray ends a driver whose node goes away under it.
            if wait([self._attached], timeout=60).done:
                detach()
            self._daemon.stop()


def _attach(daemon: RayProcess) -> None:
    import ray  # noqa: F401  While the node starts.

    attach(daemon.address(), daemon.home)
