"""What a sweep is likely to cost, from the job's earlier runs. Nothing is resolved or run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from matrix.db import read
from matrix.db.database import read_database
from matrix.envs.channels import Build
from matrix.envs.interpreters import interpreter, is_path
from matrix.executor.resources import NodeResources
from matrix.runner.cells import Values
from matrix.runner.setup import Setup


@dataclass(frozen=True)
class Estimate:
    """The attempts, time and downloads that a sweep is likely to need."""

    attempts: int
    """How many attempts no earlier run seems to have made."""
    seconds: float | None
    """On this machine's cores; None while a stage that must run has never been timed."""
    download_bytes: int
    """The size of the axes' releases that no earlier lock holds, without their dependencies."""

    def document(self) -> dict[str, float | None]:
        """The estimate for `--json`."""
        return {
            "attempts": self.attempts,
            "seconds": self.seconds,
            "download_bytes": self.download_bytes,
        }


def estimate(
    setup: Setup, planned: Mapping[str, set[Values]], db: Path, *, rerun: bool
) -> Estimate:
    """Estimate the cost of the `planned` attempts of each stage."""
    past = read.PastCosts()
    if db.is_file():
        with read_database(db) as database:
            past = read.past_costs(database, setup.job.name)
    left = {
        name: len(values if rerun else values - _made(setup, past, name))
        for name, values in planned.items()
    }
    return Estimate(sum(left.values()), _seconds(setup, past, left), _downloads(setup, past))


def _made(setup: Setup, past: read.PastCosts, stage: str) -> set[Values]:
    """What earlier runs did for a stage. An edit to its files, or to earlier stages', voids it."""
    if any(past.files.get(s.name) != setup.files[s.name] for s in setup.job.chain(stage)):
        return set()
    names = setup.job.axes_of(stage)
    return {tuple(values.get(name, "") for name in names) for values in past.reached.get(stage, ())}


def _seconds(setup: Setup, past: read.PastCosts, left: Mapping[str, int]) -> float | None:
    if any(count and name not in past.seconds for name, count in left.items()):
        return None
    job = setup.job
    each = {name: mean(past.seconds[name]) for name, count in left.items() if count}
    cpu_seconds = sum(left[n] * each[n] * job.stages[n].resources.get("cpu", 1) for n in each)
    longest = max(sum(each.get(s.name, 0) for s in job.chain(target)) for target in job.targets)
    return max(cpu_seconds / max(NodeResources.here().cpu, 1), longest)


def _downloads(setup: Setup, past: read.PastCosts) -> int:
    sizes = {}
    for stage in setup.job.stages.values():
        own = setup.layouts.pythons.get(stage.name)
        for python in [own] if own else setup.axes["python"].swept:
            version = interpreter(setup.cache, python).version if is_path(python) else python
            for axis in (setup.axes[name] for name in stage.installs):
                package = axis.spec.packages[0]
                for value in axis.swept if axis.spec.has_releases else ():
                    file = setup.index.file_for(package, value, version)
                    if isinstance(file, Build):
                        sizes[file.path] = (file.size or 0) * (
                            (package, file.value) not in past.releases
                        )
                    elif file and (package, value) not in past.releases:
                        sizes[file.filename] = file.size or 0
    return sum(sizes.values())
