"""Finds or makes the attempts of a chain, so that each reads one lineage and none runs twice."""

import asyncio
import secrets
from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from matrix.credentials import masked
from matrix.db.store import Store, timestamp
from matrix.errors import InfrastructureError, InputsLost, MatrixError, Unresolvable
from matrix.lab.budget import Budget
from matrix.lab.history import History
from matrix.lab.planner import status_for
from matrix.lab.retry import retried
from matrix.plan.keys import Chain, Work
from matrix.progress import Progress
from matrix.records import USAGE, Attempt
from matrix.sandbox.launch import Ending
from matrix.scheduler.queue import Order, Placement, Queue
from matrix.verdicts.judge import explain, obstacle, status_of
from matrix.verdicts.signature import Fault
from matrix.verdicts.status import Status

REMAKES = 4
"""How often a chain begins again because an output went missing, as it does with its node."""
Lineage = Mapping[str, str]


@dataclass(eq=False)
class Making:
    """An attempt under way. It has no uid yet: a try that was lost may have left outputs."""

    order: Order
    task: asyncio.Task[Attempt]
    takers: list[set[str]] = field(default_factory=list)


@dataclass(kw_only=True)
class Attempts:
    queue: Queue
    store: Store
    progress: Progress
    rerun: bool
    alone: bool = False
    """Whether every attempt has the machine to itself."""
    budget: Budget | None = None
    executed: int = 0
    _running: dict[str, list[Making]] = field(default_factory=dict)

    @cached_property
    def history(self) -> History:
        return History(self.store, rerun=self.rerun)

    async def walk(
        self, chain: Chain, *, fresh: Collection[str], taken: set[str], alone: bool
    ) -> None:
        """Go through the chain until a stage does not pass.

        A `fresh` stage gets an attempt that is not in `taken`, and adds it there.
        """
        async with self.budget.turn() if self.budget else nullcontext():
            for _ in range(REMAKES):
                with suppress(InputsLost):
                    await self._walk(chain, fresh, taken, alone or self.alone)
                    break

    async def _walk(
        self, chain: Chain, fresh: Collection[str], taken: set[str], alone: bool
    ) -> None:
        works = {
            key: w for work in chain.works for key, w in (work.upstream | {work.key: work}).items()
        }
        own = {work.key for work in chain.works if work.stage in fresh}
        chosen: dict[str, str] = {}
        for key, work in works.items():
            lineage = {upstream: chosen[upstream] for upstream in work.upstream}
            spoken_for = taken if key in own else set()
            is_read = work is not chain.works[-1]
            attempt = self._stored(work, lineage, spoken_for, is_read=is_read, is_fresh=key in own)
            if not attempt:
                order = self._order(work, lineage, len(works) - len(chosen), alone)
                for later in chain.works[1:]:
                    if not self.history.of(later.key):
                        self.queue.anticipate(later)
                attempt = await self._start(order, spoken_for)
            spoken_for.add(attempt.uid)
            if attempt.status is not Status.PASS:
                return
            chosen[key] = attempt.uid

    def _order(self, work: Work, lineage: Lineage, rank: int, alone: bool) -> Order:
        failed_on = frozenset(a.node for a in self.history.of(work.key) if a.status.is_failure)
        passed_on = frozenset(self.history.passed_on[work.stage] if failed_on else ())
        return Order(
            work=work,
            lineage=lineage,
            rank=rank,
            alone=alone,
            failed_on=failed_on,
            passed_on=passed_on,
        )

    def _stored(
        self, work: Work, lineage: Lineage, taken: set[str], *, is_read: bool, is_fresh: bool
    ) -> Attempt | None:
        free = [
            attempt
            for attempt in self.history.of(work.key)
            if attempt.uid not in taken and (attempt.run == self.store.run or not self.rerun)
        ]
        passed = [attempt for attempt in free if attempt.status is Status.PASS]
        if not passed and not is_fresh:
            return next(iter(free), None)
        usable = (a for a in passed if not is_read or self.queue.holds(a.uid))
        return next((attempt for attempt in usable if attempt.lineage == lineage), None)

    def _start(self, order: Order, taken: set[str]) -> asyncio.Task[Attempt]:
        """Join an attempt that is under way, or begin one."""
        running = self._running.setdefault(order.work.key, [])
        alike = (making for making in running if making.order.lineage == order.lineage)
        making = next((m for m in alike if not any(taker is taken for taker in m.takers)), None)
        if not making:
            running.append(making := Making(order, asyncio.create_task(self._make(order))))
        making.takers.append(taken)
        return making.task

    async def _make(self, order: Order) -> Attempt:
        work, faults = order.work, []

        async def execute() -> Attempt:
            at = Placement()
            try:
                return await self._execute(order, at)
            except (Unresolvable, InfrastructureError) as error:
                faults.append(self._save_fault(order, error, at))
                raise

        try:
            with self.progress.doing(work.label):
                attempt = await retried(execute)
        except InputsLost:
            raise
        except (Unresolvable, InfrastructureError):
            attempt = faults[-1]
        finally:
            making = next(m for m in self._running[work.key] if m.order is order)
            self._running[work.key].remove(making)
        for taken in making.takers:
            taken.add(attempt.uid)
        self.history.add(attempt)
        self.progress.attempt(work.label, attempt.status, attempt.metrics.get("seconds", 0))
        return attempt

    async def _execute(self, order: Order, at: Placement) -> Attempt:
        work, uid = order.work, _new_uid()
        outcome = await self.queue.run(order, uid, at)
        ending = replace(outcome.ending, log=masked(outcome.ending.log, work.spec.variables))
        status = status_of(ending, is_step=work.is_step, fail_if_log=work.fail_if_log)
        attempt = replace(
            self._blank(order, status, explain(status, ending, work.fail_if_log), at),
            uid=uid,
            metrics={name: getattr(ending, name) for name in USAGE} | outcome.metrics,
            started_at=timestamp(outcome.started),
            finished_at=timestamp(outcome.finished),
            device=work.spec.hardware or None,
            held=at.held,
        )
        self.store.save_attempt(attempt, work, ending)
        self.executed += 1
        return attempt

    def _save_fault(self, order: Order, error: MatrixError, at: Placement) -> Attempt:
        """It is stored for the record, whether or not a later try succeeds. It is never reused."""
        attempt = self._blank(order, status_for(error), obstacle(str(error)), at)
        self.store.save_attempt(attempt, order.work, Ending(log=str(error)))
        return attempt

    def _blank(self, order: Order, status: Status, fault: Fault | None, at: Placement) -> Attempt:
        return Attempt(
            uid=_new_uid(),
            key=order.work.key,
            run=self.store.run,
            lineage=order.lineage,
            status=status,
            fault=fault,
            metrics={},
            alone=order.alone,
            node=at.node,
            started_at=timestamp(),
        )


def _new_uid() -> str:
    return secrets.token_hex(8)
