"""The nodes of a cluster, each reached through an agent, as they come and go during a run."""

import asyncio
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from matrix.cache.gc import enforce_limit
from matrix.envs.index_settings import IndexSettings
from matrix.envs.installer import Installer
from matrix.errors import InfrastructureError, MatrixError
from matrix.executor.agent import code_digest
from matrix.executor.autoscaling import MAX_WAIT_SECONDS, NodeRequests, Placeholders, bundle_for
from matrix.executor.devices import ResourceDemand
from matrix.executor.nodes import RemoteNode, Workload, as_matrix_error, end_agent, start_agent
from matrix.executor.ray_head import RayHead, RayNode, attach, detach
from matrix.executor.ray_process import RayProcess
from matrix.executor.resources import NodeResources

GC_SECONDS = 300
TIMEOUT = 120
WATCH_SECONDS = 1
IDLE_SECONDS = 10
"""How long a worker is held without work. The autoscaler's own idle timeout starts then."""
MAX_MISSED_HEARTBEATS = 2
"""Each takes 15 s. After a minute without its head, Ray would end the driver without a word."""


@dataclass(frozen=True)
class NodeConnection:
    """The agent on one node, which has answered and has the driver's release of matrix."""

    name: str
    ray_node: RayNode
    actor: Any
    has_engine: bool

    async def call(self, method: str, *arguments: object, timeout: int | None = TIMEOUT) -> Any:
        """Call a method of the node's `NodeAgent`."""
        return await _answer(getattr(self.actor, method).remote(*arguments), self.name, timeout)


@contextmanager
def open_cluster(address: str, notice: Callable[[str], None]) -> Iterator["Cluster"]:
    """Join the cluster as a driver, if need be through a temporary node that has no cores."""
    head = RayHead.reach(address)
    with ExitStack() as stack:
        if not (temp_dir := head.local_temp_dir()):
            own = RayProcess(ip=head.own_ip, cpu=0, token=head.token, head=head.address)
            stack.callback(own.stop)
            own.address()
            temp_dir = str(own.temp_dir)
        stack.callback(detach)
        attach(head.address, temp_dir)
        ray_nodes = head.ray_nodes()
        # Ray does not say whether an autoscaler can add nodes. Only our own head surely has none.
        cluster = Cluster(head, notice, is_autoscaled=not ray_nodes[0].is_ours)
        stack.callback(cluster.close)
        cluster.connections = asyncio.run(cluster.connect(ray_nodes))
        yield cluster


@dataclass
class Cluster:
    """The `NodeGroup` of a run with `--address`. It watches the head for nodes that come and go."""

    head: RayHead
    notice: Callable[[str], None]
    is_autoscaled: bool
    connections: list[NodeConnection] = field(default_factory=list)
    nodes: list[RemoteNode] = field(default_factory=list)
    _names: dict[str, str] = field(default_factory=dict)
    _settings: tuple[str, IndexSettings] = ("", IndexSettings())
    _watcher: asyncio.Task[None] | None = None
    _placeholders: Placeholders = field(default_factory=Placeholders)
    _releasing: dict[RemoteNode, asyncio.Task[None]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._requests = NodeRequests(self.nodes, self.notice)

    def wait_for_first_node(self) -> None:
        """If no node has cores yet, ask for one and wait. It decides which sandbox a run uses."""
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        while not self._names:
            if time.monotonic() > deadline:
                raise InfrastructureError(f"no worker joined the cluster at {self.head.address}.")
            self.notice(
                f"The cluster has no workers yet. Waiting up to {MAX_WAIT_SECONDS // 60} minutes."
            )
            self._placeholders.show({bundle_for(ResourceDemand()): 1}, known=())
            time.sleep(WATCH_SECONDS)
            self.connections = asyncio.run(self.connect(self.head.ray_nodes()))

    async def connect(self, ray_nodes: list[RayNode]) -> list[NodeConnection]:
        """Start an agent on each new node that has cores. Returns those with the same matrix."""
        new = [n for n in _usable(ray_nodes) if n.id not in self._names]
        for ray_node in new:
            names = (ray_node.host, f"{ray_node.host}/{ray_node.id[:6]}")
            self._names[ray_node.id] = next(n for n in names if n not in self._names.values())
        return list(filter(None, await asyncio.gather(*map(self._connect, new))))

    def open(self, installer: Installer) -> None:
        """Open each connected node for attempts, with the driver's kind of sandbox and indexes."""
        self._settings = (
            installer.sandbox.kind,
            replace(installer.indexes, find_links=tuple(installer.indexes.pages)),
        )
        asyncio.run(self._open_all(self.connections))
        if not self.nodes:
            raise InfrastructureError(f"no node of the cluster at {self.head.address} can be used.")

    def find_devices(self) -> None:
        """Nothing to do: each agent found its devices as it opened."""

    def start(self, workload: Workload) -> None:
        self._watcher = self._watcher or asyncio.create_task(self._watch(workload))

    async def grow(self, demand: ResourceDemand) -> bool:
        return self.is_autoscaled and await self._requests.wait_for(demand)

    async def ready(self) -> None:
        """Nothing to wait for: the nodes are ready once they are open."""

    def close(self) -> None:
        """Have each living node close its sandbox, and then keep its cache under its size."""
        import ray

        actors = (node.actor for node in self.nodes if node.is_alive and node.actor)
        if closing := {actor.close.remote(): actor for actor in actors}:
            closed, _ = ray.wait(list(closing), num_returns=len(closing), timeout=10)
            if closed and not sys.exception():
                calls = [closing[done].apply.remote(enforce_limit) for done in closed]
                ray.wait(calls, num_returns=len(calls), timeout=GC_SECONDS)

    async def _connect(self, ray_node: RayNode) -> NodeConnection | None:
        name, actor = self._names[ray_node.id], start_agent(ray_node.id)
        try:
            code, has_engine = await _answer(actor.introduce.remote(), name)
        except MatrixError as error:
            self.notice(f"{name} is left out. Is matrix installed there? {_last_line(error)}")
            return None
        if code != code_digest():
            self.notice(f"{name} is left out: it has another release of matrix.")
            return None
        return NodeConnection(name, ray_node, actor, has_engine)

    async def _open_all(self, connections: list[NodeConnection]) -> None:
        self.nodes += filter(None, await asyncio.gather(*map(self._open_node, connections)))

    async def _open_node(self, connection: NodeConnection) -> RemoteNode | None:
        try:
            state = await connection.call("open", *self._settings)
        except MatrixError as error:
            self.notice(f"{connection.name} is left out: {_last_line(error)}")
            end_agent(connection.actor)
            return None
        state = replace(state, resources=_as_ray_counts(state.resources, connection))
        return RemoteNode(connection.actor, state, connection.ray_node, self._settings)

    async def _watch(self, workload: Workload) -> None:
        joining: set[asyncio.Task[None]] = set()

        async def join(ray_nodes: list[RayNode]) -> None:
            await self._open_all(await self.connect(ray_nodes))
            workload.nodes_changed()

        missed = 0
        while missed < MAX_MISSED_HEARTBEATS:
            try:
                ray_nodes = await asyncio.to_thread(self.head.ray_nodes)
                if self._requests.is_waiting and await asyncio.to_thread(self.head.is_adding_nodes):
                    self._requests.growing_at = time.monotonic()
            except InfrastructureError:
                missed += 1
                continue
            missed = 0
            self._mark_dead_except({ray_node.id for ray_node in ray_nodes if ray_node.is_alive})
            workload.nodes_changed()
            joining = {task for task in joining if not task.done()}
            if any(node.id not in self._names for node in _usable(ray_nodes)):
                joining.add(asyncio.create_task(join(ray_nodes)))
            if joining:  # What waits may be about to start, so it is not asked for twice.
                self._requests.growing_at = time.monotonic()
            elif self.is_autoscaled:
                self._scale(workload, _usable(ray_nodes))
            await asyncio.sleep(WATCH_SECONDS)
        self.notice(f"The head at {self.head.address} died or was cut off.")
        self.is_autoscaled = False
        self._mark_dead_except(set())
        workload.nodes_changed()

    def _scale(self, workload: Workload, ray_nodes: list[RayNode]) -> None:
        """Show the autoscaler what waits, and let go of the workers that are idle."""
        used = {node.ray_node.id for node in self.nodes if node.is_alive}
        self._requests.left_out = [node for node in ray_nodes if node.id not in used]
        bundles = self._requests.bundles(workload.waiting())
        self._placeholders.show(bundles, [node.id for node in ray_nodes])
        for node in self.nodes:
            is_held = node.is_alive and node.actor and not node.ray_node.is_head
            if is_held and node.idle_seconds > IDLE_SECONDS and not workload.needs(node):
                self._releasing[node] = asyncio.create_task(node.release())

    def _mark_dead_except(self, alive: set[str]) -> None:
        for node in self.nodes:
            if node.is_alive and node.ray_node.id not in alive:
                node.has_left = not node.actor
                how = "was idle, and has left" if node.has_left else "died or was cut off"
                self.notice(f"The node {node.name} {how}.")
                node.mark_dead()


def _usable(ray_nodes: list[RayNode]) -> list[RayNode]:
    return [node for node in ray_nodes if node.is_alive and node.resources.get("CPU")]


def _as_ray_counts(found: NodeResources, connection: NodeConnection) -> NodeResources:
    """The node's resources as far as Ray will grant them.

    On someone else's node Ray hands out the GPUs, blind to their models: they must be alike.
    """
    counted, devices = connection.ray_node.resources, found.devices
    if not connection.ray_node.is_ours:
        gpus = [device for device in devices if "gpu" in device.kinds]
        usable = int(counted.get("GPU", 0)) * (len({gpu.hardware for gpu in gpus}) == 1)
        devices = tuple(device for device in devices if device not in gpus[usable:])
    cpu, memory = counted["CPU"], counted.get("memory", 0)
    return replace(found, name=connection.name, cpu=cpu, memory=memory, devices=devices)


async def _answer(reference: Any, node: str, timeout: int | None = TIMEOUT) -> Any:
    from ray.exceptions import RayError

    try:
        return await asyncio.wait_for(reference, timeout)
    except (RayError, TimeoutError) as error:
        raise as_matrix_error(error, node) from None


def _last_line(error: MatrixError) -> str:
    return str(error).rpartition("\n")[2]
