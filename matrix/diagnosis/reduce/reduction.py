"""The search of `matrix reduce`: choose the model that a failure depends on, and shrink it."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from matrix.bisection.algorithms.delta_debugging import shrink
from matrix.cache.files import File
from matrix.db.read import Row
from matrix.diagnosis.reduce.cutter import ModelCutter
from matrix.diagnosis.reduce.models import (
    ModelFormat,
    ModelSource,
    has_users_reference,
    own_inputs,
    route,
    sources,
)
from matrix.diagnosis.reduce.oracle import NO_ALIASES, Aliases, Oracle, ProbeSide, Verdict
from matrix.diagnosis.reduce.output import files_of
from matrix.diagnosis.reduce.stages import Irreducible, ReductionStages
from matrix.errors import InputError
from matrix.executor.task import Task
from matrix.formatting import count

MOST_MODELS = 4
ANONYMIZE_TRIES = 3
"""A fault may depend on values that one draw of random ones happens to lack."""


@dataclass(frozen=True, kw_only=True)
class ReducedModel:
    """The smallest model that was found to show the failure."""

    source: ModelSource
    files: tuple[File, ...]
    verdict: Verdict
    """The result of running those very files."""
    nodes: list[list[str]]
    """The operator and the original name of each."""
    nodes_before: int
    is_private: bool


@dataclass(kw_only=True)
class Reduction:
    """One search for a smaller model, by delta debugging over its nodes."""

    stages: ReductionStages
    bad: ProbeSide
    good: ProbeSide | None
    failure: Row
    tries: int
    most_candidates: int
    notes: list[str] = field(default_factory=list)
    _verdicts: dict[str, Verdict] = field(default_factory=dict)
    _tried: set[str] = field(default_factory=set)

    @property
    def candidates(self) -> int:
        """How many distinct models have been tried."""
        return len(self._tried)

    async def run(self, wanted: ModelFormat | None, *, anonymize: bool) -> ReducedModel:
        """Choose a model, shrink it, anonymize it if asked, and confirm the finished files."""
        found = await _likely_models(self.stages, self.bad, self.good, wanted)
        cutter, oracle = await self._choose(found)
        nodes = await self._shrink(cutter, oracle)
        cut = await self._with_fewer_outputs(cutter, oracle, nodes)
        facts = await self.stages.ask(cut, "cut the model")
        is_private = (facts["has_weights"] or cutter.source.has_users_inputs) and not anonymize
        originals = NO_ALIASES
        if anonymize:
            cut, originals = await self._anonymize(cutter, oracle, cut, nodes)
        files = await files_of(self.stages, cut, cutter.source.format)
        final = cutter.from_files(files)
        verdict = await oracle.judge(final, "as written", originals=originals, confirm=True)
        if not verdict:
            raise Irreducible(f"the smallest model did not hold when run again: {verdict.reason}")
        return ReducedModel(
            source=cutter.source,
            files=files,
            verdict=verdict,
            nodes=[cutter.nodes[index] for index in nodes],
            nodes_before=len(cutter.nodes),
            is_private=is_private,
        )

    async def _choose(self, found: list[ModelSource]) -> tuple[ModelCutter, Oracle]:
        """The first model that shows the failure when whole, and does not when it is empty."""
        reasons = []
        for source in found:
            try:
                return await self._prepare(source)
            except Irreducible as error:
                reasons.append(str(error))
        raise Irreducible("\n".join(reasons))

    async def _prepare(self, source: ModelSource) -> tuple[ModelCutter, Oracle]:
        cutter = await _cutter_of(self.stages, source, self.bad, self.good)
        oracle = Oracle(
            stages=self.stages,
            bad=self.bad,
            good=self.good,
            failure=self.failure,
            tries=self.tries,
            source=source,
            outputs=cutter.outputs,
        )
        whole, empty = await asyncio.gather(
            self._judge(oracle, cutter.cut(cutter.whole), cutter.whole),
            self._judge(oracle, cutter.cut(()), ()),
        )
        if empty:
            raise Irreducible(f"{source} is not the cause: a model that does nothing fails alike.")
        if not whole:
            raise Irreducible(f"{source}, even when whole, does not show the fault: {whole.reason}")
        if cutter.objection:
            self.notes.append(
                f"Validity was not checked: onnx refuses the original. {cutter.objection}"
            )
        return cutter, oracle

    async def _shrink(self, cutter: ModelCutter, oracle: Oracle) -> list[int]:
        left = len(cutter.nodes)
        limit = f"It stopped at --max-candidates {self.most_candidates}; more may make it smaller."

        async def counts(nodes: frozenset[int]) -> bool:
            nonlocal left
            cut = cutter.cut(nodes)
            if cut.key not in self._tried and self.candidates >= self.most_candidates:
                self.notes += [limit] * (limit not in self.notes)
                return False
            with self.stages.attempts.progress.searching("nodes", f"{left:,} left"):
                verdict = await self._judge(oracle, cut, nodes)
            left = min(left, len(nodes)) if verdict else left
            return bool(verdict)

        return sorted(await shrink(cutter.whole, counts))

    async def _with_fewer_outputs(
        self, cutter: ModelCutter, oracle: Oracle, nodes: list[int]
    ) -> Task:
        cut, fewer = cutter.cut(nodes), cutter.cut(nodes, ends_only=True)
        has_several = len((await self.stages.ask(cut, "cut the model"))["outputs"]) > 1
        return fewer if has_several and await self._judge(oracle, fewer, nodes) else cut

    async def _anonymize(
        self, cutter: ModelCutter, oracle: Oracle, cut: Task, nodes: Collection[int]
    ) -> tuple[Task, Aliases]:
        for seed in range(ANONYMIZE_TRIES):
            try:
                anonymized, originals = await cutter.anonymized(cut, seed)
            except Irreducible as error:
                verdict = Verdict(reason=str(error))
                continue
            if verdict := await self._judge(oracle, anonymized, nodes, originals):
                return anonymized, originals
        raise Irreducible(
            f"the fault did not survive anonymizing, in {ANONYMIZE_TRIES} tries: {verdict.reason}\n"
            f"Nothing was written. Without --anonymize, the model has {count(len(nodes), 'node')}."
        )

    async def _judge(
        self, oracle: Oracle, model: Task, nodes: Collection[int], originals: Aliases = NO_ALIASES
    ) -> Verdict:
        if model.key not in self._verdicts:
            self._tried.add(model.key)
            size = count(len(nodes), "node")
            self._verdicts[model.key] = await oracle.judge(model, size, originals=originals)
        return self._verdicts[model.key]


async def _likely_models(
    stages: ReductionStages, bad: ProbeSide, good: ProbeSide | None, wanted: ModelFormat | None
) -> list[ModelSource]:
    """Return the models that the failure may depend on, likeliest first, or raise."""
    last, written = bad.task, {}
    if inputs := own_inputs(last):
        listing = stages.task("look", "look", last.spec, inputs)
        written = await stages.ask(listing, f"see what {last.stage} reads")
    found = list({str(source): source for source in sources(last, written)}.values())
    if has_users_reference(bad.judge):
        found = [replace(source, has_reference=True) for source in found]
    if not found:
        raise InputError(
            f"{last.stage} reads no ONNX or TensorFlow model that could be cut. It must be a file "
            "of the stage or the output of an earlier one, and not built by the command."
        )
    if not (found := [source for source in found if not good or _sides_differ(source, bad, good)]):
        raise Irreducible(
            "the two sides differ only in how they make the model, so no one model sets them "
            "apart. With --cell, the failing side alone is reduced."
        )
    if not (chosen := [source for source in found if wanted in (None, source.format)]):
        kind = found[0].format
        raise InputError(f"--output: {found[0]} is for {kind.name}. End it in {kind.suffix}.")
    return chosen[:MOST_MODELS]


async def _cutter_of(
    stages: ReductionStages, source: ModelSource, bad: ProbeSide, good: ProbeSide | None
) -> ModelCutter:
    """Read a model where it was written. The failing stage is not trusted with its values."""
    last, kind = bad.task, source.format
    inputs = {stage: last.inputs[stage] for stage in source.stages}
    passed = [*(route(good.task)[::-1] if good else ()), *route(last)[-2::-1]]
    specs = [await stages.environment(kind.packages, [*inputs.values(), *passed, last], last)]
    if kind.runtimes:
        specs.append(await stages.environment(kind.runtimes, passed, last))
    return await ModelCutter.of(stages, source, specs, inputs, str(source.path), source.beside)


def _sides_differ(source: ModelSource, bad: ProbeSide, good: ProbeSide) -> bool:
    """Whether the sides still differ once both read the same model."""
    ends = (source.chain(side.task, bad.task, "")[-1:] for side in (bad, good))
    return len({task.key for end in ends for task in end}) == 2
