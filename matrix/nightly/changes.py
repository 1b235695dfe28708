"""How tonight's swept cells differ from what earlier nights reported."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from matrix import alarms
from matrix.baseline import Baseline
from matrix.lab.lab import Session
from matrix.nightly.past import Past
from matrix.records import Result
from matrix.verdicts.status import Status
from matrix.words import error_line

MOST_LINES = 12


class ChangeKind(StrEnum):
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
class Change:
    kind: ChangeKind
    result: Result
    is_alarm: bool = False


def changes(session: Session, past: Past) -> list[Change]:
    # A failure whose older neighbours were left for tomorrow could never be judged later.
    new = alarms.new_failures(session, past.reported, in_doubt=session.left > 0)
    raised = {result.cell for result in new if not past.was_raised(result)}
    outcomes = {result.outcome for result in new if result.cell in raised}

    def is_new(result: Result) -> bool:
        """The other new cells of a bad release fail alike beside each other, and count too."""
        is_alike = result.outcome in outcomes and not result.expected
        known = past.reported.outcomes(result.cell)
        return result.cell in raised or (is_alike and result.outcome not in known)

    def of(result: Result) -> Iterator[Change]:
        if result.status is Status.PASS:
            yield from _of_pass(result, past.reported)
        elif not result.status.is_evidence:
            yield from _of_untestable(result, past)
        elif result.status is Status.FLAKY:
            before = [row["status"] for row in past.reported.evidence.of(result.cell)]
            if is_new(result) or Status.FLAKY not in before:
                yield Change(ChangeKind.FLAKY, result, is_new(result))
        elif is_new(result):
            yield Change(ChangeKind.FAILING, result, is_alarm=True)

    return [change for result in session.swept_results() for change in of(result)]


def change_lines(changed: Sequence[Change]) -> list[str]:
    """One line for the cells that changed alike, and the alarms first."""
    groups: dict[tuple[ChangeKind, object], list[Result]] = {}
    for change in sorted(changed, key=lambda change: not change.is_alarm):
        groups.setdefault((change.kind, _group(change.result)), []).append(change.result)
    return _few(
        [
            f"{kind.phrase.capitalize()}: {_example(results)}"
            for (kind, _), results in groups.items()
        ]
    )


def first_night(session: Session, changed: Sequence[Change]) -> list[str]:
    """What does not pass from the start is no change, but is said once."""
    said = {change.result.cell for change in changed}
    groups: dict[object, list[Result]] = {}
    for result in session.swept_results():
        is_said = result.cell in said or result.status is Status.ERROR
        if result.fault and not (result.expected or is_said):
            groups.setdefault(_group(result), []).append(result)
    lines = [f"From the start: {_example(results)}" for results in groups.values()]
    return ["No earlier night of this job was completed.", *_few(lines)]


def _group(result: Result) -> object:
    return result.status, result.outcome or result.expected


def _detail(result: Result) -> str:
    if fault := result.fault:
        return f"; {result.status} at {result.stage}: {error_line(fault.signature, fault.message)}"
    return f" ({result.expected})" if result.expected else ""


def _example(results: Sequence[Result]) -> str:
    more = f" and {len(results) - 1:,} more" * (len(results) > 1)
    return alarms.name(results[-1]) + more + _detail(results[-1])


def _few(lines: list[str]) -> list[str]:
    more = f"And {len(lines) - MOST_LINES:,} more such lines; `matrix results` has every cell."
    return lines[:MOST_LINES] + [more] * (len(lines) > MOST_LINES)


def _of_pass(result: Result, baseline: Baseline) -> Iterator[Change]:
    before = baseline.evidence.of(result.cell)
    passes = [row for row in before if row["status"] == Status.PASS]
    if result.expected and not any(row["expected"] for row in passes):
        yield Change(ChangeKind.UNEXPECTED_PASS, result)
    elif before and not passes:
        yield Change(ChangeKind.FIXED, result)


def _of_untestable(result: Result, past: Past) -> Iterator[Change]:
    before = [Status(row["status"]) for row in past.reported.latest.of(result.cell)]
    was_tested = bool(before) and all(status.is_evidence for status in before)
    if was_tested and result.status is not Status.ERROR and not past.was_raised(result):
        yield Change(ChangeKind.UNTESTABLE, result, is_alarm=True)
