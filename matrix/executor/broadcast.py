"""Calls one function on each node of a cluster, or without a cluster on the driver."""

import asyncio
import socket
from collections.abc import Callable
from typing import TypeVar

from matrix.errors import InfrastructureError, MatrixError

T = TypeVar("T")


def on_each_node(address: str | None, function: Callable[[], T]) -> tuple[dict[str, T], list[str]]:
    """Call the function on each node. Returns the answers by node name, and the others' errors."""
    if not address:
        return {socket.gethostname(): function()}, []
    from matrix.executor.cluster import NodeConnection, open_cluster

    answers: dict[str, T] = {}
    problems: list[str] = []

    async def send(connection: NodeConnection) -> None:
        try:
            answers[connection.name] = await connection.call("apply", function, timeout=None)
        except MatrixError as error:
            problems.append(f"{connection.name}: {error}")

    async def send_all(connections: list[NodeConnection]) -> None:
        await asyncio.gather(*map(send, connections))

    with open_cluster(address, problems.append) as cluster:
        asyncio.run(send_all(cluster.connections))
    if not (answers or problems):
        raise InfrastructureError(f"no node of the cluster at {address} has any cores.")
    return dict(sorted(answers.items())), problems
