"""Writes the artefacts and the locks of a cell: the model to ship, and what it is known to need."""

import shutil
from pathlib import Path

from matrix.cache import artefacts
from matrix.handover.bench import Bench
from matrix.handover.case import Side
from matrix.handover.originals import Originals
from matrix.handover.output import copy_for_user, new_folder
from matrix.handover.privacy import SECRET_FILE
from matrix.handover.requirements import requirements


def export(bench: Bench, side: Side, path: Path) -> None:
    """A subfolder with the outputs of each stage that passed, and a lock for every stage."""
    originals = Originals(bench.cache, bench.case.job)
    side.work(next(iter(side.works), None))  # Refuses a cell of which no stage could be tried.
    passed = [stage["stage"] for stage in side.cell["stages"] if stage["status"] == "pass"]
    with new_folder(bench.cache, path) as folder:
        for stage, work in side.works.items():
            lock = requirements(work.spec.lock, originals)
            lock.write(folder, stage)
            for file in lock.files:
                if not SECRET_FILE.fullmatch(Path(file.path).name):
                    copy_for_user(originals.stored(file), folder / file.path)
        wanted = {key: work for stage in passed for key, work in side.works[stage].route.items()}
        lineage = bench.artefacts(wanted, side.attempts.values())
        for stage in passed:
            _copy_artefact(bench, lineage[side.works[stage].key], folder / stage)


def _copy_artefact(bench: Bench, uid: str, target: Path) -> None:
    with bench.cache.scratch() as scratch:
        artefacts.lend(bench.cache, uid, lent := scratch / "lent")
        if any(lent.iterdir()):
            shutil.copytree(
                lent, target, symlinks=True, copy_function=copy_for_user, dirs_exist_ok=True
            )
    for folder in (target, *target.rglob("*")):
        if folder.is_dir() and not folder.is_symlink():
            folder.chmod(0o755)
