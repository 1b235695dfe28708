"""The nodes of a run, and the Ray that joins them. This one is the driver's machine alone."""

import asyncio
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol

from matrix.devices.machine import Machine
from matrix.scheduler import settings
from matrix.scheduler.head import attach, detach
from matrix.scheduler.nodes import Home, Node
from matrix.scheduler.starter import Daemon

LOOPBACK = "127.0.0.1"


class Fleet(Protocol):
    @property
    def nodes(self) -> Sequence[Node]:
        """Those that have died stay, and new ones are added."""

    def find_devices(self) -> None: ...

    def start(self, on_change: Callable[[], None]) -> None:
        """Begin to get ready for attempts. It may be called again and again."""

    async def ready(self) -> None: ...


class Solo:
    """A Ray of this run's own, on loopback. A run that executes nothing never starts it."""

    def __init__(self, home: Home) -> None:
        self.nodes = [home]
        self._has_looked = False
        self._daemon: Daemon | None = None
        self._attached: Future[None] = Future()

    def find_devices(self) -> None:
        if not self._has_looked:
            (home,), self._has_looked = self.nodes, True
            home.machine = Machine.here(contained=home.uv.sandbox.kind == "docker")

    def start(self, on_change: Callable[[], None]) -> None:
        if not self._daemon:
            token = settings.private_token()
            os.environ.update(settings.variables(token))
            self._daemon = Daemon(ip=LOOPBACK, cpu=int(self.nodes[0].machine.cpu), token=token)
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


def _attach(daemon: Daemon) -> None:
    import ray  # noqa: F401  While the node starts.

    attach(daemon.address(), daemon.home)
