"""One run's use of one node, apart from the attempts: its cache, its engine and its transfers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from matrix.cache import parcels, sources
from matrix.cache.files import File
from matrix.cache.parcels import Entry
from matrix.cache.uv import Uv
from matrix.errors import InfrastructureError, InputError
from matrix.worker.conduit import Inlet, Outlet
from matrix.worker.execute import Spec, prepare

Cargo = Sequence[Entry] | str
"""Entries of the cache, or an image."""


class Site:
    def __init__(self, uv: Uv) -> None:
        self.uv = uv
        self._outlets: dict[str, Outlet] = {}
        self._inlets: dict[str, Inlet] = {}

    def missing(self, entries: Sequence[Entry]) -> list[Entry]:
        """The others stay until the run ends."""
        return parcels.missing(self.uv.cache, entries)

    def prepare(self, spec: Spec, links: tuple[File, ...] = ()) -> None:
        """`links` stand for the driver's `--find-links` folders."""
        uv = self.uv
        if links:
            folder = sources.folder(uv.cache, sources.keep_local(uv.cache, links))
            uv = replace(
                uv, indexes=replace(uv.indexes, find_links=(*uv.indexes.pages, str(folder)))
            )
        try:
            prepare(uv, spec)
        except InputError as error:
            # The driver has found the input sound, so it is this node that lacks something.
            raise InfrastructureError(str(error)) from error

    def layers(self, image: str) -> list[str]:
        """What tells two builds of an image apart; empty if the engine has none."""
        from matrix.sandbox import shipping

        return shipping.layers(image)

    def open_outlet(self, transfer: str, cargo: Cargo) -> None:
        if isinstance(cargo, str):
            from matrix.sandbox import shipping

            self._outlets[transfer] = Outlet(partial(shipping.save, cargo))
        else:
            self._outlets[transfer] = Outlet(partial(parcels.pack, self.uv.cache, cargo))

    def open_inlet(self, transfer: str, cargo: Cargo) -> None:
        if isinstance(cargo, str):
            from matrix.sandbox import shipping

            self._inlets[transfer] = Inlet(shipping.load)
        else:
            self._inlets[transfer] = Inlet(partial(parcels.unpack, self.uv.cache, cargo))

    def read(self, transfer: str) -> bytes:
        return self._outlets[transfer].read()

    def write(self, transfer: str, chunk: bytes) -> bool:
        return self._inlets[transfer].write(chunk)

    def end(self, transfer: str) -> None:
        for conduit in (self._outlets.pop(transfer, None), self._inlets.pop(transfer, None)):
            if conduit:
                conduit.close()
