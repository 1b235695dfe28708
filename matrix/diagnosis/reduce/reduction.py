"""The search of `matrix reduce`: choose the model that a failure depends on, and shrink it."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from matrix.bisection.algorithms.delta_debugging import neighbourhoods, shorten, shrink
from matrix.cache.files import File
from matrix.db.read import Row
from matrix.diagnosis.reduce.cutter import ModelCutter
from matrix.diagnosis.reduce.models import (
    TFLITE,
    ModelFormat,
    ModelSource,
    has_users_reference,
    own_inputs,
    route,
    sources,
)
from matrix.diagnosis.reduce.oracle import (
    NO_ALIASES,
    Aliases,
    Oracle,
    ProbeSide,
    SignatureOracle,
    Verdict,
)
from matrix.diagnosis.reduce.output import files_of
from matrix.diagnosis.reduce.ratio_oracle import RatioOracle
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
    lengths: dict[int, int]
    """The new length of each that was shortened."""
    is_private: bool


@dataclass(kw_only=True)
class Reduction:
    """One search for a smaller model, by delta debugging over its nodes."""

    stages: ReductionStages
    bad: ProbeSide
    good: ProbeSide | None
    failure: Row | None
    metric: Row | None
    """What is kept in place of a failure."""
    suspects: Callable[[], Awaitable[Sequence[Row]]]
    """Gives what `matrix explain` names."""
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
        if self.metric and (self.bad.judge or (self.good and self.good.judge)):
            found = [replace(source, has_reference=True) for source in found]
        cutter, oracle = await self._choose(found)
        nodes = await self._shrink(cutter, oracle)
        cut = await self._with_fewer_outputs(cutter, oracle, nodes)
        facts = await self.stages.ask(cut, "cut the model")
        cut, lengths = await self._shorten(cutter, oracle, cut, nodes, facts["lengths"])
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
            lengths=lengths,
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
        oracle = self._oracle(cutter)
        whole, empty = cutter.cut(cutter.whole), cutter.cut(())
        self._tried |= {whole.key, empty.key}
        await oracle.check(whole, empty, count(len(cutter.nodes), "node"))
        if cutter.objection:
            self.notes.append(
                f"Validity was not checked: onnx refuses the original. {cutter.objection}"
            )
        return cutter, oracle

    def _oracle(self, cutter: ModelCutter) -> Oracle:
        stages, source, bad, good = self.stages, cutter.source, self.bad, self.good
        if self.metric and good:
            return RatioOracle(stages=stages, bad=bad, good=good, metric=self.metric, source=source)
        assert self.failure, "what is no metric finding has failed"
        return SignatureOracle(
            stages=stages,
            bad=bad,
            good=good,
            failure=self.failure,
            tries=self.tries,
            source=source,
            outputs=cutter.outputs,
        )

    async def _shrink(self, cutter: ModelCutter, oracle: Oracle) -> list[int]:
        left = len(cutter.nodes)

        async def weigh(nodes: frozenset[int]) -> float:
            nonlocal left
            cut = cutter.cut(nodes)
            if cut.key not in self._tried and self._is_at_limit():
                return 0
            with self.stages.attempts.progress.searching("nodes", f"{left:,} left"):
                verdict = await self._judge(oracle, cut, nodes)
            left = min(left, len(nodes)) if verdict else left
            return verdict.weight if verdict else 0

        for start in _named_nodes(await self.suspects(), cutter):
            for near in neighbourhoods(start, cutter.feeders):
                if len(near) <= len(cutter.nodes) // 2 and await weigh(near):
                    return sorted(await shrink(sorted(near), weigh))
        return sorted(await shrink(cutter.whole, weigh))

    async def _shorten(
        self, cutter: ModelCutter, oracle: Oracle, cut: Task, nodes: list[int], lengths: list[int]
    ) -> tuple[Task, dict[int, int]]:
        async def counts(shorter: dict[int, int]) -> bool:
            if self._is_at_limit():
                return False
            try:
                return bool(await self._judge(oracle, await cutter.resized(cut, shorter), nodes))
            except Irreducible:
                return False

        with self.stages.attempts.progress.searching("dimensions", f"{len(lengths)} long"):
            chosen = await shorten(lengths, counts)
        return await cutter.resized(cut, chosen) if chosen else cut, chosen

    def _is_at_limit(self) -> bool:
        limit = f"It stopped at --max-candidates {self.most_candidates}; more may make it smaller."
        is_reached = self.candidates >= self.most_candidates
        self.notes += [limit] * (is_reached and limit not in self.notes)
        return is_reached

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


def _named_nodes(suspects: Sequence[Row], cutter: ModelCutter) -> list[int]:
    """The node that the likeliest suspect names, if this model has it."""
    for suspect in suspects[:1]:
        names = suspect.get("nodes", [])[:1] if suspect["kind"] == "operator" else [suspect["name"]]
        places = zip(cutter.nodes, cutter.positions, strict=True)
        return [
            node
            for node, ((operator, name), position) in enumerate(places)
            if (name and name in names)
            or (
                not name and (operator, position) == (suspect.get("operator"), suspect.get("index"))
            )
        ][:1]
    return []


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
            f"{last.stage} reads no ONNX, TensorFlow or TFLite model that could be cut. It must "
            "be a file of the stage or the output of an earlier one, and not built by the command. "
            "Save the model, bisect it in place of the command, and reduce that finding."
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
    # An old schema would drop the settings of newer operators without a word.
    among = [] if kind is TFLITE else [*inputs.values(), *passed, last]
    specs = [await stages.environment(kind.packages, among, last)]
    if kind.runtimes:
        specs.append(await stages.environment(kind.runtimes, passed, last))
    return await ModelCutter.of(stages, source, specs, inputs, str(source.path), source.beside)


def _sides_differ(source: ModelSource, bad: ProbeSide, good: ProbeSide) -> bool:
    """Whether the sides still differ once both read the same model."""
    ends = (source.chain(side.task, bad.task, "")[-1:] for side in (bad, good))
    return len({task.key for end in ends for task in end}) == 2
