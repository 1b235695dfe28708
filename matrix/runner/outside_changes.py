"""Tells a change outside the job, such as a licence that expired, from an intermittent failure.

Both make the attempts of one key disagree. After an outside change they disagree only across runs.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

from matrix.failures.status import Outcome
from matrix.formatting import count, describe, error_line
from matrix.records import Attempt, Cell
from matrix.runner.attempts import AttemptRunner
from matrix.runner.cell_runner import CellRunner
from matrix.runner.history import Reversal

REPEATS = 4
"""How many further attempts must all end in the new way."""


@dataclass
class OutsideChanges:
    """Watches a run for stored results that no longer hold, and replaces them."""

    runner: CellRunner
    attempts: AttemptRunner
    refresh: Callable[[], Awaitable[None]]
    """Brings the result of every cell up to date."""
    notes: list[str] = field(default_factory=list)
    """One for each change that this run has found."""
    _believed: set[str | None] = field(default_factory=set)
    _tried: set[str] = field(default_factory=set)
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def check(self) -> None:
        """Repeat what no longer ends as stored. If the change holds, run every cell again."""
        async with self._lock:
            while reversals := await self._confirmed():
                self.attempts.history.outdate(a for reversal in reversals for a in reversal.earlier)
                self.attempts.rerun = self.attempts.history.rerun = True
                await self.refresh()

    def failures(self) -> set[Outcome]:
        """The failures of cells that passed until an outside change, whichever run found it."""
        keys = self.attempts.store.outdated_passes()
        return {
            result.outcome
            for result in (self.runner.results.values() if keys else ())
            if result.status.is_failure and result.attempts[result.stage].key in keys
        }

    async def _confirmed(self) -> list[Reversal]:
        history = self.attempts.history
        while found := list(history.reversals()):
            if believed := [r for r in found if r.signature in self._believed]:
                return believed
            # A cell that another search is still running has no result yet, and cannot be repeated.
            found = [r for r in found if any(self._cells_of(r))]
            if not (untried := [r for r in found if r.later[0].key not in self._tried]):
                break
            alike = [r for r in found if r.signature == untried[0].signature]
            self._tried.update(r.later[0].key for r in alike)
            if await self._holds(alike):
                now = next(r for r in history.reversals() if r.later[0] == alike[0].later[0])
                self._believed.add(now.signature)
                self.notes.append(self._note(now))
        return []

    async def _holds(self, reversals: Sequence[Reversal]) -> bool:
        history, first = self.attempts.history, reversals[0]
        failed = [a for r in reversals for a in (r.later if first.signature else r.earlier)]
        # One failure that does not come back is as likely a rare fault as an outage that is over.
        if not first.signature and not self._was_steady(failed):
            return False
        signatures = {attempt.fault.signature for attempt in failed if attempt.fault}
        for reversal in islice(cycle(reversals), REPEATS):
            if signatures & history.intermittent_signatures():
                return False
            cell = next(self._cells_of(reversal))
            known = len(history.of(reversal.later[0].key))
            stages = frozenset(task.stage for task in self.runner.results[cell].chain.tasks)
            await self.runner.repeat(cell, stages, execute=True)
            still = {r.later[0].uid for r in history.reversals()}
            is_reached = len(history.of(reversal.later[0].key)) > known
            if not (is_reached and {first.later[0].uid, reversal.later[0].uid} <= still):
                return False
        return True

    def _was_steady(self, failed: Sequence[Attempt]) -> bool:
        """Whether one key failed twice, or several did in runs where their stage never passed."""
        keys, runs = {a.key for a in failed}, {a.run for a in failed}
        tasks = {task.key: task for r in self.runner.results.values() for task in r.chain.tasks}
        stages = {tasks[key].stage for key in keys if key in tasks}
        history = self.attempts.history
        beside = (a for key in tasks if tasks[key].stage in stages for a in history.of(key))
        has_passes = any(a.run in runs and not a.fault for a in beside)
        return len(failed) > len(keys) or (len(keys) > 1 and not has_passes)

    def _cells_of(self, reversal: Reversal) -> Iterator[Cell]:
        key = reversal.later[0].key
        return (
            cell
            for cell, result in self.runner.results.items()
            if any(key in (task.key, *task.upstream) for task in result.chain.tasks)
        )

    def _note(self, reversal: Reversal) -> str:
        cell, last = next(self._cells_of(reversal)), reversal.earlier[-1]
        name, fault = describe(cell.values) or cell.target, reversal.later[-1].fault
        was = "failed" + " otherwise" * bool(fault) if last.fault else "passed"
        error = f": {error_line(fault.signature, fault.message)}" if fault else "."
        return (
            "Something outside the job has changed, such as a service, a licence or the machine, "
            "so stored results were run again. No release is to blame for this: "
            f"{name} {was} in run {last.run} ({last.started_at[:10]}). "
            f"With the same packages and files it now {'fails' if fault else 'passes'} "
            f"in all of {count(len(reversal.later), 'attempt')}{error}"
        )
