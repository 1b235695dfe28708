"""One run of `matrix reduce`, from a stored finding or cell to the files of a smaller model."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from matrix.cache.layout import Cache
from matrix.db import reductions
from matrix.db.connection import Database
from matrix.db.store import Store
from matrix.errors import InputError
from matrix.handover.bench import indexes_of
from matrix.handover.case import Case, Side
from matrix.handover.originals import Originals
from matrix.lab.attempts import Attempts
from matrix.lab.lab import open_queue
from matrix.lab.locks import Locks
from matrix.progress import Progress
from matrix.reduce.delivery import Destination
from matrix.reduce.jury import Party
from matrix.reduce.reduction import Reduction
from matrix.reduce.revival import Revival
from matrix.reduce.source import FORMATS
from matrix.reduce.summary import Summary
from matrix.reduce.toolbox import Toolbox
from matrix.releases.index import Index
from matrix.search.boundaries import passes_needed
from matrix.search.observations import VARYING
from matrix.spec.options import SandboxKind
from matrix.steps._step import BASELINE
from matrix.verdicts.status import Status


@dataclass(frozen=True, kw_only=True)
class Request:
    output: Path | None
    anonymize: bool
    most_candidates: int
    sandbox: SandboxKind
    address: str | None


def reduce(db: Database, case: Case, request: Request) -> Summary:
    _check(case)
    cache, progress, now = Cache.default(), Progress(), datetime.now(UTC)
    default = f"reduced-{case.name}"
    for path in [request.output] if request.output else [default + end for end in FORMATS]:
        Destination(cache, Path(path)).check()
    wanted = FORMATS.get(Path(request.output or "").suffix)
    indexes, earlier = indexes_of(case.job), db.row("runs", id=case.bad.cell["run"])
    kind = (
        SandboxKind(earlier["sandbox"]) if request.sandbox is SandboxKind.AUTO else request.sandbox
    )
    with open_queue(cache, indexes, progress, kind=kind, address=request.address) as (uv, queue):
        store = Store(db)
        store.begin_reduction(earlier["id"], started=now, sandbox=uv.sandbox.kind)
        attempts = Attempts(queue=queue, store=store, progress=progress, rerun=False)
        index, originals = Index(indexes), Originals(cache, case.job)
        tools = Toolbox(
            db=db,
            attempts=attempts,
            locks=Locks(uv=uv, index=index, queue=queue, store=store, progress=progress, now=now),
            revival=Revival(uv=uv, queue=queue, originals=originals, progress=progress),
            as_of=earlier["started_at"],
        )
        reduction = _reduction(tools, case, request.most_candidates)
        try:
            with progress.live():
                smallest = asyncio.run(reduction.run(wanted, anonymize=request.anonymize))
        finally:
            store.finish([], reduction.notes)
    output = request.output or Path(default + smallest.source.format.suffix)
    files = Destination(cache, output).write(smallest.files)
    bad, good = (
        store.id_of(result.cell) if result else None
        for result in (smallest.verdict.bad, smallest.verdict.good)
    )
    assert bad, "a candidate that counts has failed"
    reduced = reductions.Reduced(
        run=store.run,
        subject=case.subject,
        bad_cell=bad,
        good_cell=good,
        files=[str(file.resolve()) for file in files],
        is_private=smallest.is_private,
    )
    reductions.save(db, reduced)
    return Summary(case, request.anonymize, reduction, smallest, files)


def _check(case: Case) -> None:
    finding, cell = case.finding or {}, case.bad.cell
    if finding.get("kind") == "metric":
        raise InputError(
            f"finding {case.name} is a step in a metric. Only a failure can be reduced."
        )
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
    for side in case.sides:
        side.work()


def _reduction(tools: Toolbox, case: Case, most_candidates: int) -> Reduction:
    def party(name: str, side: Side) -> Party:
        return Party(name, tools.revival.of(side.work()), tuple(side.cell["axes"].items()))

    bad, failure = party("bad", case.bad), case.bad.failures[0]
    good = party("good", case.good) if case.finding else None
    if not good and failure["status"] == Status.MISMATCH and BASELINE in bad.work.inputs:
        good = Party("good", bad.work.inputs[BASELINE])
    return Reduction(
        tools=tools,
        bad=bad,
        good=good,
        failure=failure,
        tries=passes_needed((case.finding or {}).get("rate") or case.bad.cell["rate"]),
        most_candidates=most_candidates,
    )
