"""The nodes of a cluster, each reached through an agent, as they come and go during a run."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from matrix.envs.index_settings import IndexSettings
from matrix.envs.uv import Uv
from matrix.errors import InfrastructureError, MatrixError
from matrix.executor.node import NodeAgent, code_digest
from matrix.executor.nodes import RemoteNode, as_matrix_error, node_affinity
from matrix.executor.ray_head import RayHead, RayNode, attach, detach
from matrix.executor.ray_process import RayProcess
from matrix.executor.resources import NodeResources

PATIENCE = 120
WATCH_SECONDS = 1
MAX_MISSED_HEARTBEATS = 2
"""Of 15 s each. After a minute without its head, Ray would end the driver without a word."""


@dataclass(frozen=True)
class NodeConnection:
    name: str
    member: RayNode
    actor: Any
    has_engine: bool

    async def ask(self, method: str, *arguments: object, patience: int | None = PATIENCE) -> Any:
        return await _answer(getattr(self.actor, method).remote(*arguments), self.name, patience)


@contextmanager
def open_cluster(address: str, notice: Callable[[str], None]) -> Iterator["Cluster"]:
    head = RayHead.reach(address)
    with ExitStack() as stack:
        if not (home := head.home_here()):
            guest = RayProcess(ip=head.own_ip, cpu=0, token=head.token, head=head.address)
            stack.callback(guest.stop)
            guest.address()
            home = str(guest.home)
        stack.callback(detach)
        attach(head.address, home)
        cluster = Cluster(head, notice)
        stack.callback(cluster.close)
        cluster.contacts = asyncio.run(cluster.meet(head.members()))
        yield cluster


@dataclass
class Cluster:
    head: RayHead
    notice: Callable[[str], None]
    contacts: list[NodeConnection] = field(default_factory=list)
    nodes: list[RemoteNode] = field(default_factory=list)
    _names: dict[str, str] = field(default_factory=dict)
    _settings: tuple[str, IndexSettings] = ("", IndexSettings())
    _watcher: asyncio.Task[None] | None = None

    async def meet(self, members: list[RayNode]) -> list[NodeConnection]:
        """Those that are new, can run attempts, and have the same matrix."""
        new = [m for m in members if m.is_alive and m.resources.get("CPU")]
        new = [member for member in new if member.id not in self._names]
        for member in new:
            names = (member.host, f"{member.host}/{member.id[:6]}")
            self._names[member.id] = next(n for n in names if n not in self._names.values())
        return list(filter(None, await asyncio.gather(*map(self._meet, new))))

    def open(self, uv: Uv) -> None:
        """Every node uses the driver's kind of sandbox and its indexes."""
        self._settings = (uv.sandbox.kind, replace(uv.indexes, find_links=tuple(uv.indexes.pages)))
        asyncio.run(self._enlist(self.contacts))
        if not self.nodes:
            raise InfrastructureError(f"no node of the cluster at {self.head.address} can be used.")

    def find_devices(self) -> None:
        """Each agent did so as it opened."""

    def start(self, on_change: Callable[[], None]) -> None:
        self._watcher = self._watcher or asyncio.create_task(self._watch(on_change))

    async def ready(self) -> None:
        """It has been since it opened."""

    def close(self) -> None:
        import ray

        if closing := [node.actor.close.remote() for node in self.nodes if node.is_alive]:
            ray.wait(closing, num_returns=len(closing), timeout=10)

    async def _meet(self, member: RayNode) -> NodeConnection | None:
        import ray

        name = self._names[member.id]
        options = {
            "num_cpus": 0,
            "max_concurrency": 64,
            "scheduling_strategy": node_affinity(member.id),
        }
        actor: Any = ray.remote(NodeAgent).options(**options).remote()
        try:
            code, has_engine = await _answer(actor.introduce.remote(), name)
        except MatrixError as error:
            self.notice(f"{name} is left out. Is matrix installed there? {_last_line(error)}")
            return None
        if code != code_digest():
            self.notice(f"{name} is left out: it has another release of matrix.")
            return None
        return NodeConnection(name, member, actor, has_engine)

    async def _enlist(self, contacts: list[NodeConnection]) -> None:
        self.nodes += filter(None, await asyncio.gather(*map(self._open, contacts)))

    async def _open(self, contact: NodeConnection) -> RemoteNode | None:
        try:
            inventory = await contact.ask("open", *self._settings)
        except MatrixError as error:
            self.notice(f"{contact.name} is left out: {_last_line(error)}")
            return None
        inventory = replace(inventory, machine=as_ray_has_it(inventory.machine, contact))
        member = contact.member
        return RemoteNode(
            contact.actor, inventory, ray_id=member.id, ray_counts_gpus=not member.is_ours
        )

    async def _watch(self, on_change: Callable[[], None]) -> None:
        joining: set[asyncio.Task[None]] = set()

        async def join(members: list[RayNode]) -> None:
            await self._enlist(await self.meet(members))
            on_change()

        silences = 0
        while silences < MAX_MISSED_HEARTBEATS:
            try:
                members, silences = await asyncio.to_thread(self.head.members), 0
            except InfrastructureError:
                silences += 1
                continue
            self._keep_only({member.id for member in members if member.is_alive})
            joining = {asyncio.create_task(join(members)), *(t for t in joining if not t.done())}
            await asyncio.sleep(WATCH_SECONDS)
        self.notice(f"The head at {self.head.address} died or was cut off.")
        self._keep_only(set())
        on_change()

    def _keep_only(self, alive: set[str]) -> None:
        for node in self.nodes:
            if node.is_alive and node.ray_id not in alive:
                self.notice(f"The node {node.machine.name} died or was cut off.")
                node.lose()


def as_ray_has_it(machine: NodeResources, contact: NodeConnection) -> NodeResources:
    """On someone else's node Ray hands out the GPUs, blind to their models: they must be alike."""
    resources, devices = contact.member.resources, machine.devices
    if not contact.member.is_ours:
        gpus = [device for device in devices if "gpu" in device.kinds]
        usable = int(resources.get("GPU", 0)) * (len({gpu.hardware for gpu in gpus}) == 1)
        devices = tuple(device for device in devices if device not in gpus[usable:])
    memory = resources.get("memory", 0)
    return NodeResources(name=contact.name, cpu=resources["CPU"], memory=memory, devices=devices)


async def _answer(reference: Any, node: str, patience: int | None = PATIENCE) -> Any:
    from ray.exceptions import RayError

    try:
        return await asyncio.wait_for(reference, patience)
    except (RayError, TimeoutError) as error:
        raise as_matrix_error(error, node) from None


def _last_line(error: MatrixError) -> str:
    return str(error).rpartition("\n")[2]
