"""A finished run's exit code, and the notes that give the reasons for it."""

from matrix.config.options import FailOn
from matrix.db.read import Row
from matrix.failures.status import Outcome, Status
from matrix.formatting import count, describe
from matrix.records import Cell, Result
from matrix.runner.baseline import Baseline, EarlierCells
from matrix.runner.judges import runs_model
from matrix.runner.session import Session
from matrix.runner.untested import for_this_machine, lacked, untested_note
from matrix.steps._step import BASELINE
from matrix.steps.judging.names import WROTE


def exit_code_for(*, is_faulty: bool, has_failed: bool) -> int:
    """3 for a fault of the infrastructure, 1 for a failure that counts, or else 0."""
    return 3 if is_faulty else 1 if has_failed else 0


def fault_notes(session: Session, baseline: Baseline) -> list[str]:
    """The reasons to exit 3."""
    swept = session.swept_results()
    errors = [r for r in session.runner.results.values() if r.status is Status.ERROR and r.fault]
    lost = [
        result
        for result in swept
        if result.status is Status.UNPLACEABLE
        and any(_was_placed(session, row, result.stage) for row in baseline.latest.of(result.cell))
    ]
    found = []
    if untested := list(filter(lacked, errors)):
        installer, python = session.planner.locks.installer, session.default_python
        found.append(untested_note(untested, for_this_machine(installer, session.executor, python)))
        errors = [result for result in errors if not lacked(result)]
    if errors and errors[0].fault:
        cells, why = count(len(errors), "cell"), errors[0].fault.message
        found.append(f"An infrastructure fault left {cells} without a result: {why}")
    if lost and lost[0].fault:
        cells, why = count(len(lost), "cell"), lost[0].fault.message
        found.append(f"No node can run {cells} that ran last time: {why}")
    if not any(result.status.is_evidence for result in swept):
        found.append("No cell could be tested.")
    return found


def failure_notes(session: Session, baseline: Baseline, rule: FailOn | None) -> list[str]:
    """The reasons to exit 1."""
    failed = new_failures(session, baseline) if rule is FailOn.NEW else unexpected_failures(session)
    if not (rule and failed):
        return []
    kind = "new failure" if rule is FailOn.NEW else "failure"
    return [f"{count(len(failed), kind)}, such as {cell_name(failed[0])}."]


def unexpected_failures(session: Session) -> list[Result]:
    return [r for r in session.swept_results() if r.status.is_failure and not r.expected]


def new_failures(session: Session, baseline: Baseline, *, in_doubt: bool = False) -> list[Result]:
    """The unexpected failures that earlier cells lack; with `in_doubt`, also if there are none."""
    swept = {r.cell: r.outcome for r in session.swept_results() if r.status.is_evidence}
    beside = EarlierCells(session.axes, swept)

    def precedents(cell: Cell) -> list[Outcome]:
        """This run's cells come last, or those of one bad release would excuse each other."""
        return baseline.outcomes(cell) or [swept[other] for other in beside.neighbours(cell)]

    return [
        result
        for result in unexpected_failures(session)
        for outcomes in [precedents(result.cell)]
        if (outcomes or in_doubt) and result.outcome not in outcomes
    ]


def unexpected_passes(session: Session) -> list[str]:
    """A note for each swept cell that passes though an `[[expect]]` covers it."""
    return [
        f"Expected to fail ({result.expected}), but passes: {cell_name(result)}"
        for result in session.swept_results()
        if result.status is Status.PASS and result.expected
    ]


def uncompared_passes(session: Session) -> list[str]:
    """Notes on what stood in for a reference, and on each swept pass that had none."""
    tasks = (task for result in session.runner.results.values() for task in result.chain.tasks)
    references = {task.inputs[BASELINE].key for task in tasks if BASELINE in task.inputs}
    stands_in = " The other cells were compared with them, right or wrong."
    notes = list(session.references.notes)
    for result in session.swept_results():
        verdict, last = result.verdicts.get(result.stage), result.chain.without_judges().tasks[-1:]
        if result.status is not Status.PASS or last[0].key in session.references.confirmed:
            continue
        has_outputs = runs_model(session.job.stages[result.stage]) or (
            verdict and WROTE in verdict.metrics
        )
        if has_outputs and not (verdict and "rtol" in verdict.metrics):
            note = f"{cell_name(result)} ran without error, and has no reference for its outputs"
            is_reference = last[0].key in references
            notes.append(f"{note}.{stands_in * is_reference} --reference gives yours.")
    return notes


def cell_name(result: Result) -> str:
    """A result's target and values, for a message."""
    return f"{result.cell.target} {describe(result.cell.values)}".strip()


def _was_placed(session: Session, earlier: Row, stage: str) -> bool:
    """A cell that ended before the stage says nothing of whether there was a node for it."""
    stages = list(session.job.stages)
    beyond = stages[stages.index(stage) + (earlier["status"] == Status.UNPLACEABLE) :]
    return earlier["stage"] in beyond
