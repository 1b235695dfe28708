"""The task behind each key, stored whole, so that a stage can be replayed without its job."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from matrix.cache.files import File
from matrix.db.database import Database
from matrix.db.read import Row
from matrix.digest import digest
from matrix.envs.lock import Lock
from matrix.executor.task import Task, TaskSpec
from matrix.host import redact

Part = Lock | tuple[File, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredTask:
    """A `Task` less its secrets, from which its key can therefore not be derived again."""

    key: str
    stage: str
    spec: TaskSpec
    passed: tuple[str, ...]
    """The host's variables that it was given. The spec has none of them."""
    sandbox: str
    system: str
    is_step: bool
    fail_if_log: str | None
    inputs: Mapping[str, "StoredTask"]

    @cached_property
    def upstream(self) -> dict[str, "StoredTask"]:
        """Everything that must pass first, by key, each after what it reads."""
        return {key: task for read in self.inputs.values() for key, task in read.route.items()}

    @property
    def route(self) -> dict[str, "StoredTask"]:
        """All that is upstream, and then this."""
        return self.upstream | {self.key: self}


class TaskRows:
    """Turns tasks into rows of `works` and `parts`, each only the first time that it is met."""

    def __init__(self, passed: Mapping[str, Collection[str]]) -> None:
        """`passed` names the host's variables that each stage takes."""
        self._passed = passed
        self._keys: set[str] = set()
        self._parts: dict[int, tuple[Part, str]] = {}
        """By identity, which is quick. Each is kept, so that its id goes to no other."""

    def of(self, task: Task) -> Iterator[tuple[str, Row]]:
        """The table and the row for what is new in this task and all upstream of it."""
        if task.key in self._keys:
            return
        self._keys.add(task.key)
        for read in task.inputs.values():
            yield from self.of(read)
        spec = task.spec
        parts: list[Part] = [spec.lock, spec.files, *spec.tools]
        for part in parts:
            if id(part) not in self._parts:
                text = (
                    redact(part.dumps())
                    if isinstance(part, Lock)
                    else json.dumps([(file.path, file.content) for file in part])
                )
                self._parts[id(part)] = (part, digest(text))
                yield "parts", {"digest": digest(text), "value": text}
        yield "works", self._row(task)

    def _row(self, task: Task) -> Row:
        spec = task.spec
        passed = [name for name in spec.variables if name in self._passed.get(task.stage, ())]
        plain = {
            "command": spec.command,
            "image": spec.image,
            "network": spec.network,
            "timeout": spec.timeout,
            "memory": spec.memory,
            "resources": spec.resources,
            "hardware": spec.hardware,
            "disk": spec.disk,
            "lock": self._parts[id(spec.lock)][1],
            "files": self._parts[id(spec.files)][1],
            "tools": [self._parts[id(files)][1] for files in spec.tools],
            "variables": {name: v for name, v in spec.variables.items() if name not in passed},
        }
        text = json.dumps(plain)
        return {
            "key": task.key,
            "stage": task.stage,
            "spec": _redacted(plain) if "://" in text else text,
            "passed": passed,
            "sandbox": task.system[0],
            "system": task.system[1],
            "is_step": task.is_step,
            "fail_if_log": task.fail_if_log,
            "inputs": {name: read.key for name, read in task.inputs.items()},
        }


def tasks_of_cell(db: Database, cell: int) -> dict[str, StoredTask]:
    """A cell's tasks by stage, in order. Empty if it was stored in a format without them."""
    query = "SELECT stage, key FROM cell_stages WHERE cell = ? AND key NOT NULL ORDER BY position"
    known: dict[str, StoredTask] = {}
    return {stage: _task(db, key, known) for stage, key in db.execute(query, [cell]).fetchall()}


def recent_tasks(db: Database, stage: str, before_run: int) -> list[StoredTask]:
    """The latest 200 tasks of a stage that were executed before a run."""
    query = """
        SELECT key FROM attempts a JOIN works USING (key) WHERE a.stage = ? AND run < ?
        GROUP BY key ORDER BY max(run) DESC LIMIT 200
    """
    known: dict[str, StoredTask] = {}
    return [_task(db, key, known) for (key,) in db.execute(query, [stage, before_run]).fetchall()]


def differences(task: Task, stored: StoredTask) -> list[str]:
    """What sets the keys of two tasks apart, in words. It gives no variable's value."""
    one, other = (_covered(t, stored.passed) for t in (task, stored))
    one["the sandbox or image"] = task.system
    other["the sandbox or image"] = (stored.sandbox, stored.system)
    found = [name for name in one | other if one.get(name) != other.get(name)]
    return found or ["a variable that it takes from the host"]


def _covered(task: Task | StoredTask, passed: Collection[str]) -> dict[str, object]:
    spec, lock = task.spec, task.spec.lock
    return {
        "the command": spec.command,
        **{f"the file {f.path}": f.content for files in (spec.files, *spec.tools) for f in files},
        "the interpreter": lock.interpreter,
        **{f"the package {n}": (v, (lock.hashes or {}).get(n)) for n, v in lock.packages.items()},
        **{f"the variable {n}": v for n, v in spec.variables.items() if n not in passed},
        "the limits": (spec.timeout, spec.memory, spec.disk, spec.network),
        "the resources": (spec.resources, spec.hardware),
        "fail_if_log": task.fail_if_log,
        **{f"the input from {name}": read.key for name, read in task.inputs.items()},
    }


def job_of_run(db: Database, run: int) -> Row:
    """The resolved job, as JSON holds it."""
    job: Row = json.loads(db.row("runs", id=run)["spec"])
    return job


def attempts_like(db: Database, uid: str) -> list[Row]:
    """The attempt with its log, then the others of its key that ended in the same way."""
    query = """
        SELECT a.*, logs.text AS log FROM attempts one
        JOIN attempts a ON a.key = one.key AND a.status = one.status
                       AND a.signature IS one.signature
        JOIN logs ON logs.attempt = a.uid
        WHERE one.uid = ? ORDER BY a.uid != one.uid, a.number DESC LIMIT 5
    """
    return list(db.query(query, [uid]))


def hardware_of(db: Database, attempts: Iterable[str]) -> tuple[str, ...]:
    """The models of the devices and CPUs that these attempts had."""
    rows = [db.row("attempts", uid=uid) for uid in attempts]
    return tuple(
        dict.fromkeys(row[part] for part in ("device", "cpu_model") for row in rows if row[part])
    )


def attempt_of_finding(db: Database, finding: int) -> str | None:
    """The uid of the attempt that shows a finding's failure, if it has one."""
    uid: str | None = db.row("boundaries", id=finding)["attempt"]
    return uid


def attempts_of_cell(db: Database, cell: int) -> dict[str, str]:
    """The uid of the deciding attempt of each stage that was reached."""
    query = "SELECT stage, attempt FROM cell_stages WHERE cell = ? AND attempt NOT NULL"
    return dict(db.execute(query, [cell]).fetchall())


def lineage_of(db: Database, uid: str) -> dict[str, str]:
    """The attempt and those that it read, by key."""
    row = db.row("attempts", uid=uid)
    return {**json.loads(row["lineage"]), row["key"]: uid}


def _redacted(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _redacted(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def _task(db: Database, key: str, known: dict[str, StoredTask]) -> StoredTask:
    if key not in known:
        row = db.row("works", key=key)
        known[key] = StoredTask(
            key=key,
            stage=row["stage"],
            spec=_spec(db, json.loads(row["spec"])),
            passed=tuple(json.loads(row["passed"])),
            sandbox=row["sandbox"],
            system=row["system"],
            is_step=bool(row["is_step"]),
            fail_if_log=row["fail_if_log"],
            inputs={name: _task(db, k, known) for name, k in json.loads(row["inputs"]).items()},
        )
    return known[key]


def _spec(db: Database, plain: dict[str, Any]) -> TaskSpec:
    def part(name: str) -> str:
        return str(db.row("parts", digest=name)["value"])

    def files(name: str) -> tuple[File, ...]:
        return tuple(File(*entry) for entry in json.loads(part(name)))

    return TaskSpec(
        command=tuple(plain["command"]),
        lock=Lock.loads(part(plain["lock"])),
        files=files(plain["files"]),
        tools=tuple(map(files, plain["tools"])),
        image=plain["image"],
        variables=plain["variables"],
        network=plain["network"],
        timeout=plain["timeout"],
        memory=plain["memory"],
        resources=plain["resources"],
        hardware=plain["hardware"],
        disk=plain["disk"],
    )
