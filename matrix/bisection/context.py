"""All that a search sees of a run. It has no part in nodes, sandboxes or the database."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from matrix.config.job import Axis, Job
from matrix.progress import Progress
from matrix.records import Finding
from matrix.runner.cell_runner import CellRunner
from matrix.runner.locks import LockResolver
from matrix.runner.outside_changes import OutsideChanges
from matrix.runner.planner import Planner
from matrix.runner.prefetch import Prefetcher


class FindingLog(Protocol):
    """The findings of this run and of earlier ones, and the logs behind them."""

    run: int

    def save_findings(self, findings: Sequence[Finding]) -> None:
        """Replace this run's findings so far."""

    def log_of(self, uid: str) -> str:
        """The log of an attempt."""

    def last_reported(self, axis: str, before: str, after: str) -> int:
        """The latest other run that has a finding between these two values, or 0."""


@dataclass(frozen=True, kw_only=True)
class SearchContext:
    """The job that is searched, and the means to run its cells."""

    job: Job
    axes: Mapping[str, Axis]
    runner: CellRunner
    planner: Planner
    """For the recipes of cells whose environments are overridden."""
    prefetcher: Prefetcher
    outside: OutsideChanges
    log: FindingLog
    progress: Progress
    idle_cores: Callable[[], int]
    measuring: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held for a round of measurements, so that those of another search do not come between."""

    @property
    def locks(self) -> LockResolver:
        """Resolves recipes, and reads the indexes."""
        return self.planner.locks
