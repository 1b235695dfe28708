"""Finds the model that `matrix reduce` made of a case, for `matrix repro` to use."""

from dataclasses import dataclass, replace
from pathlib import Path

from matrix.cache.directory import Cache
from matrix.cache.files import snapshot
from matrix.db import reductions
from matrix.db.database import Database
from matrix.repro.case import Case, Notice, load
from matrix.repro.packing import named_files


@dataclass(frozen=True)
class ReducedCase:
    """A case as it ran on its reduced model."""

    case: Case
    shareable: set[str]
    """The contents of the model and its data, unless they hold something of the user's."""
    replaced: set[str]
    """Those of the original model and of the scripts that made it, which are no longer needed."""
    files: list[str]
    """Where the model and its data were written, the model first."""
    operators: list[str]


def reduced_case(db: Database, cache: Cache, case: Case, notice: Notice) -> ReducedCase | None:
    """Return the case's latest reduction, if its files are still where they were written."""
    if not (stored := reductions.latest(db, case.subject)):
        return None
    sides = {case.good.name: stored.good_cell, case.bad.name: stored.bad_cell}
    probed = tuple(
        replace(load(db, None, sides[side.name]).bad, name=side.name, label=side.label)
        for side in case.sides
    )
    paths = {name: Path(name) for name in stored.files if Path(name).is_file()}
    contents = {file.content for file in snapshot(cache, paths)}
    given = next(iter(probed[0].tasks.values())).spec.files
    if not {file.content for file in given if "/" not in file.path} <= contents:
        notice(f"{stored.files[0]} or its data has changed or gone, so the whole model is used.")
        return None
    notice(f"It uses the reduced model, {stored.files[0]}.")
    small = replace(case, sides=probed)
    if case.finding and not case.finding["metric"]:
        # The original's errors may quote names that were anonymized.
        error = {name: small.bad.failures[0][name] for name in ("signature", "message")}
        notes = case.finding["notes"][: bool(case.finding["skipped"])]
        small = replace(small, finding=case.finding | error | {"notes": notes})
    replaced = _named(case) - _named(small) - contents
    return ReducedCase(
        small, set() if stored.is_private else contents, replaced, stored.files, stored.operators
    )


def _named(case: Case) -> set[str]:
    return {file.content for task in case.tasks for file in named_files(task)}
