"""What a job's completed nights knew and said."""

from dataclasses import dataclass

from matrix.baseline import Baseline
from matrix.db import nights
from matrix.db.connection import Database
from matrix.db.read import Row
from matrix.lab.lab import Lab
from matrix.records import Result


@dataclass(frozen=True, kw_only=True)
class Past:
    reported: Baseline
    searched: Baseline
    """Without the nights whose search was cut short, so that tonight takes it up again."""
    alarms: list[Row]

    @classmethod
    def of(cls, lab: Lab, db: Database) -> "Past":
        job = lab.job
        return cls(
            reported=Baseline(job, lab.axes, nights.results(db, job.name)),
            searched=Baseline(job, lab.axes, nights.results(db, job.name, only_searched=True)),
            alarms=nights.alarms(db, job.name),
        )

    def was_raised(self, result: Result) -> bool:
        """Whether a night raised this very failure, and had no time left for this cell."""
        last_seen = self.reported.latest.earlier.get(result.cell, {}).get("run", 0)
        return any(
            night["run"] > last_seen
            and result.outcome in night["raised"]
            and all(value in night["axes"].get(name, ()) for name, value in result.cell.axes)
            for night in self.alarms
        )
