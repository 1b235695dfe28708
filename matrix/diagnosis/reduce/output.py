"""Brings a candidate's files to the driver, and writes them for the user."""

from dataclasses import dataclass
from pathlib import Path

from matrix.cache import artefacts, written
from matrix.cache.directory import Cache
from matrix.cache.files import File, snapshot
from matrix.diagnosis.reduce.models import ModelFormat
from matrix.diagnosis.reduce.stages import ReductionStages
from matrix.errors import InfrastructureError
from matrix.executor.task import Chain, Task
from matrix.failures.status import Status
from matrix.repro.output import check_free, copy_for_user
from matrix.steps._onnx_graph import WEIGHTS
from matrix.steps.reducing.tool import INPUTS, REFERENCE


@dataclass(frozen=True)
class OutputFiles:
    """Where the reduced model goes, with its inputs and reference beside it."""

    cache: Cache
    model: Path

    def check(self) -> None:
        """Raise if a path is taken. Call it early, so that no work is done for nothing."""
        for name in ("", INPUTS, REFERENCE):
            check_free(self.cache, self._path(name))

    def write(self, files: tuple[File, ...]) -> list[Path]:
        """Copy the files out of the cache, and return their paths, the model's first."""
        paths = {self._path(file.path): file for file in files}
        for path in paths:
            check_free(self.cache, path)
        self._path(REFERENCE).unlink(missing_ok=True)  # An earlier model's.
        for path, file in paths.items():
            copy_for_user(self.cache.root / "files" / file.content, path)
        written.remember(self.cache, paths)
        return sorted(paths, key=lambda path: path != self.model)

    def _path(self, name: str) -> Path:
        if name in (INPUTS, REFERENCE):
            return self.model.with_name(f"{self.model.stem}.{name}")
        return self.model.with_name(name) if name == WEIGHTS else self.model


async def files_of(stages: ReductionStages, cut: Task, kind: ModelFormat) -> tuple[File, ...]:
    """Bring a candidate's model and data into the driver's cache, named for `from_files`."""
    cache, name = stages.locks.installer.cache, (await stages.ask(cut, "cut the model"))["model"]
    names = {f"model{kind.suffix}": name} | {name: name for name in (INPUTS, REFERENCE, WEIGHTS)}
    with cache.scratch() as scratch:
        artefacts.lay_out(cache, await _artefact(stages, cut), lent := scratch / "lent")
        found = {name: lent / own for name, own in names.items()}
        # A stage wrote them, so none is followed as a link.
        regular = {n: p for n, p in found.items() if p.is_file() and not p.is_symlink()}
        return snapshot(cache, regular)


async def _artefact(stages: ReductionStages, task: Task) -> str:
    """Fetch a task's outputs and return their uid. They are made again if they were lost."""
    attempts = stages.attempts
    lost = {a.uid for a in attempts.history.of(task.key) if not attempts.executor.holds(a.uid)}
    await attempts.walk(Chain((task,)), fresh=[task.stage], taken=lost, alone=False)
    for attempt in reversed(attempts.history.of(task.key)):
        if attempt.status is Status.PASS and attempts.executor.holds(attempt.uid):
            await attempts.executor.fetch_outputs(attempt.uid)
            return attempt.uid
    raise InfrastructureError("the reduced model was lost, and making it again failed.")
