"""A device, and what a stage asks of a node."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple, Self

KINDS = ("gpu", "vulkan", "edgetpu")


class Hardware(NamedTuple):
    """What must be equal for the results of two devices to be compared."""

    model: str
    driver: str

    def __str__(self) -> str:
        return self.model + f", driver {self.driver}" * bool(self.driver)


@dataclass(frozen=True, kw_only=True)
class Device:
    name: str
    """Unique on its node, such as `gpu-0`."""
    kinds: tuple[str, ...]
    """An NVIDIA card can be both `gpu` and `vulkan`, and is then still one device."""
    model: str
    driver: str = ""
    memory: int = 0
    capability: str = ""
    uuid: str = ""
    path: str = ""
    is_software: bool = False

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.model, self.driver)

    def __str__(self) -> str:
        facts = [str(self.hardware)]
        facts += [in_bytes(self.memory)] * bool(self.memory)
        facts += [f"compute capability {self.capability}"] * bool(self.capability)
        return ", ".join(facts)


@dataclass(frozen=True, kw_only=True)
class Demand:
    cpu: float = 1
    memory: float = 0
    kind: str = ""
    """Of device; empty for a stage that needs none."""
    amount: float = 0
    """A fraction of one device, or a number of whole ones."""
    model: str = ""
    device_memory: float = 0
    hardware: str = ""
    """Set by the planner, so that every cell meets the same model and driver."""
    nodes: frozenset[str] = frozenset()
    """If any of these is alive and suits it, one of them."""

    @classmethod
    def of(cls, resources: Mapping[str, float], hardware: str = "") -> Self:
        """The demand of a stage that once held these."""
        kind = next((kind for kind in KINDS if kind in resources), "")
        cpu, memory, amount = (resources.get(name, 0) for name in ("cpu", "memory", kind))
        return cls(cpu=cpu, memory=memory, kind=kind, amount=amount, hardware=hardware)

    @property
    def count(self) -> int:
        return ceil(self.amount)

    @property
    def resources(self) -> dict[str, float]:
        amounts = {"cpu": self.cpu, "memory": self.memory, self.kind: self.amount}
        return {name: float(amount) for name, amount in amounts.items() if amount}

    def accepts(self, device: Device) -> bool:
        # By whole words: an A10 is no A100.
        model = rf"(?<![a-z0-9]){re.escape(self.model)}(?![a-z0-9])" if self.model else ""
        return (
            self.kind in device.kinds
            and self.hardware in ("", str(device.hardware))
            and self.device_memory <= device.memory
            and bool(re.search(model, device.model, re.IGNORECASE))
        )

    def share_of(self, device: Device) -> float:
        """A fraction grows to cover the memory that was asked for."""
        for_memory = self.device_memory / device.memory if self.device_memory else 0
        return ceil(round(100 * max(min(self.amount, 1), for_memory), 6)) / 100

    def __str__(self) -> str:
        parts = [f"{self.cpu:g} cpu", *[f"{in_bytes(self.memory)} of memory"] * bool(self.memory)]
        if self.kind:
            parts.append(
                f"{self.amount:g} {self.kind}"
                + f' of the model "{self.model}"' * bool(self.model)
                + f" with {in_bytes(self.device_memory)}" * bool(self.device_memory)
            )
        return " and ".join(parts)


def in_bytes(size: float) -> str:
    return f"{size / (1 << 30):,.1f} GB" if size >= 1 << 30 else f"{size / (1 << 20):.0f} MB"
