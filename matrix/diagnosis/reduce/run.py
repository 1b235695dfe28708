"""`matrix reduce` from end to end: check the case, run the search, store and report the result."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from matrix.bisection.algorithms.transitions import passes_needed
from matrix.cache.directory import Cache
from matrix.config.options import SandboxKind
from matrix.db import reductions
from matrix.db.database import Database
from matrix.db.read import Row
from matrix.diagnosis.explain.run import suspects_of
from matrix.diagnosis.reduce.models import FORMATS
from matrix.diagnosis.reduce.oracle import ProbeSide
from matrix.diagnosis.reduce.output import OutputFiles
from matrix.diagnosis.reduce.reduction import ReducedModel, Reduction
from matrix.diagnosis.reduce.stages import ReductionStages
from matrix.diagnosis.session import DiagnosisSession, open_diagnosis
from matrix.errors import InputError
from matrix.failures.status import VARYING, Status
from matrix.formatting import count, error_line, printable
from matrix.progress import Progress
from matrix.report.finding import metric_text
from matrix.repro.case import Case, Side
from matrix.repro.old_steps import with_runnable_steps

LISTED_NODES = 12


@dataclass(frozen=True, kw_only=True)
class ReduceOptions:
    """The flags of `matrix reduce`."""

    output: Path | None
    anonymize: bool
    most_candidates: int
    sandbox: SandboxKind
    address: str | None


@dataclass(frozen=True)
class ReductionSummary:
    """A finished reduction, for the terminal and as JSON."""

    case: Case
    anonymized: bool
    reduction: Reduction
    smallest: ReducedModel
    files: list[Path]

    def document(self) -> Row:
        """Return the JSON. Its fields are public: add to them, and never change one."""
        attempts, smallest = self.reduction.stages.attempts, self.smallest
        fault = smallest.verdict.bad and smallest.verdict.bad.fault
        return {
            "run": attempts.store.run,
            "executed": attempts.executed,
            "reused": len(attempts.history.reused),
            "candidates": self.reduction.candidates,
            "nodes_before": smallest.nodes_before,
            "nodes": [{"operator": operator, "name": name} for operator, name in smallest.nodes],
            "lengths": [{"before": old, "after": new} for old, new in smallest.lengths.items()],
            "signature": fault and fault.signature,
            "metric": self._metric,
            "anonymized": self.anonymized,
            "files": list(map(str, self.files)),
            "notes": self.reduction.notes,
        }

    @property
    def _metric(self) -> Row | None:
        stated, found = self.reduction.metric, self.smallest.verdict.metric
        levels = found and {"before": found.baseline, "after": found.value, "ratio": found.ratio}
        return stated | levels if stated and levels else None

    def lines(self) -> Iterator[str]:
        """Yield the lines for the terminal."""
        facts, case, nodes = self.document(), self.case, self.smallest.nodes
        yield printable(
            f"Reduced {self.smallest.source} from {count(facts['nodes_before'], 'node')} "
            f"to {len(nodes):,}, in {count(facts['candidates'], 'candidate')}:"
        )
        for operator, name in nodes[:LISTED_NODES]:
            yield printable(f"  {operator}  {name}".rstrip())
        if len(nodes) > LISTED_NODES:
            yield f"  and {len(nodes) - LISTED_NODES:,} more"
        if changes := [f"{old:,} to {new:,}" for old, new in self.smallest.lengths.items()]:
            yield f"Dimensions were shortened: {', '.join(changes)}."
        cell = case.bad.cell["cell"]
        if facts["metric"] and self.reduction.metric:
            yield printable(f"From {case.good.label} to {case.bad.label}:")
            yield printable(f"  now {metric_text(facts['metric'])}")
            yield printable(f"  in the original, {metric_text(self.reduction.metric)}")
        elif case.finding:
            yield printable(f"It passes with {case.good.label}, and fails with {case.bad.label}:")
        else:
            yield f"It fails as cell {cell} does:"
        if fault := self.smallest.verdict.bad and self.smallest.verdict.bad.fault:
            yield f"  {error_line(fault.signature, fault.message)}"
        yield from map(printable, facts["notes"])
        yield printable(f"Wrote {', '.join(facts['files'])}.")
        if self.anonymized:
            yield "Weights, inputs, names and metadata were replaced, and the fault survived."
        else:
            yield "They hold names and values of the original. --anonymize replaces those."
        subject = case.name if case.finding else f"--cell {cell}"
        yield f"Next: matrix repro {subject}"
        executed = count(facts["executed"], "attempt")
        yield f"Run {facts['run']}: {executed} executed, {facts['reused']:,} reused."


def reduce(db: Database, case: Case, request: ReduceOptions) -> ReductionSummary:
    """Reduce a case's model in a run of its own, write the files, and record them for `repro`."""
    _check(case)
    for side in case.sides:
        side.task()
    cache = Cache.default()
    case = with_runnable_steps(case, cache, Progress().notice)
    default = f"reduced-{case.name}"
    for path in [request.output] if request.output else [default + end for end in FORMATS]:
        OutputFiles(cache, Path(path)).check()
    wanted = FORMATS.get(Path(request.output or "").suffix)
    with open_diagnosis(
        db,
        case,
        "reduce",
        sandbox=request.sandbox,
        address=request.address,
        alone=bool(_metric_of(case)),
    ) as session:
        store = session.store
        stages = ReductionStages(
            db=db,
            attempts=session.attempts,
            locks=session.locks,
            loader=session.loader,
            as_of=session.as_of,
        )
        reduction = _reduction(stages, case, session, request.most_candidates)
        try:
            with session.progress.live():
                smallest = asyncio.run(reduction.run(wanted, anonymize=request.anonymize))
        finally:
            store.finish([], reduction.notes)
    output = request.output or Path(default + smallest.source.format.suffix)
    files = OutputFiles(cache, output).write(smallest.files)
    bad, good = smallest.verdict.bad, smallest.verdict.good
    assert bad, "a candidate that counts has run"
    reduced = reductions.StoredReduction(
        run=store.run,
        subject=case.subject,
        bad_cell=store.id_of(bad.cell),
        good_cell=store.id_of(good.cell) if good else None,
        files=[str(file.resolve()) for file in files],
        is_private=smallest.is_private,
        operators=[operator for operator, _ in smallest.nodes],
    )
    reductions.save(db, reduced)
    return ReductionSummary(case, request.anonymize, reduction, smallest, files)


def _metric_of(case: Case) -> Row | None:
    return (case.finding or {}).get("metric")


def _check(case: Case) -> None:
    finding, cell = case.finding or {}, case.bad.cell
    if _metric_of(case):
        return
    if finding.get("kind") == "change":
        raise InputError(
            f"neither side of finding {case.name} passes. Reduce one of its failures alone: "
            f"--cell {finding['before_cell']} or --cell {finding['after_cell']}."
        )
    if VARYING.signature in finding.get("notes", ()):
        raise InputError(f"finding {case.name} fails differently each time, so none can match it.")
    if cell["status"] == Status.PASS and not case.bad.failures:
        raise InputError(f"cell {cell['cell']} passes. Only a failure can be reduced.")
    if not (case.bad.failures and Status(case.bad.failures[0]["status"]).is_failure):
        raise case.bad.untested()


def _reduction(
    stages: ReductionStages, case: Case, session: DiagnosisSession, most_candidates: int
) -> Reduction:
    async def suspects() -> list[Row]:
        """Any cut through a quantised model may differ, so wrong numbers are first explained."""
        if case.explanation:
            return list(case.explanation["suspects"])
        is_mismatch = not _metric_of(case) and failure and failure["status"] == Status.MISMATCH
        return await suspects_of(stages.db, case, session) if is_mismatch else []

    def probe_side(name: str, side: Side) -> ProbeSide:
        task, last = map(stages.loader.of, (side.task(), case.last_task(side)))
        return ProbeSide(
            name, task, tuple(side.cell["axes"].items()), last if last.judged else None
        )

    bad, failure = probe_side("bad", case.bad), next(iter(case.bad.failures), None)
    good = probe_side("good", case.good) if case.finding else None
    if not good and failure and failure["status"] == Status.MISMATCH and bad.baseline:
        good = ProbeSide("good", bad.baseline)
    return Reduction(
        stages=stages,
        bad=bad,
        good=good,
        failure=failure,
        metric=_metric_of(case),
        suspects=suspects,
        tries=passes_needed((case.finding or {}).get("rate") or case.bad.cell["rate"]),
        most_candidates=most_candidates,
    )
