"""Which hardware a demand gets. It is one model and driver for a whole run, so that a difference
between two devices is never blamed on a release."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from matrix.devices.device import Demand, Device
from matrix.devices.machine import Machine
from matrix.errors import Unplaceable

NODES_NAMED = 4


def choose(demand: Demand, machines: Sequence[Machine]) -> Device | None:
    """An example of the chosen hardware; None for a demand that needs no device.

    Real before software, then the newest driver, which suits most releases, then the commonest.
    """
    fitting = [
        device
        for machine in machines
        for device in machine.devices
        if demand.accepts(device) and machine.suits(replace(demand, hardware=str(device.hardware)))
    ]
    if not (fitting if demand.kind else any(machine.suits(demand) for machine in machines)):
        offers = [machine.offer(demand.kind) for machine in machines[:NODES_NAMED]]
        raise Unplaceable(f"it needs {demand}, but {'. '.join(offers)}. See `matrix doctor`.")
    counts = Counter(device.hardware for device in fitting)

    def merit(device: Device) -> tuple[bool, list[int], int, str]:
        driver = [int(number) for number in re.findall(r"\d+", device.driver)]
        return not device.is_software, driver, counts[device.hardware], device.model

    return max(fitting, key=merit, default=None)
