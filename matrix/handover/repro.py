"""Writes a folder that shows a finding, or a cell's result, to someone who has no matrix."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from matrix.cache.interpreters import is_path
from matrix.cache.layout import Cache
from matrix.credentials import is_secret_name
from matrix.db.read import Row
from matrix.db.works import StoredWork
from matrix.devices.device import KINDS
from matrix.handover import markdown, script
from matrix.handover.case import Case, Side
from matrix.handover.dockerfile import dockerfile, is_fixed
from matrix.handover.originals import Originals
from matrix.handover.output import copy_for_user, new_folder
from matrix.handover.packing import Packer, models_of, named_files, with_copies
from matrix.handover.privacy import Privacy
from matrix.handover.recorded import recorded
from matrix.handover.reduced import Reduced
from matrix.handover.requirements import python_of, requirements
from matrix.sandbox.launch import Devices
from matrix.search.boundaries import passes_needed
from matrix.search.observations import VARYING
from matrix.worker.execute import THREAD_COUNTS

METRIC_RUNS = 5
VARIABLES = {
    "LANG": "C.UTF-8",
    "USER": "matrix",
    **dict.fromkeys(("PYTHONUNBUFFERED", "PYTHONFAULTHANDLER", "PYTHONDONTWRITEBYTECODE"), "1"),
}


def write_repro(
    case: Case, small: Reduced | None, cache: Cache, path: Path, *, with_model: bool
) -> Packer:
    """Returns what was packed and what was not."""
    harmless, replaced = (small.harmless, small.replaced) if small else (set(), set())
    with new_folder(cache, path) as folder:
        packer = Packer(
            folder=folder,
            originals=Originals(cache, case.job),
            privacy=Privacy.of(case, cache),
            models=models_of(case.works, case.job) | replaced,
            may_pack=lambda file: (
                file.content in harmless or (with_model and file.content not in replaced)
            ),
        )
        Repro(small.case if small else case, packer).write()
    return packer


@dataclass
class Repro:
    case: Case
    packer: Packer

    def write(self) -> None:
        folder, plan = self.packer.folder, self._plan()
        (folder / "repro.json").write_text(json.dumps(plan, indent=2) + "\n")
        copy_for_user(script.__file__, folder / "repro.py")
        (folder / "repro.py").chmod(0o755)
        dockerfiles = self._dockerfiles()
        for name, text in dockerfiles.items():
            (folder / name).write_text(text)
        readme = markdown.readme(self.case, self.packer, plan, list(dockerfiles))
        (folder / "README.md").write_text(readme, encoding="utf-8")

    @cached_property
    def _routes(self) -> dict[str, dict[str, StoredWork]]:
        """The works of each side, the good one first."""
        return {side.name: side.work().route for side in (self.case.good, self.case.bad)}

    @cached_property
    def _names(self) -> dict[str, str]:
        """A name for each key: its stage's, after its side's unless the sides share it."""
        names: dict[str, str] = {}
        taken: Counter[str] = Counter()
        for side, route in self._routes.items():
            for key, work in route.items():
                if key not in names:
                    own = side if len(route) == 1 else f"{side}-{work.stage}"
                    name = work.stage if all(key in r for r in self._routes.values()) else own
                    taken[name] += 1
                    names[key] = name if taken[name] == 1 else f"{name}-{taken[name]}"
        return names

    @cached_property
    def _systems_differ(self) -> bool:
        images = [{work.spec.image for work in route.values()} for route in self._routes.values()]
        return len({frozenset(filter(is_fixed, side)) for side in images}) > 1

    def _plan(self) -> Row:
        works = {key: work for route in self._routes.values() for key, work in route.items()}
        sides = {side.name: self._side(side) for side in (self.case.good, self.case.bad)}
        stages = {self._names[key]: self._stage(work) for key, work in works.items()}
        return {
            "title": self.packer.privacy.scrub(markdown.title(self.case)),
            "sides": sides,
            "metric": self._metric(),
            "systems_differ": self._systems_differ,
            "left_out": sorted(self.packer.withheld),
            "needed": self.packer.missing,
            "stages": stages,
        }

    def _side(self, side: Side) -> Row:
        finding = self.case.finding or {}
        rate = finding.get("rate") or side.cell["rate"]
        varies = VARYING.signature in finding.get("notes", ())
        return {
            "label": self.packer.privacy.scrub(side.label),
            "stages": [self._names[key] for key in self._routes[side.name]],
            "recorded": recorded(side, self.packer.privacy, varies=varies),
            "tries": passes_needed(rate) if side.failures else 1,
        }

    def _metric(self) -> Row | None:
        if not (self.case.finding and (shift := self.case.finding["metric"])):
            return None
        name = shift["name"].removeprefix(f"{self.case.finding['stage']}.")
        return {
            "name": name,
            "before": shift["before"],
            "after": shift["after"],
            "runs": METRIC_RUNS,
        }

    def _stage(self, work: StoredWork) -> Row:
        spec, scrub = work.spec, self.packer.privacy.scrub
        files = self.packer.lay_out(spec.files, "files")
        tools = [self.packer.lay_out(folder, "tools") for folder in spec.tools]
        self.packer.needed.update(files[file.path] for file in named_files(work))
        secret = list(filter(is_secret_name, spec.variables))
        command, given = with_copies(work)
        plain = {name: value for name, value in given.items() if name not in secret}
        has_device = any(kind in spec.resources for kind in KINDS)
        variables = {
            **VARIABLES,
            **dict.fromkeys(THREAD_COUNTS, str(math.ceil(spec.resources["cpu"]))),
            **({} if has_device else Devices().variables(contained=False)),
            **{name: scrub(value) for name, value in plain.items()},
        }
        is_read = [work.key in list(route)[:-1] for route in self._routes.values()]
        return {
            "command": [scrub(word) for word in command],
            "python": self._python(work),
            "requirements": self._requirements(work),
            "inputs": {name: self._names[read.key] for name, read in work.inputs.items()},
            "shared": len(is_read) > 1 and all(is_read),
            "files": files,
            "tools": tools,
            "variables": variables,
            "gpu": "gpu" in spec.resources,
            "passed": [*work.passed, *secret],
            "masked": self.packer.privacy.names_in([*command, *plain.values()]),
            "timeout": spec.timeout,
            "memory": spec.memory,
            "fail_if_log": work.fail_if_log,
        }

    def _python(self, work: StoredWork) -> str:
        """As it was asked for. A path is its minor version, unless the sides differ within that."""
        lock = work.spec.lock
        if not is_path(lock.python):
            return lock.python
        minor = python_of(lock).rpartition(".")[0]
        versions = {python_of(other.spec.lock) for other in self.case.works}
        rivals = [version for version in versions if version.startswith(f"{minor}.")]
        return python_of(lock) if len(rivals) > 1 else minor

    def _requirements(self, work: StoredWork) -> list[str]:
        lock = requirements(work.spec.lock, self.packer.originals)
        for file in lock.files:
            self.packer.pack(file, file.path)
        return lock.write(self.packer.folder, self._names[work.key])

    def _dockerfiles(self) -> dict[str, str]:
        images = {
            side: [work.spec.image for work in route.values()]
            for side, route in self._routes.items()
        }
        if self._systems_differ:
            return {f"Dockerfile.{side}": dockerfile(images[side], [side]) for side in images}
        return {"Dockerfile": dockerfile((i for side in images.values() for i in side), [])}
