"""Variants of a stored cell: its whole chain, with switches or another release in some stages."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from matrix.diagnosis.session import require_result
from matrix.diagnosis.workaround.candidates import Candidate
from matrix.diagnosis.workaround.hook import HookInstaller
from matrix.digest import digest
from matrix.executor.task import Chain, Task, TaskSpec, judge_name
from matrix.formatting import clip
from matrix.records import Cell
from matrix.runner.attempts import AttemptRunner
from matrix.runner.cell_runner import CellRunner
from matrix.runner.history import Trial
from matrix.steps._step import BASELINE


@dataclass(frozen=True)
class StoredChain:
    """The tasks of a cell that has been run, in order."""

    name: str
    axes: tuple[tuple[str, str], ...]
    tasks: tuple[Task, ...]

    def with_specs(self, specs: Mapping[str, TaskSpec], what: str = "") -> "StoredChain":
        """The chain with other specs for these stages, and all that reads them rebuilt.

        The outputs that stand in for a reference stay as they are. `what` is for labels.
        """

        @cache
        def rebuilt(task: Task) -> Task:
            inputs = {
                n: read if n == BASELINE else rebuilt(read) for n, read in task.inputs.items()
            }
            label = ", ".join(filter(None, [task.stage, self.name, what]))
            spec = specs.get(task.stage, task.spec)
            return replace(task, label=label, spec=spec, inputs=inputs)

        return replace(self, tasks=tuple(map(rebuilt, self.tasks)))

    @property
    def stand_ins(self) -> set[str]:
        """Its own stages whose outputs stand in for a reference."""
        keys = {task.inputs[BASELINE].key for task in self.tasks if BASELINE in task.inputs}
        return {task.stage for task in self.tasks if task.key in keys}

    def downstream(self, stages: Collection[str]) -> frozenset[str]:
        """These stages, and all that read them."""
        keys = {task.key for task in self.tasks if task.stage in stages}
        return frozenset(t.stage for t in self.tasks if keys & {t.key, *t.upstream})


@dataclass(frozen=True)
class Probe:
    """A cell that can be run, and the stages that each of its trials executes for itself."""

    cell: Cell
    fresh: frozenset[str]


@dataclass(kw_only=True)
class ProbeRunner:
    """Builds probes, and runs each as often as it is asked."""

    attempts: AttemptRunner
    installer: HookInstaller
    stage: str
    """The stage that fails, or whose metric has moved."""
    timeout: float | None
    """For the stages that a probe changes, in place of their own."""
    _chains: dict[Cell, Chain] = field(default_factory=dict)

    @cached_property
    def runner(self) -> CellRunner:
        """Runs the cells of the probes."""

        async def plan(cell: Cell) -> Chain:
            return self._chains[cell]

        return CellRunner(self.attempts, plan)

    async def probe(
        self,
        chain: StoredChain,
        candidates: Collection[Candidate] = (),
        *,
        hooked: Iterable[str] = (),
        changed: Iterable[str] = (),
        discover: bool = False,
    ) -> Probe:
        """The chain with switches. `hooked` stages get the hook even if they get no switch.

        `changed` are the stages in which the chain itself is new.
        """
        hooked = {*hooked, *(candidate.stage for candidate in candidates)}
        new = chain.downstream({*hooked, *changed})
        specs = {}
        for task in chain.tasks:
            spec = task.spec
            if task.stage in hooked:
                own = [candidate for candidate in candidates if candidate.stage == task.stage]
                spec = await self.installer.switched(spec, own, discover=discover)
            is_limited = self.timeout and task.stage in new and not task.judged
            specs[task.stage] = replace(spec, timeout=self.timeout or 0) if is_limited else spec
        what = "as it is, to see its switches" if discover else _described(candidates)
        tasks = chain.with_specs(specs, what).tasks
        cell = Cell(
            (tasks[-1].judged or tasks[-1]).stage,
            chain.axes,
            candidate=digest([task.key for task in tasks]),
        )
        self._chains[cell] = Chain(tasks)
        return Probe(cell, new | chain.downstream([self.stage]))

    async def trials(self, probe: Probe, is_enough: Callable[[list[Trial]], bool]) -> list[Trial]:
        """The shortest run of the probe's trials that is enough, executing only what is missing.

        Trials that were stored later do not count, so that a repeated search takes the same way.
        """
        cell, fresh, runner = probe.cell, probe.fresh, self.runner
        require_result(await runner.run(cell, fresh))
        while True:
            seen = runner.trials(cell, fresh)
            for length in range(1, len(seen) + 1):
                if is_enough(seen[:length]):
                    return seen[:length]
            has_more = await runner.repeat(cell, fresh)
            require_result(runner.results[cell])
            if not has_more:
                return seen

    async def writers_of(self, name: str, probe: Probe, stages: Collection[str]) -> set[str]:
        """Those of these stages that ran to their end in the last trial, and wrote such a file."""
        executor = self.attempts.executor
        kept = self.installer.locks.installer.cache.folder("artefacts")

        def passed() -> dict[str, str]:
            path = self.runner.trials(probe.cell, probe.fresh)[-1].path
            return {
                s: a.uid
                for s, a in path.items()
                if s in stages and (not a.fault or judge_name(s) in path)
            }

        if not all(map(executor.holds, passed().values())):
            await self.runner.repeat(probe.cell, probe.fresh, execute=True)
        for uid in passed().values():
            await executor.fetch_outputs(uid)
        return {s for s, uid in passed().items() if (kept / uid / name).exists()}


def _described(candidates: Collection[Candidate]) -> str:
    if len(candidates) > 2:
        return f"{len(candidates):,} switches"
    return clip(" ".join(f"{c.switch.name}={c.switch.value}" for c in sorted(candidates)), 100)
