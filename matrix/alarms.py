"""What a finished run has to own up to: its exit code, and the reasons for it."""

from collections.abc import Mapping, Sequence

from packaging.version import InvalidVersion, Version

from matrix.db.read import Row
from matrix.lab.lab import Lab
from matrix.lab.planner import compares
from matrix.plan.cells import Cell, Origin
from matrix.records import Result
from matrix.report.words import count, describe
from matrix.search.observations import Failure, Outcome
from matrix.spec.job import Kind
from matrix.spec.options import FailOn
from matrix.verdicts.status import Status


def faults(lab: Lab, earlier: Sequence[Row]) -> list[str]:
    """The reasons to exit 3."""
    results, swept = list(lab.results.values()), _swept(lab)
    placed = {
        _cell(row): row["status"] != Status.UNPLACEABLE
        for row in earlier
        if row["status"] != Status.ERROR
    }
    errors = [r for r in results if r.status is Status.ERROR and r.fault]
    lost = [r for r in swept if r.status is Status.UNPLACEABLE and placed.get(r.cell)]
    found = []
    if errors and errors[0].fault:
        found.append(
            f"A fault left {count(len(errors), 'cell')} without a result: {errors[0].fault.message}"
        )
    if lost:
        found.append(f"{count(len(lost), 'cell')} that could be placed last time no longer can.")
    if not any(result.status.is_evidence for result in swept):
        found.append("No cell could be tested.")
    return found


def failures(lab: Lab, earlier: Sequence[Row], rule: FailOn | None) -> list[str]:
    """The reasons to exit 1."""
    failed = [r for r in _swept(lab) if r.status.is_failure and not r.expected]
    if rule is FailOn.NEW:
        before = {_cell(row): _outcome(row) for row in earlier if Status(row["status"]).is_evidence}
        known = {r.cell: r.outcome for r in _swept(lab) if r.status.is_evidence} | before
        failed = [result for result in failed if _is_new(result, before, known, lab)]
    if not (rule and failed):
        return []
    kind = "new failure" if rule is FailOn.NEW else "failure"
    return [f"{count(len(failed), kind)}, such as {_name(failed[0])}."]


def remarks(lab: Lab) -> list[str]:
    """Passes that are not what they seem."""
    passed = [result for result in _swept(lab) if result.status is Status.PASS]
    notes = [
        f"Expected to fail ({r.expected}), but passes: {_name(r)}" for r in passed if r.expected
    ]
    for r in passed:
        if compares(lab.job.stages[r.stage]) and f"{r.stage}.max_error" not in r.metrics:
            notes.append(f"Compared with nothing, for want of a reference: {_name(r)}")
    return notes


def _is_new(
    result: Result, before: Mapping[Cell, Outcome], known: Mapping[Cell, Outcome], lab: Lab
) -> bool:
    if result.cell in before:
        return before[result.cell] != result.outcome
    neighbours = []
    for axis, value in result.cell.axes:
        if lab.axes[axis].spec.kind is not Kind.PARAMETER:
            line = {
                c.values[axis]: c
                for c in known
                if axis in c.values and c.at({axis: value}) == result.cell
            }
            order = _in_order({value, *line}, lab.axes[axis].position)
            neighbours += [known[line[older]] for older in order[: order.index(value)][-1:]]
    return bool(neighbours) and result.outcome not in neighbours


def _in_order(values: set[str], position: Mapping[str, int]) -> list[str]:
    """An earlier run may have swept values that this run's axis does not list."""
    if not values <= position.keys():
        try:
            return sorted(values, key=Version)
        except InvalidVersion:
            pass
    return sorted(values & position.keys(), key=position.__getitem__)


def _name(result: Result) -> str:
    return f"{result.cell.target} {describe(result.cell.values)}".strip()


def _swept(lab: Lab) -> list[Result]:
    return [result for result in lab.results.values() if result.origin is Origin.SWEEP]


def _cell(row: Row) -> Cell:
    return Cell(row["target"], tuple(row["axes"].items()))


def _outcome(row: Row) -> Outcome:
    return None if row["signature"] is None else Failure(row["stage"], row["signature"])
