"""`matrix repro`: writes the folder with the script, its plan, the locks and a Dockerfile."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from matrix import host
from matrix.bisection.algorithms.transitions import passes_needed
from matrix.cache.directory import Cache
from matrix.credentials import is_secret_name
from matrix.db.read import Row
from matrix.db.tasks import StoredTask
from matrix.envs.conda_prefix import activation
from matrix.envs.conda_specs import CONDA_PYTHON
from matrix.envs.interpreters import is_path
from matrix.errors import InputError
from matrix.executor.devices import DEVICE_KINDS
from matrix.executor.execute import THREAD_COUNTS
from matrix.failures.judge import ENDED
from matrix.failures.status import VARYING, Status
from matrix.repro import bug_report, script
from matrix.repro.case import Case, Notice, Side
from matrix.repro.old_steps import with_runnable_steps
from matrix.repro.output import copy_for_user, new_folder
from matrix.repro.packing import Packer, models_of, named_files, with_copies
from matrix.repro.privacy import Privacy
from matrix.repro.reduced import ReducedCase
from matrix.repro.requirements import conda_list_name, python_of, requirements
from matrix.repro.user_files import UserFiles
from matrix.sandbox.images import BASES, DEBIAN, is_ours
from matrix.sandbox.launch import GrantedDevices

PYTHON = """\
RUN apt-get update \\
 && apt-get install -y --no-install-recommends python3 python3-venv \\
 && rm -rf /var/lib/apt/lists/*
ENV PIP_CERT=/etc/ssl/certs/ca-certificates.crt
"""
LIMITS = {Status.TIMEOUT: script.TIMEOUT, Status.OOM: script.OUT_OF_MEMORY}
LOG_END = 1 << 20
FILLER = re.compile(r"\W*(from|in|after|exit|code|\d+)?\W*")
"""Words that a signature adds to those of a log, which the log can have only by chance."""
METRIC_RUNS = 5
VARIABLES = {
    "LANG": "C.UTF-8",
    "USER": "matrix",
    **dict.fromkeys(("PYTHONUNBUFFERED", "PYTHONFAULTHANDLER", "PYTHONDONTWRITEBYTECODE"), "1"),
}


def write_repro(
    case: Case,
    small: ReducedCase | None,
    cache: Cache,
    path: Path,
    notice: Notice,
    *,
    with_model: bool,
) -> Packer:
    """Write a repro's folder. The result says what was packed and what was not."""
    shareable, replaced = (small.shareable, small.replaced) if small else (set(), set())
    with new_folder(cache, path) as folder:
        packer = Packer(
            folder=folder,
            user_files=UserFiles(cache, case.job),
            privacy=Privacy.of(case, cache),
            models=models_of(case.tasks, case.job) | replaced,
            may_pack=lambda file: (
                file.content in shareable or (with_model and file.content not in replaced)
            ),
        )
        runnable = with_runnable_steps(small.case if small else case, cache, notice)
        Repro(runnable, small, packer).write()
    return packer


@dataclass
class Repro:
    """Turns a case into the files of a repro, of which `repro.json` tells the script what to do."""

    case: Case
    small: ReducedCase | None
    packer: Packer

    def write(self) -> None:
        """Fill the packer's folder."""
        folder, plan = self.packer.folder, self._plan()
        (folder / "repro.json").write_text(json.dumps(plan, indent=2) + "\n")
        copy_for_user(script.__file__, folder / "repro.py")
        (folder / "repro.py").chmod(0o755)
        dockerfiles = self._dockerfiles()
        for name, text in dockerfiles.items():
            (folder / name).write_text(text)
        readme = bug_report.readme(self.case, self.small, self.packer, plan, list(dockerfiles))
        (folder / "README.md").write_text(readme, encoding="utf-8")

    @cached_property
    def _routes(self) -> dict[str, dict[str, StoredTask]]:
        """The tasks of each side, the good one first."""
        return {
            side.name: self.case.last_task(side).route for side in (self.case.good, self.case.bad)
        }

    @cached_property
    def _names(self) -> dict[str, str]:
        """A name for each key: its stage's, after its side's unless the sides share it."""
        names: dict[str, str] = {}
        taken: Counter[str] = Counter()
        for side, route in self._routes.items():
            for key, task in route.items():
                if key not in names:
                    own = side if len(route) == 1 else f"{side}-{task.stage}"
                    name = task.stage if all(key in r for r in self._routes.values()) else own
                    taken[name] += 1
                    names[key] = name if taken[name] == 1 else f"{name}-{taken[name]}"
        return names

    @cached_property
    def _images(self) -> dict[str, frozenset[str]]:
        routes = self._routes.items()
        return {side: frozenset(t.spec.image for t in route.values()) for side, route in routes}

    @property
    def _systems_differ(self) -> bool:
        """Base images do not count: one Dockerfile can have the layers of them all."""
        return len({images.difference(BASES) for images in self._images.values()}) > 1

    def _plan(self) -> Row:
        tasks = {key: task for route in self._routes.values() for key, task in route.items()}
        sides = {side.name: self._side(side) for side in (self.case.good, self.case.bad)}
        stages = {self._names[key]: self._stage(task) for key, task in tasks.items()}
        return {
            "title": self.packer.privacy.scrub(bug_report.title(self.case)),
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
            "recorded": recorded_ending(side, self.packer.privacy, varies=varies),
            "tries": passes_needed(rate) if side.failures else 1,
        }

    def _metric(self) -> Row | None:
        if not (self.case.finding and (step := self.case.finding["metric"])):
            return None
        name = step["name"].removeprefix(f"{self.case.finding['stage']}.")
        return {"name": name, "before": step["before"], "after": step["after"], "runs": METRIC_RUNS}

    def _stage(self, task: StoredTask) -> Row:
        spec, scrub = task.spec, self.packer.privacy.scrub
        files = self.packer.lay_out(spec.files, "files")
        tools = [self.packer.lay_out(folder, "tools") for folder in spec.tools]
        self.packer.needed.update(files[file.path] for file in named_files(task))
        secret = list(filter(is_secret_name, spec.variables))
        command, given = with_copies(task)
        plain = {name: value for name, value in given.items() if name not in secret}
        has_device = any(kind in spec.resources for kind in DEVICE_KINDS)
        variables = {
            **VARIABLES,
            **dict.fromkeys(THREAD_COUNTS, str(math.ceil(spec.resources["cpu"]))),
            **({} if has_device else GrantedDevices().variables(contained=False)),
            **{name: scrub(value) for name, value in plain.items()},
        }
        is_read = [task.key in list(route)[:-1] for route in self._routes.values()]
        return {
            "command": [scrub(word) for word in command],
            "python": self._python(task),
            "requirements": self._requirements(task),
            **({"conda": self._conda(task, plain)} if spec.lock.has_conda else {}),
            "inputs": {name: self._names[read.key] for name, read in task.inputs.items()},
            "shared": len(is_read) > 1 and all(is_read),
            "files": files,
            "tools": tools,
            "variables": variables,
            "gpu": "gpu" in spec.resources,
            "passed": [*task.passed, *secret],
            "masked": self.packer.privacy.names_in([*command, *plain.values()]),
            "timeout": spec.timeout,
            "memory": spec.memory,
            "fail_if_log": task.fail_if_log,
        }

    def _conda(self, task: StoredTask, own: Iterable[str]) -> Row:
        return {
            "list": conda_list_name(self._names[task.key]),
            "has_python": CONDA_PYTHON in task.spec.lock.packages,
            "activation": activation(own),
        }

    def _python(self, task: StoredTask) -> str:
        """The version as requested. Of a path: the minor one, unless the sides differ within it."""
        lock = task.spec.lock
        if CONDA_PYTHON in lock.packages:
            return python_of(lock)
        if not is_path(lock.python):
            return lock.python
        minor = python_of(lock).rpartition(".")[0]
        versions = {python_of(other.spec.lock) for other in self.case.tasks}
        same_minor = [version for version in versions if version.startswith(f"{minor}.")]
        return python_of(lock) if len(same_minor) > 1 else minor

    def _requirements(self, task: StoredTask) -> list[str]:
        lock = requirements(task.spec.lock, self.packer.user_files)
        for file in lock.files:
            self.packer.pack(file, file.path)
        return lock.write(self.packer.folder, self._names[task.key])

    def _dockerfiles(self) -> dict[str, str]:
        images = self._images
        if self._systems_differ:
            return {f"Dockerfile.{side}": dockerfile(images[side], [side]) for side in images}
        return {"Dockerfile": dockerfile((i for side in images.values() for i in side), [])}


def recorded_ending(side: Side, privacy: Privacy, *, varies: bool) -> Row:
    """Return how a side must end: its exit, the phrases in its log and its last exception.

    Of a failure that `varies` from run to run, only the ending is known.
    """
    if not side.failures:
        if side.name == "cell" and side.cell["status"] != Status.PASS:
            raise side.untested()
        return _ending_only(script.PASS)
    attempt = side.failures[0]
    status = Status(attempt["status"])
    if not status.is_reusable:
        raise side.untested()
    if ENDED.search(attempt["log"]):
        raise InputError(
            f"in cell {side.cell['cell']} matrix {attempt['signature']}. "
            "A repro's script has no such limit, and would let it loose on another machine."
        )
    if status in LIMITS or varies:
        return _ending_only(LIMITS.get(status) or _ending(attempt))
    start = 0 if _ending(attempt) == script.MATCH else -LOG_END
    logs = [failure["log"][start:] for failure in side.failures]
    said = phrases(privacy.hide(attempt["signature"]), logs)
    exception = script.last_exception(logs[0])
    # Without words to look for, even the lack of an exception tells this failure from others.
    is_distinctive = not said or (exception and exception in attempt["signature"])
    return {
        "ending": _ending(attempt),
        "phrases": said,
        "exceptions": list(dict.fromkeys(map(script.last_exception, logs)))
        if is_distinctive
        else [],
        "silent": not any(log.strip() for log in logs),
    }


def _ending_only(ending: str) -> Row:
    return {"ending": ending, "phrases": [], "exceptions": [], "silent": False}


def _ending(attempt: Row) -> str:
    if attempt["signal"]:
        return f"signal {attempt['signal']}"
    return f"exit code {attempt['exit_code']}" if attempt["exit_code"] else script.MATCH


def phrases(signature: str, logs: Sequence[str]) -> list[str]:
    """Return the longest parts of a signature that all of the logs have word for word."""
    parts = re.split(r"<\w+>", signature)
    found = dict.fromkeys(phrase for part in parts for phrase in _shared_phrases(part, logs))
    return [phrase for phrase in found if not FILLER.fullmatch(phrase)]


def _shared_phrases(text: str, logs: Sequence[str]) -> Iterator[str]:
    def is_said(words: str) -> bool:
        return all(script.says(log, words.strip()) for log in logs)

    stretch = ""
    for token in re.findall(r"\s*(?:\w+|\S)", text):
        if is_said(stretch + token):
            stretch += token
        else:
            yield stretch.strip()
            stretch = token if is_said(token) else ""
    yield stretch.strip()


def dockerfile(images: Iterable[str], arguments: Sequence[str]) -> str:
    """Return a Dockerfile that runs the script. A user's image is the base, and needs Python."""
    wanted = sorted(set(images))
    own = [image for image in wanted if not is_ours(image)]
    layers = dict.fromkeys(layer for image in wanted if is_ours(image) for layer in _layers(image))
    command = json.dumps(["python3", "repro.py", *arguments])
    base, setup = (own[0], "") if own else (f"debian:{DEBIAN}-slim", "".join(layers) + PYTHON)
    run = f"COPY . /repro\nWORKDIR /repro\nENTRYPOINT []\nCMD {command}\n"
    return f"ARG BASE={base}\nFROM $BASE\n{setup}{run}"


def _layers(image: str) -> list[str]:
    """The instructions of a base image's recipe, after those of the bases under it."""
    name, _, version = image.partition(":")
    recipe = (host.shipped("images") / name / "Dockerfile").read_text()
    own = re.split(r"(?m)^FROM .*\n", recipe)[-1]
    if version:
        own = re.sub(r"(?m)(?<=^ARG VERSION=).*", version, own)
    parent = BASES[name]
    return [*(_layers(parent) if parent else []), own]
