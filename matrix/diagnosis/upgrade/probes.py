"""Runs a set of versions as cells of the job, and makes a finding of each proved break."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from matrix.bisection.algorithms.holds import Hold, PassingSet, ProvedBreak
from matrix.bisection.algorithms.posterior import Tally, posterior_of
from matrix.bisection.algorithms.set_trials import SetOutcome, Untestable, VersionSet, changed
from matrix.bisection.context import SearchContext
from matrix.bisection.failure_search import evidence
from matrix.diagnosis.upgrade.environments import SetResolver
from matrix.envs.lock import pin
from matrix.errors import InfrastructureError
from matrix.failures.status import Failure, Outcome, Status
from matrix.formatting import count, error_line
from matrix.records import Cell, Difference, Finding, FindingKind, Result
from matrix.runner.history import Trial

MAX_RECHECKS = 6
MAX_NAMED = 3
SET_AXIS = "versions"
"""Tells the start from the answer among a run's cells."""


@dataclass(kw_only=True)
class SetRunner:
    """Runs sets of versions. A set passes if each of the job's `cells` does."""

    context: SearchContext
    resolver: SetResolver
    cells: Sequence[Cell]
    _passed: VersionSet = field(default_factory=dict)
    """The last set that passed, from which progress counts changes."""
    _telling: list[int] | None = None
    """After `narrow`, the cells that have failed. Only they are run, once there is one."""

    def cells_of(self, versions: VersionSet) -> list[Cell]:
        """The job's cells with this set's locks."""
        return [self._with(cell, versions) for cell in self.cells]

    async def run(self, versions: VersionSet, number: int) -> SetOutcome:
        """The outcome of the set's nth run, which is executed only if it is not stored."""
        moves = {f"{p.name} {versions[p]}": None for p in changed(self._passed, versions)}
        more = f" and {len(moves) - MAX_NAMED} more" * (len(moves) > MAX_NAMED)
        words = ", ".join(list(moves)[:MAX_NAMED]) + more or "the start"
        with self.context.progress.searching(SET_AXIS, "confirming" if number else words):
            outcome = await self._run_cells(self.cells_of(versions), number)
        self._passed = self._passed if outcome else versions
        return outcome

    def anew(self) -> "SetRunner":
        """A runner of the same cells that has learned nothing about them."""
        return SetRunner(context=self.context, resolver=self.resolver, cells=self.cells)

    def narrow(self) -> None:
        """Run only the cells that have been seen to fail. `widen` must then check the answer."""
        self._telling = self._telling or []

    async def widen(self, versions: VersionSet) -> bool:
        """Run a set in the cells that were left out. Returns whether one fails, and now counts."""
        if not self._telling:
            return False
        left = [at for at in range(len(self.cells)) if at not in self._telling]
        failed, _ = await self._first_failure(self.cells_of(versions), left, 0)
        self._telling += failed
        return bool(failed)

    async def _run_cells(self, cells: Sequence[Cell], number: int) -> SetOutcome:
        chosen = self._telling or range(len(cells))
        failed, outcome = await self._first_failure(cells, chosen, number)
        if self._telling == []:
            self._telling = failed
        return outcome

    async def _first_failure(
        self, cells: Sequence[Cell], chosen: Sequence[int], number: int
    ) -> tuple[list[int], SetOutcome]:
        """One cell runs first, since a set that fails in one often fails in all."""
        for group in (chosen[:1], chosen[1:]):
            outcomes = await asyncio.gather(*(self._outcome(cells[at], number) for at in group))
            for at, outcome in zip(group, outcomes, strict=True):
                if outcome:
                    return [at], outcome
        return [], None

    async def results(self, versions: VersionSet, label: str) -> list[Result]:
        """The result of each cell of a set, recorded under this label for the run's reports."""
        cells = (replace(c, axes=(*c.axes, (SET_AXIS, label))) for c in self.cells_of(versions))
        return list(await asyncio.gather(*(self.context.runner.run(c, swept=True) for c in cells)))

    async def recheck(self, answer: PassingSet) -> bool:
        """Whether one run has seen both sides of each break, by now. The world may change."""
        for proof in filter(None, (hold.proof for hold in answer.holds)):
            good, bad = self._sides(answer.versions, proof)
            sides = {good: None, bad: proof.failure}
            for _ in range(MAX_RECHECKS):
                runs = {cell: self._runs(cell, outcome) for cell, outcome in sides.items()}
                if runs[good] & runs[bad]:
                    break
                for cell in (cell for cell in sides if self.context.log.run not in runs[cell]):
                    await self.context.runner.repeat(cell, self._fresh(cell), execute=True)
            else:
                return False
        return True

    async def finding(self, good: VersionSet, hold: Hold, *, is_older: bool) -> Finding:
        """The break of a held package. If its release `is_older` than the good one, the fix."""
        proof, name = hold.proof, hold.package.name
        assert proof, "only a release that failed makes a finding"
        sides, values = self._sides(good, proof), (good[hold.package], proof.release)
        trials = [self._trials(cell) for cell in sides]
        hits = [[t for t in side if t.outcome == proof.failure] for side in trials]
        tallies = (Tally(at, len(hits[at]), len(trials[at]) - len(hits[at])) for at in (0, 1))
        named = [replace(c, axes=(*c.axes, (name, v))) for c, v in zip(sides, values, strict=True)]
        await asyncio.gather(*map(self.context.runner.run, named))
        step = -1 if is_older else 1
        before, after = values[::step]
        passed = sum(trial.outcome is None for trial in trials[0])
        said = (
            f"{values[0]} passed {passed} of {len(trials[0])}",
            f"{values[1]} failed {len(hits[1])} of {len(trials[1])}",
        )
        is_steady = len(hits[1]) == len(trials[1]) or passed < len(trials[0])
        own = dict(sides[1].axes)
        return Finding(
            kind=FindingKind.FIX if is_older else FindingKind.BREAK,
            axis=name,
            before=before,
            after=after,
            stage=proof.failure.stage,
            confidence=int(posterior_of(tuple(tallies)).flips[0] * 1000) / 1000,
            cells=(named[::step][0], named[::step][1]),
            evidence=", ".join(said[::step]),
            attempt=hits[1][0].attempt,
            skipped=list(proof.skipped)[::step],
            requires={p.name: [proof.versions[p]] for p in filter(None, [proof.partner])},
            cause=[
                Difference(p.stage, p.name, *(good[p], proof.versions[p])[::step])
                for p in (hold.package, *proof.along)
            ],
            rate=None if is_steady else round(len(hits[1]) / len(trials[1]), 2),
            works=[" ".join(pin(p.name, good[p]) for p in changed(good, proof.versions))],
            notes=[
                *[f"seen with {', '.join(f'{n}={v}' for n, v in own.items())}"] * bool(own),
                *[f"{count(len(proof.along), 'package')} moved with it, and may share the blame"]
                * bool(proof.along),
                *[f"a range, since these could not be tested: {', '.join(proof.skipped)}"]
                * bool(proof.skipped),
            ],
        )

    def message(self, versions: VersionSet, outcome: Failure | Untestable) -> str:
        """How a set that has been run ended, on one line."""
        if isinstance(outcome, Untestable):
            return outcome.reason
        trials = (trial for cell in self.cells_of(versions) for trial in self._trials(cell))
        fault = next(t.attempt.fault for t in trials if t.outcome == outcome)
        return error_line(outcome.signature, fault.message if fault else None)

    async def _outcome(self, cell: Cell, number: int) -> SetOutcome:
        runner, fresh = self.context.runner, self._fresh(cell)
        result = await runner.run(cell, fresh)
        while result.status.is_evidence and len(self._trials(cell)) <= number:
            known = len(self._trials(cell))
            await runner.repeat(cell, fresh)
            if len(self._trials(cell)) == known:
                await runner.repeat(cell, fresh, execute=True)
            if len(self._trials(cell)) == known:
                return Untestable("it could not be run again.")
        if result.status.is_evidence:
            return self._trials(cell)[number].outcome
        assert result.fault, "a cell that was not tested says why"
        if result.status is Status.ERROR:
            raise InfrastructureError(result.fault.message)
        return Untestable(error_line(result.fault.signature, result.fault.message))

    def _sides(self, good: VersionSet, proof: ProvedBreak) -> tuple[Cell, Cell]:
        pairs = zip(self.cells_of(good), self.cells_of(proof.versions), strict=True)
        return next(pair for pair in pairs if self._runs(pair[1], proof.failure))

    def _runs(self, cell: Cell, outcome: Outcome) -> set[int]:
        return {trial.attempt.run for trial in self._trials(cell) if trial.outcome == outcome}

    def _trials(self, cell: Cell) -> list[Trial]:
        is_known = cell in self.context.runner.results
        return evidence(self.context, cell, self._fresh(cell)) if is_known else []

    def _fresh(self, cell: Cell) -> frozenset[str]:
        return frozenset(stage.name for stage in self.context.job.chain(cell.target))

    def _with(self, cell: Cell, versions: VersionSet) -> Cell:
        stages = (stage.name for stage in self.context.job.chain(cell.target))
        return replace(
            cell, overrides=tuple((s, self.resolver.recipe(versions, s)) for s in stages)
        )
