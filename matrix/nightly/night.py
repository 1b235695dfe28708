"""One night of one job: sweep, search for what changed, and judge it."""

import asyncio
import time
from dataclasses import dataclass, replace

from matrix.bisection.run import JobRun, RunSummary
from matrix.failures.status import Failure
from matrix.formatting import count
from matrix.nightly.changes import CellChange, PastNights, change_lines, changes, first_night
from matrix.nightly.search import NightSearch, SearchResult
from matrix.runner import exit_code
from matrix.runner.attempts import Budget, OutOfTime
from matrix.runner.session import open_session

SWEEP_SHARE = 0.75
"""The sweep's share of a budget. One that never fits would else leave the search no time."""


@dataclass(frozen=True, kw_only=True)
class Night:
    """The result of one job's night."""

    summary: RunSummary
    changes: list[CellChange]
    left: int
    """How many cells the budget did not reach."""
    searched: bool

    @property
    def raised(self) -> set[Failure]:
        """The failures for which this night raised an alarm."""
        return {c.result.outcome for c in self.changes if c.is_alarm and c.result.outcome}


def run_night(run: JobRun, deadline: float | None) -> Night:
    """Sweep and search until the `time.monotonic()` deadline, and store the run."""
    with open_session(run.setup, run.options, run.db, run.progress, "nightly") as session:
        past = PastNights.of(session, run.db)
        with run.progress.live():
            found = asyncio.run(
                _sweep_and_search(run, NightSearch(session, run.db, past), deadline)
            )
        changed, faults = changes(session, past), exit_code.fault_notes(session, past.reported)
        left = f"The budget left {count(session.left, 'cell')} for the next night."
        notes = [
            *faults,
            *change_lines(changed),
            *session.outside.notes,
            *found.notes,
            *[left] * bool(session.left),
            *["The budget ran out in the search; the next night goes on."] * found.is_cut,
            *([] if past.reported.rows else first_night(session, changed)),
            *exit_code.uncompared_passes(session),
        ]
        findings = past.unannounced(found.findings, session.swept_results())
        session.store.finish(findings, list(dict.fromkeys(notes)))
        has_failed = any(change.is_alarm for change in changed)
        code = exit_code.exit_code_for(is_faulty=bool(faults), has_failed=has_failed)
        summary = RunSummary.of(session, code)
        return Night(summary=summary, changes=changed, left=session.left, searched=not found.is_cut)


async def _sweep_and_search(
    run: JobRun, search: NightSearch, deadline: float | None
) -> SearchResult:
    if deadline is None:
        await search.session.sweep(run.setup.cells)
        found = await search.run()
    else:
        found = await _sweep_and_search_until(run, search, deadline)
    await search.session.refresh()
    return found


async def _sweep_and_search_until(
    run: JobRun, search: NightSearch, deadline: float
) -> SearchResult:
    session, start = search.session, time.monotonic()
    budget = session.attempts.budget = Budget(
        deadline=start + SWEEP_SHARE * (deadline - start),
        width=max(1, session.executor.cores),
        has_progressed=lambda: session.attempts.executed > 0,
    )

    async def sweep_and_search(so_far: SearchResult) -> SearchResult:
        await session.sweep(run.setup.cells)
        budget.deadline = deadline
        try:
            return await search.run()
        except OutOfTime:
            await budget.settle()
            return replace(so_far, is_cut=True)

    found = await sweep_and_search(SearchResult([], []))
    # The time that the search did not need goes to the rest of the sweep.
    return await sweep_and_search(found) if session.left else found
