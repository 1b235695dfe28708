"""Compares tonight's cells with a job's completed nights, and words what has changed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from matrix.db import nights
from matrix.db.database import Database
from matrix.db.read import Row
from matrix.failures.judge import Fault
from matrix.failures.status import Status
from matrix.formatting import error_line
from matrix.records import Finding, Result
from matrix.runner import exit_code
from matrix.runner.baseline import Baseline
from matrix.runner.session import Session

MOST_LINES = 12


@dataclass(frozen=True, kw_only=True)
class PastNights:
    """What a job's completed nights found and reported."""

    reported: Baseline
    searched: Baseline
    """`reported` without the nights whose search was cut short, which tonight resumes."""
    alarms: list[Row]
    findings: set[tuple[str | None, ...]]

    @classmethod
    def of(cls, session: Session, db: Database) -> "PastNights":
        """Read them from the database."""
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
        """Drop the findings that were reported before, unless their failure came or went again.

        Work that a budget put off meets old boundaries again.
        """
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


class ChangeKind(StrEnum):
    """How a cell's result differs from earlier nights."""

    FAILING = "failing"
    FLAKY = "flaky"
    UNTESTABLE = "untestable"
    FIXED = "fixed"
    UNEXPECTED_PASS = "unexpected_pass"

    @property
    def phrase(self) -> str:
        special = {self.FIXED: "fixed", self.UNEXPECTED_PASS: "passing though expected to fail"}
        return special.get(self, f"newly {self}")


@dataclass(frozen=True)
class CellChange:
    """One cell's change. An alarm makes the night exit with 1."""

    kind: ChangeKind
    result: Result
    is_alarm: bool = False


def changes(session: Session, past: PastNights) -> list[CellChange]:
    """Return how tonight's swept cells differ from the completed nights."""
    # A failure whose older neighbours were left for tomorrow could never be judged later.
    new = exit_code.new_failures(session, past.reported, in_doubt=session.left > 0)
    raised = {result.cell for result in new if not past.was_raised(result)}
    outcomes = {result.outcome for result in new if result.cell in raised}

    def is_new(result: Result) -> bool:
        """The other new cells of a bad release fail alike beside each other, and count too."""
        is_alike = result.outcome in outcomes and not result.expected
        known = past.reported.outcomes(result.cell)
        return result.cell in raised or (is_alike and result.outcome not in known)

    def of(result: Result) -> Iterator[CellChange]:
        if result.status is Status.PASS:
            yield from _of_pass(result, past.reported)
        elif not result.status.is_evidence:
            yield from _of_untestable(result, past)
        elif result.status is Status.FLAKY:
            before = [row["status"] for row in past.reported.evidence.of(result.cell)]
            if is_new(result) or Status.FLAKY not in before:
                yield CellChange(ChangeKind.FLAKY, result, is_new(result))
        elif is_new(result):
            yield CellChange(ChangeKind.FAILING, result, is_alarm=True)

    return [change for result in session.swept_results() for change in of(result)]


def _of_pass(result: Result, baseline: Baseline) -> Iterator[CellChange]:
    before = baseline.evidence.of(result.cell)
    passes = [row for row in before if row["status"] == Status.PASS]
    if result.expected and not any(row["expected"] for row in passes):
        yield CellChange(ChangeKind.UNEXPECTED_PASS, result)
    elif before and not passes:
        yield CellChange(ChangeKind.FIXED, result)


def _of_untestable(result: Result, past: PastNights) -> Iterator[CellChange]:
    before = [Status(row["status"]) for row in past.reported.latest.of(result.cell)]
    was_tested = bool(before) and all(status.is_evidence for status in before)
    if was_tested and result.status is not Status.ERROR and not past.was_raised(result):
        yield CellChange(ChangeKind.UNTESTABLE, result, is_alarm=True)


def change_lines(changed: Sequence[CellChange]) -> list[str]:
    """Return one line for each group of cells that changed alike, the alarms first."""
    groups: dict[tuple[ChangeKind, object], list[Result]] = {}
    for change in sorted(changed, key=lambda change: not change.is_alarm):
        groups.setdefault((change.kind, _group(change.result)), []).append(change.result)
    lines = [f"{kind.phrase.capitalize()}: {_example(same)}" for (kind, _), same in groups.items()]
    return _first_lines(lines)


def first_night(session: Session, changed: Sequence[CellChange]) -> list[str]:
    """Return the first night's notes: what fails from the start is no change, but is said once."""
    reported = {change.result.cell for change in changed}
    groups: dict[object, list[Result]] = {}
    for result in session.swept_results():
        is_reported = result.cell in reported or result.status is Status.ERROR
        if result.fault and not (result.expected or is_reported):
            groups.setdefault(_group(result), []).append(result)
    lines = [f"From the start: {_example(results)}" for results in groups.values()]
    return ["No earlier night of this job was completed.", *_first_lines(lines)]


def _signature(fault: Fault | None) -> str | None:
    return fault.signature if fault else None


def _group(result: Result) -> object:
    return result.status, result.outcome or result.expected


def _detail(result: Result) -> str:
    if fault := result.fault:
        return f"; {result.status} at {result.stage}: {error_line(fault.signature, fault.message)}"
    return f" ({result.expected})" if result.expected else ""


def _example(results: Sequence[Result]) -> str:
    more = f" and {len(results) - 1:,} more" * (len(results) > 1)
    return exit_code.cell_name(results[-1]) + more + _detail(results[-1])


def _first_lines(lines: list[str]) -> list[str]:
    more = f"And {len(lines) - MOST_LINES:,} more such lines; `matrix results` has every cell."
    return lines[:MOST_LINES] + [more] * (len(lines) > MOST_LINES)
