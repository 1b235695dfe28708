"""Makes the candidates of one model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

from matrix.cache.files import File
from matrix.diagnosis.reduce.models import ModelSource
from matrix.diagnosis.reduce.stages import ReductionStages
from matrix.executor.task import Task, TaskSpec
from matrix.formatting import count


@dataclass(frozen=True, kw_only=True)
class ModelCutter:
    tools: ReductionStages
    source: ModelSource
    hosts: tuple[TaskSpec, ...]
    """The environments of the format's stages, and of its runtime if it needs one."""
    recording: Mapping[str, Task]
    """The whole model, and the value of each of its tensors."""
    nodes: list[list[str]]
    """The operator and the name of each. A candidate is a set of places in this list."""
    outputs: list[str]
    objection: str
    """What the format's checker has against the whole model."""

    @classmethod
    async def of(
        cls,
        tools: ReductionStages,
        source: ModelSource,
        hosts: tuple[TaskSpec, ...],
        inputs: Mapping[str, Task],
        model: str,
        files: Sequence[File] = (),
    ) -> Self:
        """`model` is a file among these inputs or files."""
        outline = tools.task(source.format.module, "outline", hosts[0], inputs, files, model=model)
        facts, recording = await tools.ask(outline, f"read {source}"), {"outline": outline}
        for host in hosts[1:]:
            recording["values"] = tools.task("onnx_values", "record", host, {"outline": outline})
            await tools.run(recording["values"], f"record the values inside {source}")
        return cls(tools=tools, source=source, hosts=hosts, recording=recording, **facts)

    @property
    def whole(self) -> range:
        return range(len(self.nodes))

    def cut(self, nodes: Collection[int], *, ends_only: bool = False) -> Task:
        """With no nodes, a model that only copies a number."""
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
        """The candidate in disguise, and the original of each name in it."""
        disguise = self._task("anonymize", {"cut": cut}, model=self.source.path.name, seed=seed)
        originals = (await self.tools.ask(disguise, "anonymize the model"))["originals"]
        # Recorded anew, since the reference has changed with the weights.
        model = f"model{self.source.format.suffix}"
        other = await self.of(self.tools, self.source, self.hosts, {"model": disguise}, model)
        return other.cut(other.whole), originals

    def presenting(self, files: Sequence[File]) -> Task:
        """Finished files as a candidate that needs nothing of the original."""
        return self._task("present", {}, files, name=self.source.path.name)

    def _task(
        self, verb: str, inputs: Mapping[str, Task], files: Sequence[File] = (), **options: object
    ) -> Task:
        module = self.source.format.module
        return self.tools.task(module, verb, self.hosts[0], inputs, files, **options)


def _spans(places: Collection[int]) -> list[tuple[int, int]]:
    runs = groupby(enumerate(sorted(places)), lambda pair: pair[1] - pair[0])
    return [(run[0][1], run[-1][1] + 1) for run in (list(pairs) for _, pairs in runs)]
