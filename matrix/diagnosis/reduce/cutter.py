"""Makes the candidates of one model: the tasks that cut, resize or anonymize it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

from matrix.cache.files import File
from matrix.diagnosis.reduce.models import ModelSource
from matrix.diagnosis.reduce.stages import ReductionStages
from matrix.executor.task import Task, TaskSpec
from matrix.formatting import count


@dataclass(frozen=True)
class ModelCutter:
    """One model, read and recorded once, from which any set of nodes can be cut."""

    stages: ReductionStages
    source: ModelSource
    specs: Sequence[TaskSpec]
    """The environments of the format's stages, and of its runtime if it needs one."""
    recording: Mapping[str, Task]
    """The whole model, and the value of each of its tensors."""
    nodes: list[list[str]]
    """The operator and the name of each. A candidate is a set of indexes into this list."""
    positions: list[int]
    """Where each is in the model's file."""
    feeders: list[list[int]]
    """For each, the nodes whose outputs it reads."""
    outputs: list[str]
    objection: str
    """What the format's checker has against the whole model."""

    @classmethod
    async def of(
        cls,
        stages: ReductionStages,
        source: ModelSource,
        specs: Sequence[TaskSpec],
        inputs: Mapping[str, Task],
        model: str,
        files: Sequence[File] = (),
    ) -> Self:
        """Read the model and record its tensors. `model` is among the inputs or the files."""
        outline = stages.task(source.format.module, "outline", specs[0], inputs, files, model=model)
        facts, recording = await stages.ask(outline, f"read {source}"), {"outline": outline}
        for spec in specs[1:]:
            recording["values"] = stages.task(
                source.format.recorder, "record", spec, {"outline": outline}
            )
            await stages.run(recording["values"], f"record the values inside {source}")
        return cls(stages, source, specs, recording, **facts)

    @property
    def whole(self) -> range:
        """The indexes of all nodes."""
        return range(len(self.nodes))

    def cut(self, nodes: Collection[int], *, ends_only: bool = False) -> Task:
        """Return the task that keeps these nodes. With none, its model only copies a number."""
        task = self._task(
            "cut",
            self.recording,
            spans=_spans(nodes),
            ends_only=ends_only,
            name=self.source.path.name,
            has_reference=self.source.has_reference,
            is_checked=not self.objection,
        )
        return replace(task, label=f"{task.stage} to {count(len(nodes), 'node')}")

    async def anonymized(self, cut: Task, seed: int) -> tuple[Task, dict[str, str]]:
        """Return the cut with new names and weights, and a map back to the old names."""
        anonymizing = self._task("anonymize", {"cut": cut}, model=self.source.path.name, seed=seed)
        originals = (await self.stages.ask(anonymizing, "anonymize the model"))["originals"]
        return await self._recorded(anonymizing), originals

    async def resized(self, cut: Task, lengths: Mapping[int, int]) -> Task:
        """Return the cut with other lengths. Raises `Irreducible` if it then cannot run."""
        pairs = sorted(lengths.items())
        resizing = self._task("resize", {"cut": cut}, model=self.source.path.name, lengths=pairs)
        await self.stages.run(resizing, "resize the model")
        return await self._recorded(resizing)

    def from_files(self, files: Sequence[File]) -> Task:
        """Return finished files as a candidate that needs nothing of the original."""
        return self._task("present", {}, files, name=self.source.path.name)

    async def _recorded(self, changed: Task) -> Task:
        """A changed model as a candidate: recorded anew, since its reference has changed too."""
        model = f"model{self.source.format.suffix}"
        other = await self.of(self.stages, self.source, self.specs, {"model": changed}, model)
        return other.cut(other.whole)

    def _task(
        self, verb: str, inputs: Mapping[str, Task], files: Sequence[File] = (), **options: object
    ) -> Task:
        module = self.source.format.module
        return self.stages.task(module, verb, self.specs[0], inputs, files, **options)


def _spans(indexes: Collection[int]) -> list[tuple[int, int]]:
    runs = groupby(enumerate(sorted(indexes)), lambda pair: pair[1] - pair[0])
    return [(run[0][1], run[-1][1] + 1) for run in (list(pairs) for _, pairs in runs)]
