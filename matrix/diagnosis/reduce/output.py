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
    cache: Cache
    model: Path

    def check(self) -> None:
        """Before any work, so that none is done for nothing."""
        for name in ("", INPUTS, REFERENCE):
            check_free(self.cache, self._place(name))

    def write(self, files: tuple[File, ...]) -> list[Path]:
        places = {self._place(file.path): file for file in files}
        for place in places:
            check_free(self.cache, place)
        self._place(REFERENCE).unlink(missing_ok=True)  # An earlier model's.
        for place, file in places.items():
            copy_for_user(self.cache.root / "files" / file.content, place)
        written.remember(self.cache, places)
        return sorted(places, key=lambda place: place != self.model)

    def _place(self, name: str) -> Path:
        if name in (INPUTS, REFERENCE):
            return self.model.with_name(f"{self.model.stem}.{name}")
        return self.model.with_name(name) if name == WEIGHTS else self.model


async def files_of(tools: ReductionStages, cut: Task, kind: ModelFormat) -> tuple[File, ...]:
    """The model and its data, as `present` takes them."""
    cache, name = tools.locks.uv.cache, (await tools.ask(cut, "cut the model"))["model"]
    names = {f"model{kind.suffix}": name} | {name: name for name in (INPUTS, REFERENCE, WEIGHTS)}
    with cache.scratch() as scratch:
        artefacts.lend(cache, await _artefact(tools, cut), lent := scratch / "lent")
        found = {name: lent / own for name, own in names.items()}
        # A stage wrote them, so none is followed as a link.
        return snapshot(
            cache, {n: p for n, p in found.items() if p.is_file() and not p.is_symlink()}
        )


async def _artefact(tools: ReductionStages, task: Task) -> str:
    """Made again if only its verdict is left."""
    attempts = tools.attempts
    lost = {a.uid for a in attempts.history.of(task.key) if not attempts.executor.holds(a.uid)}
    await attempts.walk(Chain((task,)), fresh=[task.stage], taken=lost, alone=False)
    for attempt in reversed(attempts.history.of(task.key)):
        if attempt.status is Status.PASS and attempts.executor.holds(attempt.uid):
            await attempts.executor.fetch_outputs(attempt.uid)
            return attempt.uid
    raise InfrastructureError("the reduced model was lost, and making it again failed.")
