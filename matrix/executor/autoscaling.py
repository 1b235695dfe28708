"""Shows Ray's autoscaler the work that waits in the driver, and waits for the nodes it adds."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from matrix.executor.devices import ResourceDemand
from matrix.executor.nodes import RemoteNode
from matrix.executor.ray_head import RayNode

Bundle = frozenset[tuple[str, float]]
"""Amounts of Ray's resources, by the names that worker groups declare."""
MODEL_PREFIX = "accelerator_type:"
MODEL_SHARE = 0.001
"""A node has 1 of its model's resource, however many GPUs it has. Ray's own tasks ask for this."""
ANSWER_SECONDS = 20
"""An autoscaler looks every 5 s. If it has begun no node after this long, it has none to give."""
MAX_WAIT_SECONDS = 20 * 60
POLL_SECONDS = 0.2


def bundle_for(demand: ResourceDemand) -> Bundle:
    """The demand in Ray's terms. A GPU is Ray's own resource, and other devices are custom ones."""
    names = {"cpu": "CPU", "gpu": "GPU"}
    return frozenset((names.get(name, name), amount) for name, amount in demand.resources.items())


class Placeholders:
    """Empty Ray tasks that only a new node can run, one for each attempt that waits.

    Not `request_resources`: a cluster has one such request, which runs would overwrite, and which
    outlives a killed driver, so that its nodes would never leave.
    """

    def __init__(self) -> None:
        self._tasks: dict[tuple[Bundle, frozenset[str]], list[Any]] = {}

    def show(self, counts: Mapping[Bundle, int], known: Collection[str]) -> None:
        """Have just so many wait for each bundle. `known` are the ids of the present nodes."""
        import ray

        wanted = {(bundle, frozenset(known)): count for bundle, count in counts.items()}
        for key in {*wanted, *self._tasks}:
            tasks, count = self._tasks.pop(key, []), wanted.get(key, 0)
            tasks = tasks and ray.wait(tasks, num_returns=len(tasks), timeout=0)[1]
            for task in tasks[count:]:
                ray.cancel(task)
            if count:
                more = [_placeholder(*key).remote() for _ in range(count - len(tasks))]
                self._tasks[key] = tasks[:count] + more


@cache
def _placeholder(bundle: Bundle, known: frozenset[str]) -> Any:
    import ray

    amounts = dict(bundle)
    return ray.remote(
        max_retries=0,
        max_calls=0,
        num_cpus=amounts.pop("CPU", 0),
        num_gpus=amounts.pop("GPU", 0),
        memory=amounts.pop("memory", 0),
        resources=amounts,
        label_selector={"ray.io/node-id": f"!in({','.join(sorted(known))})"} if known else {},
    )(lambda: None)


@dataclass
class NodeRequests:
    """Decides what to ask an autoscaler for, and when to stop hoping for a node."""

    nodes: Sequence[RemoteNode]
    notice: Callable[[str], None]
    left_out: Sequence[RayNode] = ()
    """The living nodes that the run cannot use."""
    growing_at: float = 0
    """When a node was last seen on its way."""
    _asked: dict[ResourceDemand, Bundle] = field(default_factory=dict)
    _waits: dict[ResourceDemand, asyncio.Task[bool]] = field(default_factory=dict)
    _granted: set[str] = field(default_factory=set)
    """The names of resources with which a request has brought a node."""

    @property
    def is_waiting(self) -> bool:
        """Whether some demand has no node at all, and has not been given up."""
        return bool(self._asked)

    def bundles(self, waiting: Mapping[ResourceDemand, int]) -> Counter[Bundle]:
        """What to ask for now, given how many attempts of each demand wait for a busy node."""
        counts = Counter({b for demand, b in self._asked.items() if self._may_help(b, demand)})
        for demand, count in waiting.items():
            for bundle in self._choices(demand)[:1]:
                counts[bundle] += count
        return counts

    async def wait_for(self, demand: ResourceDemand) -> bool:
        """Wait until a living node suits the demand. After one refusal, it is not asked again."""
        demand = replace(demand, nodes=frozenset())
        if self._is_met(demand):
            return True
        wait = self._waits.get(demand)
        if not wait or (wait.done() and wait.result()):
            wait = self._waits[demand] = asyncio.create_task(self._ask(demand))
        return await asyncio.shield(wait)

    async def _ask(self, demand: ResourceDemand) -> bool:
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        for bundle in self._choices(demand):
            self.notice(f"Asking the cluster for a node with {demand}.")
            self._asked[demand], asked_at = bundle, time.monotonic()
            while not self._is_met(demand) and time.monotonic() < min(
                deadline, max(asked_at, self.growing_at) + ANSWER_SECONDS
            ):
                await asyncio.sleep(POLL_SECONDS)
            del self._asked[demand]
            if self._is_met(demand):
                self._granted.update(dict(bundle))
                return True
        return False

    def _is_met(self, demand: ResourceDemand) -> bool:
        return any(node.is_alive and node.resources.suits(demand) for node in self.nodes)

    def _choices(self, demand: ResourceDemand) -> list[Bundle]:
        """The bundles that could bring a node for this demand, the likeliest first."""
        suited = [node for node in self.nodes if node.resources.suits(demand)]
        devices = [d for node in suited for d in node.resources.devices if demand.accepts(d)]
        is_software = devices and all(device.is_software for device in devices)
        choices = [bundle_for(replace(demand, amount=0) if is_software else demand)]
        models = [
            name for n in suited for name in n.ray_node.resources if name.startswith(MODEL_PREFIX)
        ]
        models += [MODEL_PREFIX + demand.model.upper()] * bool(demand.model)
        if demand.kind == "gpu" and models:
            # A node finds its own model, so that it has one does not show that its group says so.
            model = next((name for name in models if name in self._granted), models[0])
            is_first = model in self._granted or not suited
            choices.insert(0 if is_first else 1, choices[0] | {(model, MODEL_SHARE)})
        return [bundle for bundle in choices if self._may_help(bundle, demand)]

    def _may_help(self, bundle: Bundle, demand: ResourceDemand) -> bool:
        """False if a worker has all of the bundle and yet is no use: more such would be a waste."""
        unsuited = (node.ray_node for node in self.nodes if not node.resources.suits(demand))
        return not any(
            all(node.resources.get(name, 0) >= amount for name, amount in bundle)
            for node in (*self.left_out, *unsuited)
            if not node.is_head
        )
