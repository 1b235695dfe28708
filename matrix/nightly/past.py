"""What a job's completed nights knew and said."""

from collections.abc import Iterable
from dataclasses import dataclass

from matrix.baseline import Baseline
from matrix.db import nights
from matrix.db.connection import Database
from matrix.db.read import Row
from matrix.lab.lab import Session
from matrix.records import Finding, Result
from matrix.verdicts.signature import Fault


@dataclass(frozen=True, kw_only=True)
class Past:
    reported: Baseline
    searched: Baseline
    """Without the nights whose search was cut short, so that tonight takes it up again."""
    alarms: list[Row]
    findings: set[tuple[str | None, ...]]

    @classmethod
    def of(cls, session: Session, db: Database) -> "Past":
        job = session.job
        return cls(
            reported=Baseline(job, session.axes, nights.results(db, job.name)),
            searched=Baseline(job, session.axes, nights.results(db, job.name, only_searched=True)),
            alarms=nights.alarms(db, job.name),
            findings=nights.findings(db, job.name),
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

    def unannounced(self, findings: Iterable[Finding], swept: Iterable[Result]) -> list[Finding]:
        """Work that a budget put off meets old boundaries again. One that has come back is news."""
        earlier = self.reported.evidence.earlier
        turned = {
            signature
            for result in swept
            if result.cell in earlier and result.status.is_evidence
            for signature in {earlier[result.cell]["signature"]} ^ {_signature(result.fault)}
        }
        return [
            f
            for f in findings
            for signature in [_signature(f.attempt.fault if f.attempt else None)]
            if signature in turned
            or (f.kind, f.axis, f.before, f.after, f.stage, signature) not in self.findings
        ]


def _signature(fault: Fault | None) -> str | None:
    return fault.signature if fault else None
