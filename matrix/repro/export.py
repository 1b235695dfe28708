"""Writes the artefacts and the locks of a cell: the model to ship, and what it is known to need."""

import shutil
from pathlib import Path

from matrix.cache import artefacts
from matrix.executor.task import is_judge
from matrix.repro.case import Side
from matrix.repro.output import copy_for_user, new_folder
from matrix.repro.privacy import SECRET_FILE
from matrix.repro.replay import Replay
from matrix.repro.requirements import requirements
from matrix.repro.user_files import UserFiles


def export(replay: Replay, side: Side, path: Path) -> None:
    """Write every stage's lock, and the outputs of each that ran to its end, right or wrong."""
    user_files = UserFiles(replay.cache, replay.case.job)
    side.task(next(iter(side.tasks), None))  # Refuses a cell of which no stage could be tried.
    tasks = {stage: task for stage, task in side.tasks.items() if not is_judge(stage)}
    passed = [
        s["stage"] for s in side.cell["stages"] if s["status"] == "pass" and s["stage"] in tasks
    ]
    with new_folder(replay.cache, path) as folder:
        for stage, task in tasks.items():
            lock = requirements(task.spec.lock, user_files)
            lock.write(folder, stage)
            for file in lock.files:
                if not SECRET_FILE.fullmatch(Path(file.path).name):
                    copy_for_user(user_files.stored(file), folder / file.path)
        wanted = {key: task for stage in passed for key, task in side.tasks[stage].route.items()}
        lineage = replay.artefacts(wanted, (side.attempts[stage] for stage in passed))
        for stage in passed:
            _copy_artefact(replay, lineage[side.tasks[stage].key], folder / stage)


def _copy_artefact(replay: Replay, uid: str, target: Path) -> None:
    with replay.cache.scratch() as scratch:
        artefacts.lay_out(replay.cache, uid, lent := scratch / "lent")
        if any(lent.iterdir()):
            shutil.copytree(
                lent, target, symlinks=True, copy_function=copy_for_user, dirs_exist_ok=True
            )
    for folder in (target, *target.rglob("*")):
        if folder.is_dir() and not folder.is_symlink():
            folder.chmod(0o755)
