"""Gets the attempts that a chain of tasks needs: stored ones, running ones, or new ones."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from matrix.credentials import masked
from matrix.db.store import Store, timestamp
from matrix.db.tasks import differences
from matrix.errors import InfrastructureError, InputsLost, MatrixError, Unresolvable
from matrix.executor.executor import AttemptRequest, Executor, Placement, retried
from matrix.executor.task import Chain, Task
from matrix.failures.judge import Fault, fault_for, status_of, untested_fault
from matrix.failures.status import Status
from matrix.formatting import clip
from matrix.progress import Progress
from matrix.records import USAGE, Attempt, Cell, Origin
from matrix.runner.history import AttemptHistory
from matrix.runner.planner import status_for
from matrix.sandbox.launch import Ending

logger = logging.getLogger(__name__)
MAX_RESTARTS = 4
"""How often a chain begins again because an output went missing, as it does with its node."""
Lineage = Mapping[str, str]


class OutOfTime(Exception):
    """A cell needs an attempt, and the budget is spent."""


class Budget:
    """A limit on the time in which cells may start. What is under way is never cut off."""

    def __init__(self, *, deadline: float, width: int, has_progressed: Callable[[], bool]) -> None:
        """Until a run `has_progressed` nothing is refused, or a small budget would never end."""
        self.deadline = deadline
        """On the monotonic clock."""
        self.width = width
        self._has_progressed = has_progressed
        # A cell waits here and not in Ray's queue, from which it could not be held back.
        self._turns = asyncio.Semaphore(width)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Hold one of `width` slots. Raises `OutOfTime` if it comes free too late."""
        async with self._turns:
            if time.monotonic() >= self.deadline and self._has_progressed():
                raise OutOfTime
            yield

    async def settle(self) -> None:
        """Wait for the cells that are under way."""
        async with AsyncExitStack() as stack:
            for _ in range(self.width):
                await stack.enter_async_context(self._turns)


@dataclass(eq=False)
class RunningAttempt:
    """An attempt under way. It has no uid yet: a try that was lost may have left outputs."""

    request: AttemptRequest
    future: asyncio.Task[Attempt]
    takers: list[set[str]] = field(default_factory=list)


@dataclass(kw_only=True)
class AttemptRunner:
    """Executes and stores attempts, each once, however many cells wait for it."""

    executor: Executor
    store: Store
    progress: Progress
    rerun: bool
    alone: bool = False
    """Whether every attempt has the machine to itself."""
    budget: Budget | None = None
    executed: int = 0
    _running: dict[str, list[RunningAttempt]] = field(default_factory=dict)

    @cached_property
    def history(self) -> AttemptHistory:
        """Every attempt that counts, stored or new."""
        return AttemptHistory(self.store, rerun=self.rerun)

    async def walk(
        self,
        chain: Chain,
        *,
        fresh: Collection[str],
        taken: set[str],
        alone: bool,
        despite_budget: bool = False,
    ) -> None:
        """Go through the chain until a stage does not pass.

        A `fresh` stage gets an attempt that is not in `taken`, and adds it there.
        """
        async with self.budget.turn() if self.budget and not despite_budget else nullcontext():
            for _ in range(MAX_RESTARTS):
                with suppress(InputsLost):
                    await self._walk(chain, fresh, taken, alone or self.alone)
                    break

    async def passes(self, chain: Chain) -> bool:
        """Whether a chain that is no cell's passes. Only what has no attempt yet is executed."""
        cell = Cell(chain.tasks[-1].stage, ())
        if self.rerun or not self.history.result(cell, chain, Origin.PROBE):
            await self.walk(chain, fresh=(), taken=set(), alone=False)
        result = self.history.result(cell, chain, Origin.PROBE)
        return bool(result and result.status is Status.PASS)

    async def _walk(
        self, chain: Chain, fresh: Collection[str], taken: set[str], alone: bool
    ) -> None:
        tasks: dict[str, Task] = {}
        for task in chain.tasks:
            tasks |= task.upstream | {task.key: task}
        own = {task.key for task in chain.tasks if task.stage in fresh and not task.judged}
        chosen: dict[str, str] = {}
        for key, task in tasks.items():
            lineage = {upstream: chosen[upstream] for upstream in task.upstream}
            spoken_for = taken if key in own else set()
            is_read = task is not chain.tasks[-1]
            attempt = self._stored(task, lineage, spoken_for, is_read=is_read, is_fresh=key in own)
            if not attempt:
                request = self._request(task, lineage, len(tasks) - len(chosen), alone)
                for later in chain.tasks[1:]:
                    if not self.history.of(later.key):
                        self.executor.prepare_ahead(later)
                attempt = await self._start(request, spoken_for)
            spoken_for.add(attempt.uid)
            if attempt.status is not Status.PASS:
                return
            chosen[key] = attempt.uid

    def _request(self, task: Task, lineage: Lineage, priority: int, alone: bool) -> AttemptRequest:
        failed_on = frozenset(a.node for a in self.history.of(task.key) if a.status.is_failure)
        passed_on = frozenset(self.history.passed_on[task.stage] if failed_on else ())
        return AttemptRequest(
            task=task,
            lineage=lineage,
            priority=priority,
            alone=alone,
            failed_on=failed_on,
            passed_on=passed_on,
        )

    def _stored(
        self, task: Task, lineage: Lineage, taken: set[str], *, is_read: bool, is_fresh: bool
    ) -> Attempt | None:
        known = (a for a in self.history.of(task.key) if a.run == self.store.run or not self.rerun)
        free = [attempt for attempt in known if attempt.uid not in taken]
        if task.judged:  # Each attempt's outputs get one verdict of their own, whatever it is.
            return next((attempt for attempt in free if attempt.lineage == lineage), None)
        passed = [attempt for attempt in free if attempt.status is Status.PASS]
        if not passed and not is_fresh:
            return next(iter(free), None)
        usable = (a for a in passed if not is_read or self.executor.holds(a.uid))
        return next((attempt for attempt in usable if attempt.lineage == lineage), None)

    def _start(self, request: AttemptRequest, taken: set[str]) -> asyncio.Task[Attempt]:
        """Join an attempt that is under way, or begin one."""
        running = self._running.setdefault(request.task.key, [])
        alike = (other for other in running if other.request.lineage == request.lineage)
        joined = next((a for a in alike if not any(taker is taken for taker in a.takers)), None)
        if not joined:
            joined = RunningAttempt(request, asyncio.create_task(self._run_attempt(request)))
            running.append(joined)
        joined.takers.append(taken)
        return joined.future

    async def _run_attempt(self, request: AttemptRequest) -> Attempt:
        task, faults = request.task, []
        if logger.isEnabledFor(logging.INFO):
            logger.info("running %s: %s", task.label, self._why_not_reused(task))
            logger.debug("its key is %s, and its lock %s", task.key, task.spec.lock.digest)

        async def execute() -> Attempt:
            at = Placement()
            try:
                return await self._execute(request, at)
            except (Unresolvable, InfrastructureError) as error:
                faults.append(self._save_fault(request, error, at))
                raise

        try:
            with self.progress.queued():
                attempt = await retried(execute)
        except InputsLost:
            raise
        except (Unresolvable, InfrastructureError):
            attempt = faults[-1]
        finally:
            running = next(m for m in self._running[task.key] if m.request is request)
            self._running[task.key].remove(running)
        for taken in running.takers:
            taken.add(attempt.uid)
        self.history.add(attempt)
        self.progress.attempt(task.label, attempt.status, attempt.metrics.get("seconds", 0))
        return attempt

    def _why_not_reused(self, task: Task) -> str:
        if known := self.history.of(task.key):
            if self.rerun and known[-1].run != self.store.run:
                return "stored results are being run again"
            return "a further attempt is wanted, or the outputs of the last are gone"
        if self.store.has_attempts(task.key):
            return "its stored attempts are errors, forgotten or outdated"
        recent = self.store.recent_tasks(task.stage)
        if nearest := min((differences(task, other) for other in recent), key=len, default=None):
            return f"it differs from the nearest stored attempt in {clip(', '.join(nearest), 300)}"
        return "no attempt of it is stored"

    async def _execute(self, request: AttemptRequest, at: Placement) -> Attempt:
        task, uid = request.task, _new_uid()
        execution = await self.executor.run(request, uid, at)
        ending = replace(execution.ending, log=masked(execution.ending.log, task.spec.variables))
        status = status_of(ending, is_step=task.is_step, fail_if_log=task.fail_if_log)
        attempt = replace(
            self._new_attempt(request, status, fault_for(status, ending, task.fail_if_log), at),
            uid=uid,
            metrics={name: getattr(ending, name) for name in USAGE} | execution.metrics,
            started_at=timestamp(execution.started),
            finished_at=timestamp(execution.finished),
            device=task.spec.hardware or None,
            held=at.held,
        )
        self.store.save_attempt(attempt, task, ending)
        self.executed += 1
        return attempt

    def _save_fault(self, request: AttemptRequest, error: MatrixError, at: Placement) -> Attempt:
        """Store an error for the record, even if a later try succeeds. It is never reused."""
        attempt = self._new_attempt(request, status_for(error), untested_fault(str(error)), at)
        self.store.save_attempt(attempt, request.task, Ending(log=str(error)))
        return attempt

    def _new_attempt(
        self, request: AttemptRequest, status: Status, fault: Fault | None, at: Placement
    ) -> Attempt:
        return Attempt(
            uid=_new_uid(),
            key=request.task.key,
            run=self.store.run,
            lineage=request.lineage,
            status=status,
            fault=fault,
            metrics={},
            alone=request.alone,
            node=at.node,
            started_at=timestamp(),
        )


def _new_uid() -> str:
    return secrets.token_hex(8)
