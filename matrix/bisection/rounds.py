"""Measures cells in turn, so that what the machine does meanwhile favours none of them."""

import random
from collections.abc import Collection, Iterable, Mapping

from matrix.failures.status import Status
from matrix.records import USAGE, Attempt, Cell
from matrix.runner.cell_runner import CellRunner

Measurement = Mapping[str, Attempt]
"""One execution of a cell: the attempt of each stage that ran to its end."""
MAX_FAILED_ROUNDS = 3
"""A cell that gives no measurement this often is not measured further."""


def is_noisy(metric: str) -> bool:
    """Whether a metric, named without its stage, is a time or an amount of memory."""
    return metric in USAGE or is_time(metric)


def is_time(metric: str) -> bool:
    """Whether a metric's name says that it is a time."""
    return metric.endswith(("seconds", "_ms"))


def measurements(runner: CellRunner, cell: Cell, stages: Collection[str]) -> list[Measurement]:
    """Every execution of a cell in which all of these stages ran to their end, oldest first."""
    return [
        trial.path
        for trial in runner.trials(cell, stages)
        if trial.path.keys() >= set(stages)
        and all(a.status in (Status.PASS, Status.MISMATCH) for a in trial.path.values())
    ]


async def run_round(
    runner: CellRunner, cells: Iterable[Cell], *, fresh: frozenset[str], stages: Collection[str]
) -> dict[Cell, Measurement]:
    """Execute the `fresh` stages of each cell once more, and return its attempts of `stages`.

    A cell that failed is left out. The order is drawn anew each time: any fixed one, even
    A B B A, has a load that keeps step with it, and the statistics assume the draw.
    """
    order = list(dict.fromkeys(cells))
    random.shuffle(order)
    found = {}
    for cell in order:
        known = measurements(runner, cell, stages)
        await runner.repeat(cell, fresh, execute=True)
        for measurement in measurements(runner, cell, stages):
            if measurement not in known:
                found[cell] = measurement
    return found
