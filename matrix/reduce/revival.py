"""Stored works as works that can run here, as they were or on another model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from matrix.cache.uv import Uv
from matrix.db.works import StoredWork
from matrix.devices.device import Demand
from matrix.errors import Unplaceable
from matrix.handover.bench import spec_here
from matrix.handover.originals import Originals
from matrix.plan.keys import Work
from matrix.progress import Progress
from matrix.scheduler.queue import Queue
from matrix.worker.execute import Spec


@dataclass(kw_only=True)
class Revival:
    uv: Uv
    queue: Queue
    originals: Originals
    progress: Progress
    _revived: dict[str, Work] = field(default_factory=dict)

    def of(self, stored: StoredWork) -> Work:
        """Where nothing has changed it has the stored key, and so its attempts and artefacts."""
        if stored.key not in self._revived:
            spec = spec_here(stored, self.originals, self.uv.sandbox, self.progress.notice)
            inputs = {name: self.of(read) for name, read in stored.inputs.items()}
            work = self.work(stored.stage, spec, inputs)
            self._revived[stored.key] = replace(
                work, is_step=stored.is_step, fail_if_log=stored.fail_if_log
            )
        return self._revived[stored.key]

    def work(self, stage: str, spec: Spec, inputs: Mapping[str, Work]) -> Work:
        demand = Demand.of(spec.resources, spec.hardware)
        try:
            self.queue.hardware(demand)
        except Unplaceable as error:
            on = f" It ran on {spec.hardware}." * bool(spec.hardware)
            raise Unplaceable(f"{stage} cannot run here: {error}{on}") from None
        return Work(
            stage=stage,
            label=stage,
            spec=spec,
            demand=demand,
            system=(self.uv.sandbox.kind, self.uv.sandbox.identify(spec.image)),
            is_step=True,
            fail_if_log=None,
            inputs=inputs,
        )
