"""Compares the outputs of two cells with each other, whatever their reference is."""

import json
from dataclasses import dataclass, replace
from typing import Literal

from matrix.config import steps
from matrix.db import read
from matrix.errors import InfrastructureError
from matrix.executor.task import Chain, Task
from matrix.failures.status import Status
from matrix.records import Cell
from matrix.runner.judges import StandIn, runs_model
from matrix.runner.session import Session
from matrix.sandbox.launch import LOG_LIMIT
from matrix.steps.judging.names import ANSWER


@dataclass(frozen=True, kw_only=True)
class OutputComparison:
    """One output of a cell against the baseline's. A figure is None where it means nothing."""

    name: str
    verdict: Literal["identical", "close", "different"]
    max_error: float | None
    max_relative_error: float | None
    share: float | None
    """The part of its values that are beyond the tolerance."""
    cosine: float | None
    top1: float | None


async def compare_outputs(session: Session, cell: Cell, baseline: Cell) -> list[OutputComparison]:
    """Each output of a cell against the baseline's, by the run's tolerance and checks.

    Both have been run. Of the stages that wrote `outputs.npz`, the last counts. The list is empty
    if either cell has none, or did not get that far.
    """
    ours, theirs = [await _last_writer(session, each) for each in (cell, baseline)]
    if not (ours and theirs) or (cell.target == baseline.target and ours.stage != theirs.stage):
        return []
    tasks, attempts = session.references.tasks, session.attempts
    rules = replace(tasks.rules(session.job.stages[ours.stage], cell), reference=None)
    judge = await tasks.judge(ours, StandIn(task=theirs, good=theirs), rules, answer=True)
    await attempts.passes(Chain((judge,)))
    if not (verdicts := attempts.history.of(judge.key)):
        return []
    if fault := verdicts[-1].fault:
        raise InfrastructureError(
            f"the outputs of {ours.label} cannot be compared: {fault.message}"
        )
    log = read.attempt_log(session.store.db, verdicts[-1].uid, 2 * LOG_LIMIT)
    answer = json.loads(log.rpartition(f"\n{ANSWER}")[2].partition("\n")[0])
    return [OutputComparison(**figures) for figures in answer]


async def _last_writer(session: Session, cell: Cell) -> Task | None:
    """A stage that a judge refused has still written its outputs."""
    chain = (await session.runner.plan(cell)).without_judges()
    for at, task in reversed(list(enumerate(chain.tasks))):
        if not session.attempts.history.has_passed(task.key):
            if runs_model(session.job.stages[task.stage]):
                return None
        elif await _has_outputs(session, Chain(chain.tasks[: at + 1])):
            return task
    return None


async def _has_outputs(session: Session, chain: Chain) -> bool:
    """The driver looks for itself, so that a command with no outputs needs no judge, nor NumPy."""
    task, attempts = chain.tasks[-1], session.attempts
    if steps.is_built_in((stage := session.job.stages[task.stage]).step):
        return runs_model(stage)
    for is_retry in (False, True):
        passed = [a.uid for a in attempts.history.of(task.key) if a.status is Status.PASS]
        if uid := next(filter(session.executor.holds, reversed(passed)), None):
            await session.executor.fetch_outputs(uid)
            kept = session.planner.locks.installer.cache.root / "artefacts" / uid
            return (kept / "outputs.npz").exists()
        if not is_retry:
            await attempts.walk(chain, fresh=[task.stage], taken=set(passed), alone=False)
    return False
