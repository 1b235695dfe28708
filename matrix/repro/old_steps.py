"""Lets a stored task run although the step that it ran belongs to an earlier matrix."""

import json
from dataclasses import replace

from matrix.cache.directory import Cache
from matrix.cache.files import File, snapshot
from matrix.config import steps
from matrix.db.tasks import StoredTask
from matrix.executor.task import TaskSpec, judge_name
from matrix.repro.case import Case, Notice, Side
from matrix.repro.user_files import UserFiles
from matrix.steps._step import TOLERANCE
from matrix.steps.judging.names import OPTIONAL


def with_runnable_steps(case: Case, cache: Cache, notice: Notice) -> Case:
    """Return the case with today's sources for each step whose stored ones cannot be had.

    The tasks keep their stored keys, by which their artefacts and reductions are found.
    """
    tasks: dict[str, StoredTask] = {}
    stages = []
    for task in case.tasks:  # Each comes after those that it reads.
        if spec := _todays_spec(task, UserFiles(cache, case.job)):
            stages.append(task.stage)
        inputs = {name: tasks[read.key] for name, read in task.inputs.items()}
        tasks[task.key] = replace(task, spec=spec or task.spec, inputs=inputs)
    if stages:
        notice(
            f"Today's steps are used for {', '.join(dict.fromkeys(stages))}: the run had those of "
            "another matrix, which the cache no longer holds. The result may differ."
        )

    def renewed(side: Side) -> Side:
        found = {}
        for name, stored in side.tasks.items():
            found[name] = task = tasks[stored.key]
            if task.spec != stored.spec and (judge := _judge_for(stored, task, cache)):
                found[judge.stage] = judge
        return replace(side, tasks=found)

    return replace(case, sides=tuple(map(renewed, case.sides)))


def _judge_for(stored: StoredTask, task: StoredTask, cache: Cache) -> StoredTask | None:
    """A judge in the step's own environment, if the stored step compared its outputs itself."""
    given = json.loads(stored.spec.command[-1])
    if (
        "rtol" not in given
        or "judging" in stored.spec.command[-2]
        or "_own" in stored.spec.command[-3]
    ):
        return None
    options = {
        "stage": task.stage,
        "rtol": given["rtol"],
        "atol": given["atol"],
        "checks": [],
        **dict.fromkeys(OPTIONAL),
    }
    spec = replace(
        task.spec,
        command=("python", "-m", f"{steps.PACKAGE}.judging.judge", json.dumps(options)),
        files=snapshot(cache, steps.module_sources(steps.FOLDER / "judging" / "judge.py")),
        resources={"cpu": 1.0},
        hardware="",
    )
    inputs, name = {**task.inputs, task.stage: task}, judge_name(task.stage)
    return replace(task, key=judge_name(task.key), stage=name, spec=spec, inputs=inputs)


def _todays_spec(task: StoredTask, user_files: UserFiles) -> TaskSpec | None:
    """Replace all of a step's modules together. None if there is no need, or no such step today."""
    spec, prefix = task.spec, f"{steps.PACKAGE}."
    if not task.is_step or all(map(user_files.is_available, filter(_is_built_in, spec.files))):
        return None
    *words, options = spec.command
    module = next(word for word in words if word.startswith(prefix)).removeprefix(prefix)
    if not (path := steps.FOLDER / f"{module.replace('.', '/')}.py").is_file():
        return None
    if (name := module.replace("_", "-")) in steps.names():
        declared = steps.declaration(name).options
        defaults = {key: declared[key].default for key in declared if key not in TOLERANCE}
        options = json.dumps(defaults | json.loads(options))
    files = [file for file in spec.files if not _is_built_in(file)]
    files += snapshot(user_files.cache, steps.module_sources(path))
    return replace(spec, command=(*words, options), files=tuple(sorted(files)))


def _is_built_in(file: File) -> bool:
    return file.path.startswith(f"{steps.PACKAGE}/") and not file.path.startswith(f"{steps.OWN}/")
