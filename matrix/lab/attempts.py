"""Finds or makes the attempts of a chain, so that each reads one lineage and none runs twice."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from matrix.cache import artefacts
from matrix.cache.layout import Cache
from matrix.db.store import Store, timestamp
from matrix.errors import InfrastructureError, Unresolvable
from matrix.lab.history import History
from matrix.lab.planner import status_for
from matrix.lab.retry import retried
from matrix.plan.keys import Chain, Work
from matrix.records import USAGE, Attempt
from matrix.report.progress import Progress
from matrix.sandbox.launch import Ending
from matrix.scheduler.queue import Queue
from matrix.verdicts.judge import explain, obstacle, status_of
from matrix.verdicts.signature import Fault
from matrix.verdicts.status import Status
from matrix.worker.execute import Outcome

Lineage = Mapping[str, str]


@dataclass(kw_only=True)
class Attempts:
    cache: Cache
    queue: Queue
    store: Store
    history: History
    progress: Progress
    rerun: bool
    executed: int = 0
    _running: defaultdict[str, dict[str, tuple[Lineage, asyncio.Task[Attempt]]]] = field(
        default_factory=lambda: defaultdict(dict)
    )

    async def walk(
        self, chain: Chain, *, fresh: Collection[str], taken: set[str], alone: bool
    ) -> None:
        """Go through the chain until a stage does not pass.

        A `fresh` stage gets an attempt that is not in `taken`, and adds it there.
        """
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
            attempt = attempt or await self._start(work, lineage, spoken_for, alone=alone)
            spoken_for.add(attempt.uid)
            if attempt.status is not Status.PASS:
                return
            chosen[key] = attempt.uid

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
        usable = (a for a in passed if not is_read or artefacts.is_kept(self.cache, a.uid))
        return next((attempt for attempt in usable if attempt.lineage == lineage), None)

    def _start(
        self, work: Work, lineage: Lineage, taken: set[str], *, alone: bool
    ) -> asyncio.Task[Attempt]:
        """Join an attempt that is under way, or begin one."""
        running = self._running[work.key]
        uid = next(
            (u for u, (read, _) in running.items() if read == lineage and u not in taken), None
        )
        if uid is None:
            uid = secrets.token_hex(8)
            running[uid] = (
                lineage,
                asyncio.create_task(self._make(work, uid, lineage, alone)),
            )
        taken.add(uid)
        return running[uid][1]

    async def _make(self, work: Work, uid: str, lineage: Lineage, alone: bool) -> Attempt:
        metrics, node, started_at = {}, None, timestamp()
        with self.progress.doing(work.label):
            try:
                outcome, status = await retried(lambda: self._execute(work, uid, lineage, alone))
            except (Unresolvable, InfrastructureError) as error:
                ending, status = Ending(log=str(error)), status_for(error)
                fault: Fault | None = obstacle(str(error))
            else:
                ending, node = outcome.ending, outcome.node
                fault = explain(status, ending, work.fail_if_log)
                metrics = {name: getattr(ending, name) for name in USAGE} | outcome.metrics
                self.executed += 1
        attempt = Attempt(
            uid=uid,
            key=work.key,
            run=self.store.run,
            lineage=lineage,
            status=status,
            fault=fault,
            metrics=metrics,
            alone=alone,
            node=node,
            started_at=started_at,
        )
        self.store.save_attempt(attempt, work, ending)
        self.history.add(attempt)
        del self._running[work.key][uid]
        self.progress.attempt(work.label, status, ending.seconds)
        return attempt

    async def _execute(
        self, work: Work, uid: str, lineage: Lineage, alone: bool
    ) -> tuple[Outcome, Status]:
        image = f"the image {work.spec.image} and " * (work.system[0] == "docker")
        with self.progress.waiting(f"Preparing {image}environments; each is built only once."):
            await self.queue.prepare(work.spec)
        inputs = {name: lineage[read.key] for name, read in work.inputs.items()}
        outcome = await self.queue.run(work.spec, uid, inputs, alone=alone)
        status = status_of(outcome.ending, is_step=work.is_step, fail_if_log=work.fail_if_log)
        if status is Status.ERROR:
            raise InfrastructureError(f"the disk is full.\n{outcome.ending.log[-2000:]}")
        return outcome, status
