"""Does one thing on this machine, or on each node of a cluster."""

import asyncio
import socket
from collections.abc import Callable
from typing import TypeVar

from matrix.errors import InfrastructureError, MatrixError

T = TypeVar("T")


def on_each_node(address: str | None, errand: Callable[[], T]) -> tuple[dict[str, T], list[str]]:
    """Each node's answer by its name, and why any others gave none."""
    if not address:
        return {socket.gethostname(): errand()}, []
    from matrix.executor.cluster import NodeConnection, open_cluster

    answers: dict[str, T] = {}
    problems: list[str] = []

    async def send(contact: NodeConnection) -> None:
        try:
            answers[contact.name] = await contact.ask("do", errand, patience=None)
        except MatrixError as error:
            problems.append(f"{contact.name}: {error}")

    async def send_all(contacts: list[NodeConnection]) -> None:
        await asyncio.gather(*map(send, contacts))

    with open_cluster(address, problems.append) as cluster:
        asyncio.run(send_all(cluster.contacts))
    if not (answers or problems):
        raise InfrastructureError(f"no node of the cluster at {address} has any cores.")
    return dict(sorted(answers.items())), problems
