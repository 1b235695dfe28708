"""Machines for the terminal: a cluster's nodes, what each can run, and what its cache holds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from matrix.cache.gc import GcResult
from matrix.db.read import Row
from matrix.formatting import count, format_bytes, printable

if TYPE_CHECKING:
    from matrix.executor.doctor import Check
    from matrix.executor.ray_head import RayNode

COLOURS = {"ok": "green", "missing": "yellow", "broken": "red"}


def node_rows(nodes: Sequence["RayNode"]) -> list[Row]:
    """Return the nodes as JSON, less the dead ones with no cores, which were only drivers."""
    return [
        {"host": n.host, "ip": n.ip, "head": n.is_head, "alive": n.is_alive, "cpu": cpu}
        for n in nodes
        if (cpu := n.resources.get("CPU", 0)) or n.is_alive
    ]


def cluster_report(address: str, nodes: Sequence[Row]) -> Iterator[RenderableType]:
    """Yield the table of a cluster's nodes."""
    table = Table("host", "address", "cores", "state", box=None)
    for node in nodes:
        state = ("alive" if node["alive"] else "dead") + ", head" * node["head"]
        table.add_row(Text(node["host"]), node["ip"], f"{node['cpu']:g}", state)
    yield table
    alive = [node["cpu"] for node in nodes if node["alive"]]
    yield f"{address}: {count(len(alive), 'node')} alive, with {count(int(sum(alive)), 'core')}."


def doctor_report(nodes: Mapping[str, Sequence["Check"]]) -> Iterator[RenderableType]:
    """Yield the results of `matrix doctor` for each node."""
    for name, checks in nodes.items():
        yield Text(name, "bold")
        for check in checks:
            health = (f"  {check.health:<9}", COLOURS[check.health])
            yield Text.assemble(health, f"{check.name:<18}", printable(check.detail))


def gc_report(nodes: Mapping[str, GcResult], limit: int) -> Iterator[RenderableType]:
    """Yield what `matrix gc` freed on each node."""
    for name, done in nodes.items():
        kept = " A run is using the rest." * (done.after > limit and done.is_in_use)
        freed = format_bytes(done.before - done.after)
        yield f"{name}: freed {freed}; the cache holds {format_bytes(done.after)}.{kept}"
