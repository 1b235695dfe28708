"""Which CUDA a lock holds, and which GPUs can run it."""

import re
from collections.abc import Mapping

DRIVERS = {11: "450.80.02", 12: "525.60.13", 13: "580"}
"""The oldest driver that runs every release of a CUDA generation."""
CAPABILITIES = {11: "3.5", 12: "5.0", 13: "7.5"}


def unsuited(packages: Mapping[str, str], driver: str, capability: str) -> str | None:
    """Why a lock cannot run on a GPU. An unknown driver or capability is "", and no obstacle."""
    found = (re.fullmatch(r"nvidia-cuda-runtime(?:-cu(\d+))?", name) for name in packages)
    for cuda in sorted(int(m[1] or packages[m[0]].split(".")[0]) for m in found if m):
        if driver and _numbers(driver) < _numbers(DRIVERS.get(cuda, "")):
            return f"CUDA {cuda} needs driver {DRIVERS[cuda]} or newer, not {driver}"
        if capability and _numbers(capability) < _numbers(CAPABILITIES.get(cuda, "")):
            return f"CUDA {cuda} needs compute capability {CAPABILITIES[cuda]}, not {capability}"
    return None


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
