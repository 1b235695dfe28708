"""Axes that are not the cause: a failure never went away along them."""

from collections.abc import Sequence

from matrix.bisection.context import SearchContext
from matrix.bisection.line import rows_of, tested_results
from matrix.failures.status import Failure
from matrix.formatting import error_line, short
from matrix.records import Finding


def unrelated_axes(context: SearchContext, findings: Sequence[Finding]) -> list[str]:
    """A note for each axis and failure where every tested value fails alike."""
    suspect = {
        (axis, finding.attempt.fault.signature)
        for finding in findings
        if finding.attempt and finding.attempt.fault
        for axis in (finding.axis, *finding.requires)
    }
    tested = tested_results(context.runner)
    steady: dict[tuple[str, Failure], set[str]] = {}
    for axis, row in rows_of(tested):
        outcomes = {tested[cell].outcome for cell in row}
        for failure in filter(None, outcomes):
            if len(outcomes) > 1 or any(tested[cell].rate for cell in row):
                suspect.add((axis, failure.signature))
            elif axis in context.job.axes_of(failure.stage):
                steady.setdefault((axis, failure), set()).update(c.values[axis] for c in row)
    faults = {result.outcome: result.fault for result in tested.values() if result.fault}
    messages = {outcome: error_line(f.signature, f.message) for outcome, f in faults.items()}
    return [
        f"{axis} is not the cause: every tested value ({', '.join(map(short, ordered))}) "
        f"fails alike at {failure.stage}: {messages[failure]}"
        for (axis, failure), values in sorted(steady.items())
        for ordered in [sorted(values, key=context.axes[axis].position.__getitem__)]
        if (axis, failure.signature) not in suspect
    ]
