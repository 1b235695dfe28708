"""The search: take the model that the failure hangs on, cut it down, and check the result."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, field

from matrix.cache.files import File
from matrix.db.read import Row
from matrix.plan.keys import Work
from matrix.reduce import choice
from matrix.reduce.cutter import Cutter
from matrix.reduce.delivery import files_of
from matrix.reduce.jury import UNDISGUISED, Aliases, Jury, Party, Verdict
from matrix.reduce.source import Format, Source
from matrix.reduce.toolbox import Irreducible, Toolbox
from matrix.search.shrink import shrink
from matrix.words import count

DISGUISES = 3
"""A fault may hang on values that one draw of random ones happens to lack."""


@dataclass(frozen=True, kw_only=True)
class Smallest:
    source: Source
    files: tuple[File, ...]
    verdict: Verdict
    """Of those very files."""
    nodes: list[list[str]]
    """The operator and the original name of each."""
    nodes_before: int
    is_private: bool


@dataclass(kw_only=True)
class Reduction:
    tools: Toolbox
    bad: Party
    good: Party | None
    failure: Row
    tries: int
    most_candidates: int
    notes: list[str] = field(default_factory=list)
    _verdicts: dict[str, Verdict] = field(default_factory=dict)
    _tried: set[str] = field(default_factory=set)

    @property
    def candidates(self) -> int:
        return len(self._tried)

    async def run(self, wanted: Format | None, *, anonymize: bool) -> Smallest:
        found = await choice.models(self.tools, self.bad, self.good, wanted)
        cutter, jury = await self._choose(found)
        nodes = await self._shrink(cutter, jury)
        cut = await self._with_fewer_outputs(cutter, jury, nodes)
        facts = await self.tools.ask(cut, "cut the model")
        is_private = (facts["has_weights"] or cutter.source.has_users_inputs) and not anonymize
        cut, originals = (
            await self._disguise(cutter, jury, cut, nodes) if anonymize else (cut, UNDISGUISED)
        )
        files = await files_of(self.tools, cut, cutter.source.format)
        final = cutter.presenting(files)
        if not (verdict := await jury.judge(final, "as written", originals=originals, firmly=True)):
            raise Irreducible(f"the smallest model did not hold when run again: {verdict.doubt}")
        return Smallest(
            source=cutter.source,
            files=files,
            verdict=verdict,
            nodes=[cutter.nodes[place] for place in nodes],
            nodes_before=len(cutter.nodes),
            is_private=is_private,
        )

    async def _choose(self, found: list[Source]) -> tuple[Cutter, Jury]:
        """The first model that shows the failure when whole, and does not when it is empty."""
        reasons = []
        for source in found:
            try:
                return await self._take_up(source)
            except Irreducible as reason:
                reasons.append(str(reason))
        raise Irreducible("\n".join(reasons))

    async def _take_up(self, source: Source) -> tuple[Cutter, Jury]:
        cutter = await choice.cutter_of(self.tools, source, self.bad, self.good)
        jury = Jury(
            tools=self.tools,
            bad=self.bad,
            good=self.good,
            failure=self.failure,
            tries=self.tries,
            source=source,
            outputs=cutter.outputs,
        )
        whole, empty = await asyncio.gather(
            self._judge(jury, cutter.cut(cutter.whole), cutter.whole),
            self._judge(jury, cutter.cut(()), ()),
        )
        if empty:
            raise Irreducible(f"{source} is not the cause: a model that does nothing fails alike.")
        if not whole:
            raise Irreducible(f"{source}, even when whole, does not show the fault: {whole.doubt}")
        if cutter.objection:
            self.notes.append(
                f"Validity was not checked: onnx refuses the original. {cutter.objection}"
            )
        return cutter, jury

    async def _shrink(self, cutter: Cutter, jury: Jury) -> list[int]:
        left = len(cutter.nodes)
        limit = f"It stopped at --max-candidates {self.most_candidates}; more may make it smaller."

        async def counts(nodes: frozenset[int]) -> bool:
            nonlocal left
            cut = cutter.cut(nodes)
            if cut.key not in self._tried and self.candidates >= self.most_candidates:
                self.notes += [limit] * (limit not in self.notes)
                return False
            with self.tools.attempts.progress.searching("nodes", f"{left:,} left"):
                verdict = await self._judge(jury, cut, nodes)
            left = min(left, len(nodes)) if verdict else left
            return bool(verdict)

        return sorted(await shrink(cutter.whole, counts))

    async def _with_fewer_outputs(self, cutter: Cutter, jury: Jury, nodes: list[int]) -> Work:
        cut, fewer = cutter.cut(nodes), cutter.cut(nodes, ends_only=True)
        has_several = len((await self.tools.ask(cut, "cut the model"))["outputs"]) > 1
        return fewer if has_several and await self._judge(jury, fewer, nodes) else cut

    async def _disguise(
        self, cutter: Cutter, jury: Jury, cut: Work, nodes: Collection[int]
    ) -> tuple[Work, Aliases]:
        for seed in range(DISGUISES):
            try:
                disguised, originals = await cutter.anonymized(cut, seed)
            except Irreducible as reason:
                verdict = Verdict(doubt=str(reason))
                continue
            if verdict := await self._judge(jury, disguised, nodes, originals):
                return disguised, originals
        raise Irreducible(
            f"the fault did not survive anonymizing, in {DISGUISES} tries: {verdict.doubt}\n"
            f"Nothing was written. Without --anonymize, the model has {count(len(nodes), 'node')}."
        )

    async def _judge(
        self, jury: Jury, model: Work, nodes: Collection[int], originals: Aliases = UNDISGUISED
    ) -> Verdict:
        if model.key not in self._verdicts:
            self._tried.add(model.key)
            size = count(len(nodes), "node")
            self._verdicts[model.key] = await jury.judge(model, size, originals=originals)
        return self._verdicts[model.key]
