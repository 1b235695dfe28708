"""`matrix compare`: each cell against the baseline, in its figures and its outputs."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from matrix.bisection.algorithms.ratios import (
    MARGIN,
    MAX_ROUNDS,
    MetricRatio,
    MetricVerdict,
    compare_exact,
    compare_pairs,
    fewest_rounds,
)
from matrix.bisection.metric_search import split_metric
from matrix.bisection.rounds import (
    MAX_FAILED_ROUNDS,
    Measurement,
    is_noisy,
    measurements,
    run_round,
)
from matrix.bisection.run import Interrupted, JobRun, RunSummary
from matrix.db import figures
from matrix.db.read import Row
from matrix.digest import digest
from matrix.errors import InputError
from matrix.formatting import count, describe, error_line
from matrix.records import USAGE, Cell
from matrix.runner.cells import is_excluded
from matrix.runner.exit_code import cell_name
from matrix.runner.outputs import OutputComparison, compare_outputs
from matrix.runner.session import Session, open_session
from matrix.runner.setup import Setup

logger = logging.getLogger(__name__)
SECONDS_FOR_EACH_CELL = 120
"""The default budget. It gives way until there is a first interval."""


def baselines(setup: Setup) -> dict[Cell, Cell]:
    """Each cell that is to be compared, in the order in which its values were given, and with what.

    The baseline of a target has the first value of each axis.
    """
    given = {name: list(axis.chosen.values()) for name, axis in setup.axes.items()}
    first, targets = {name: values[0] for name, values in given.items()}, setup.job.targets

    def place(cell: Cell) -> list[int]:
        return [targets.index(cell.target), *(given[n].index(value) for n, value in cell.axes)]

    found = {c: c.at(first) for c in sorted(setup.cells, key=place) if c != c.at(first)}
    if not found:
        raise InputError(
            f"{setup.job.place}: there is one cell only, and nothing to compare it with. "
            "Give an axis two values, such as --axis numpy=1.26,2.2."
        )
    for baseline in found.values():
        if is_excluded(setup.job, baseline):
            raise InputError(
                f"{setup.job.place}: an [[exclude]] covers the baseline, "
                f"{describe(baseline.values)}. Put another value first."
            )
    return found


def compare(run: JobRun, budget: float | None) -> RunSummary:
    """Compare the cells of a job with their baselines. `budget` is the seconds for the rounds."""
    pairs = baselines(run.setup)
    # With a metric, a session keeps each stage on one node.
    options = replace(run.options, metric=run.options.metric or "seconds")
    with open_session(run.setup, options, run.db, run.progress, "compare") as session:
        comparer = CellComparer(session, run.options.metric, budget)
        try:
            with run.progress.live():
                asyncio.run(comparer.compare(pairs))
        except KeyboardInterrupt:
            session.store.save_notes(session.outside.notes)
            raise Interrupted(RunSummary.of(session, 130)) from None
        return run.finish(session, comparer.notes(), comparer.refusals())


@dataclass(kw_only=True, eq=False)
class ComparedCell:
    """A cell, its baseline, and the rounds in which both were measured."""

    cell: Cell
    baseline: Cell
    timed: tuple[str, ...]
    """The stages that each round executes."""
    metric: str | None = None
    """The one that the verdict is about. None if the two cannot both be measured."""
    awaited: Sequence[str] = ()
    """The metrics whose intervals must be narrow before the rounds end."""
    sizes: Mapping[str, MetricRatio] = field(default_factory=dict)
    outputs: Sequence[OutputComparison] = ()
    subject: str = ""
    """Equal in every run that times the same tasks."""
    series: int = 0
    rounds: list[tuple[Measurement, Measurement]] = field(default_factory=list)

    def ratios(self) -> dict[str, MetricRatio]:
        """Each metric that both sides have, by `stage.metric`."""
        pairs: dict[tuple[str, str], list[tuple[float, float]]] = {}
        for first, second in self.rounds:
            for stage in self.timed:
                for name, value in first[stage].metrics.items():
                    if name in (other := second[stage].metrics):
                        pairs.setdefault((stage, name), []).append((value, other[name]))
        return {
            f"{stage}.{name}": compare_pairs(values, floor=MARGIN * is_noisy(name))
            for (stage, name), values in pairs.items()
        } | dict(self.sizes)

    @property
    def is_done(self) -> bool:
        """Whether no further round is wanted."""
        if not self.metric or len(self.rounds) >= MAX_ROUNDS:
            return True
        ratios = self.ratios()
        is_settled = all(name in ratios and ratios[name].is_settled for name in self.awaited)
        return is_settled and bool(self.rounds)


@dataclass
class CellComparer:
    """Runs the cells, compares their outputs, and times them in rounds."""

    session: Session
    metric: str | None
    budget: float | None
    sides: list[ComparedCell] = field(default_factory=list)
    _failed_rounds: Counter[Cell] = field(default_factory=Counter)

    async def compare(self, pairs: Mapping[Cell, Cell]) -> None:
        """Compare each cell with its baseline. What is known is stored after every round."""
        session = self.session
        # The first run of a cell fills caches, and is not timed. So these may run side by side.
        session.attempts.alone = False
        await session.sweep(list(dict.fromkeys([*pairs.values(), *pairs])))
        await session.outside.check()
        self.sides = await asyncio.gather(*(self._prepare(*pair) for pair in pairs.items()))
        for side in self.sides:
            self._save(side)
        session.attempts.alone = True
        deadline = time.monotonic() + (self.budget or SECONDS_FOR_EACH_CELL * len(self.sides))
        waiting = list(filter(self._wants_a_round, self.sides))
        while waiting:
            for target in dict.fromkeys(side.cell.target for side in waiting):
                await self._round([side for side in waiting if side.cell.target == target])
            waiting = list(filter(self._wants_a_round, waiting))
            if time.monotonic() >= deadline:
                least = 0 if self.budget else fewest_rounds()
                waiting = [side for side in waiting if len(side.rounds) < least]
        await session.refresh()

    def notes(self) -> list[str]:
        """Why some figures are missing or less sure than they could be."""
        found = [*self.session.outside.notes]
        results = self.session.runner.results
        for cell, failed in self._failed_rounds.items():
            found.append(f"{cell_name(results[cell])} gave no time in {count(failed, 'round')}.")
        unclear = [
            side
            for side in self.sides
            if side.metric in (ratios := side.ratios())
            and ratios[side.metric].verdict is MetricVerdict.UNCLEAR
        ]
        if any(map(self._wants_a_round, unclear)):
            found.append("The budget is spent. The same command goes on from these rounds.")
        if any(len(side.rounds) >= MAX_ROUNDS for side in unclear):
            found.append(
                f"{MAX_ROUNDS} rounds could not tell: the noise is too large, or the difference "
                "too small. On a quieter machine, --rerun measures anew."
            )
        for side in self.sides:
            nodes = [{a.node for a in one.values()} for both in side.rounds[:1] for one in both]
            if nodes and nodes[0] != nodes[1]:
                found.append(
                    f"{cell_name(results[side.cell])} needs another node than the baseline, "
                    "so its ratios compare the machines too."
                )
        return found

    def refusals(self) -> list[str]:
        """The reasons to exit 1. A value that fails where the baseline works is an answer."""
        results, reasons = self.session.runner.results, []
        for side in self.sides:
            own, first = results[side.cell], results[side.baseline]
            if not self._measured(side.baseline, side.timed) and first.fault:
                error = error_line(first.fault.signature, first.fault.message)
                reasons.append(
                    f"the baseline, {cell_name(first)}, does not run ({first.status}): {error}. "
                    "Put a value that works first."
                )
            elif not own.status.is_evidence:
                reasons.append(f"{cell_name(own)} cannot be tested ({own.status}).")
            elif side.rounds or not self._measured(side.cell, side.timed):
                return []
            elif self.metric and not side.metric:
                shared = (name for name in own.metrics if name in first.metrics)
                reasons.append(f"there is no metric {self.metric}, only {', '.join(shared)}.")
            else:
                reasons.append(f"no round measured both {cell_name(own)} and the baseline.")
        return [f"No answer: {reason}" for reason in dict.fromkeys(reasons)]

    async def _prepare(self, cell: Cell, baseline: Cell) -> ComparedCell:
        session, job = self.session, self.session.job
        stage, name = split_metric(job, self.metric or "", cell.target)
        chain = [one.name for one in job.chain(cell.target)]
        if stage not in chain:
            stage, name = cell.target, ""
        timed = tuple(s for s in chain if s == stage or stage in job.stages[s].ancestors)
        side = ComparedCell(cell=cell, baseline=baseline, timed=timed)
        first, own = (self._measured(one, timed) for one in (baseline, cell))
        before, after = (session.runner.results[one].metrics for one in (baseline, cell))
        side.sizes = {
            size: compare_exact(before[size], after[size])
            for size in before
            if size.endswith(".size_bytes") and size in after
        }
        if not (first and own):
            return side
        side.outputs = await compare_outputs(session, cell, baseline)
        shared = [one for one in first[-1][stage].metrics if one in own[-1][stage].metrics]
        chosen = name or ("latency_ms" if "latency_ms" in shared else "seconds")
        if chosen in shared:
            # What a command reports by itself is what its user cares about.
            is_open = not name and not job.stages[stage].step
            others = [one for one in shared if is_open and one not in USAGE]
            side.metric = f"{stage}.{chosen}"
            side.awaited = [f"{stage}.{one}" for one in (chosen, *others)]
            self._resume(side, first, own)
        return side

    def _resume(
        self, side: ComparedCell, first: Sequence[Measurement], own: Sequence[Measurement]
    ) -> None:
        """Take up the rounds of earlier runs, as far as their attempts still count."""
        side.subject = digest(
            [[one[-1][stage].key for stage in side.timed] for one in (first, own)]
        )
        side.series, stored = figures.latest_series(self.session.store.db, side.subject)
        known = {digest(_uids(one)): one for one in (*first, *own)}
        side.rounds = [
            (known[a], known[b])
            for a, b in (map(digest, uids) for uids in stored if not self.session.attempts.rerun)
            if a in known and b in known
        ]
        logger.info(
            "%s has %s stored", describe(side.cell.values), count(len(side.rounds), "round")
        )

    def _wants_a_round(self, side: ComparedCell) -> bool:
        failed = max(self._failed_rounds[cell] for cell in (side.cell, side.baseline))
        return failed < MAX_FAILED_ROUNDS and not side.is_done

    async def _round(self, sides: Sequence[ComparedCell]) -> None:
        """One round for some cells of one target."""
        baseline, timed = sides[0].baseline, sides[0].timed
        cells = [baseline, *(side.cell for side in sides)]
        number = min(len(side.rounds) for side in sides) + 1
        with self.session.progress.searching(baseline.target, f"round {number}"):
            found = await run_round(
                self.session.runner, cells, fresh=frozenset(timed), stages=timed
            )
        self._failed_rounds.update(cell for cell in cells if cell not in found)
        for side in sides:
            if baseline in found and side.cell in found:
                both = (found[baseline], found[side.cell])
                # Another machine has other ratios.
                if not side.rounds or _nodes(side.rounds[-1]) != _nodes(both):
                    side.series, side.rounds = side.series + 1, []
                side.rounds.append(both)
                figures.save_round(
                    self.session.store.db, side.subject, side.series, *map(_uids, both)
                )
                self._save(side)

    def _measured(self, cell: Cell, timed: Sequence[str]) -> list[Measurement]:
        return measurements(self.session.runner, cell, timed)

    def _save(self, side: ComparedCell) -> None:
        store = self.session.store
        figures.save_comparison(
            store.db,
            cell=store.id_of(side.cell),
            baseline_cell=store.id_of(side.baseline),
            position=self.sides.index(side),
            metric=side.metric,
            rounds=len(side.rounds),
            metrics={name: _ratio_json(ratio) for name, ratio in side.ratios().items()},
            outputs=list(map(_output_json, side.outputs)),
        )


def _uids(measurement: Measurement) -> dict[str, str]:
    return {stage: measurement[stage].uid for stage in sorted(measurement)}


def _nodes(both: Sequence[Measurement]) -> list[str | None]:
    return [one[stage].node for one in both for stage in sorted(one)]


def _ratio_json(found: MetricRatio) -> Row:
    return {
        "baseline": found.baseline,
        "value": found.value,
        "ratio": found.ratio,
        "interval": found.interval,
        "verdict": found.verdict,
    }


def _output_json(output: OutputComparison) -> Row:
    numbers = {
        "max_error": output.max_error,
        "max_relative_error": output.max_relative_error,
        "share": output.share,
        "cosine": output.cosine,
        "top1": output.top1,
    }
    # JSON has no NaN and no infinity.
    finite = {k: v if v is not None and math.isfinite(v) else None for k, v in numbers.items()}
    return {"name": output.name, "verdict": output.verdict, **finite}
