"""Executes one attempt on this node: lays out what the stage sees, runs it, keeps its outputs."""

import json
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from matrix import host
from matrix.cache import artefacts, manifests
from matrix.cache.directory import Cache, CacheDamaged
from matrix.cache.files import copy_linked_data, large_file_states, lay_out
from matrix.digest import digest
from matrix.envs import conda_prefix, cuda
from matrix.envs.environments import environment, private_copy
from matrix.envs.installer import Installer
from matrix.envs.interpreters import interpreter_of
from matrix.executor import nvidia, outside_paths
from matrix.executor.task import FOLDER_MARKS, TaskSpec
from matrix.sandbox.launch import Ending, GrantedDevices, Launch, read_untrusted

METRICS_LIMIT = 1 << 20
MAX_METRIC_NAME = 200
MEASURED = ("seconds", "cpu_seconds", "peak_mb")
PRIVATE = "gave the stage its own copy of the environment and inputs: the shared ones were changed"
THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "TVM_NUM_THREADS")


@dataclass(frozen=True)
class Execution:
    """The result of executing a stage, before the driver judges it."""

    ending: Ending
    metrics: dict[str, float]
    started: datetime
    finished: datetime


def prepare(installer: Installer, spec: TaskSpec) -> Path:
    """Get the environment ready. It holds no core, so it overlaps with attempts."""
    return environment(installer, spec.lock, spec.image)


def provide_image(installer: Installer, image: str) -> None:
    """See to it that the engine has the image, from a bundle or by building it."""
    installer.identify(image)
    installer.sandbox.provide(image)


def execute(
    installer: Installer,
    spec: TaskSpec,
    uid: str,
    inputs: Mapping[str, str],
    devices: GrantedDevices,
) -> Execution:
    """Run the stage on the artefacts of the attempts named in `inputs`.

    A plain process can write to what it shares with others. If anything shared has changed when it
    ends, nobody can tell who wrote or who read, so it does not count: the next try gets copies.
    """
    started = datetime.now(UTC)
    marker = (
        installer.cache.root / "private" / digest(spec.command, spec.lock.digest, spec.variables)
    )
    is_private = marker.exists()
    with installer.cache.scratch() as scratch:
        launch = launch_for(installer, spec, inputs, devices, scratch, private=is_private)
        own = _copies_state(scratch) if is_private else None
        contents = {file.content for files in (spec.files, *spec.tools) for file in files}
        changes = _watch(
            installer.cache, launch, *((set(), {}) if is_private else (contents, inputs))
        )
        ending = installer.sandbox.run(launch)
        if changed := changes():
            (installer.cache.folder("private") / marker.name).touch()
            raise CacheDamaged(
                f"{changed[0]} was changed while the stage ran. If the stage itself writes there, "
                "run it with --sandbox docker."
            )
        metrics, remarks = _read_metrics(scratch / "metrics.json")
        if is_private:
            remarks.append(PRIVATE)
            if own == _copies_state(scratch):
                marker.unlink(missing_ok=True)
        is_sound = ending.exit_code == 0 and not ending.disk_full
        if is_sound and (dropped := artefacts.keep(installer.cache, uid, scratch / "out")):
            remarks.append(f"did not hand on {', '.join(dropped[:10])}: not a file of MATRIX_OUT")
    log = "".join(f"[matrix {remark}]\n" for remark in remarks) + ending.log
    ending = replace(ending, log=log, cpu_model=host.cpu_model())
    return Execution(ending, metrics, started, datetime.now(UTC))


def launch_for(
    installer: Installer,
    spec: TaskSpec,
    inputs: Mapping[str, str],
    devices: GrantedDevices,
    scratch: Path,
    *,
    private: bool = False,
) -> Launch:
    """Lay out what the stage sees. If `private`, it shares only the interpreter with others."""
    if private:
        packages = private_copy(installer, spec.lock, spec.image, scratch / "environment")
    else:
        packages = environment(installer, spec.lock, spec.image)
    python = interpreter_of(installer.cache, spec.lock, installer.indexes)
    spec = _with_copies(spec, scratch / "work", in_place=not installer.sandbox.is_container)
    shared = lay_out(installer.cache, spec.files, scratch / "work", link=not private)
    tools = [scratch / f"tools-{number}" for number in range(len(spec.tools))]
    for folder, files in zip(tools, spec.tools, strict=True):
        lay_out(installer.cache, files, folder, link=not private)
    # In a container, NVIDIA's runtime brings the driver.
    has_driver = devices.gpus and not installer.sandbox.is_container
    driver = [nvidia.link_driver(scratch / "driver")] if has_driver else []
    toolkits = cuda.compiler_folders(packages) if devices.gpus else []
    (scratch / "out").mkdir()
    (scratch / "in").mkdir()
    for stage, uid in inputs.items():
        artefacts.lay_out(installer.cache, uid, scratch / "in" / stage, link=not private)
    (scratch / "in").chmod(0o555)
    if spec.lock.packages.keys() & {"onnx", "onnx-weekly", "conda:onnx"}:
        for folder in (scratch / "in", *[scratch / "work"] * bool(shared)):
            copy_linked_data(folder)
    command = spec.command
    for name, mark in FOLDER_MARKS.items():
        command = tuple(word.replace(mark, str(scratch / name)) for word in command)
    launch = Launch(
        command=command,
        scratch=scratch,
        python=python.executable,
        image=spec.image,
        variables={
            **dict.fromkeys(THREAD_COUNTS, str(math.ceil(spec.resources["cpu"]))),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            **spec.variables,
            **cuda.xla_variables(toolkits, spec.variables),
            "VIRTUAL_ENV": str(packages),
            "MATRIX_IN": str(scratch / "in"),
            "MATRIX_OUT": str(scratch / "out"),
            "MATRIX_METRICS": str(scratch / "metrics.json"),
        },
        path=(
            packages / "bin",
            *tools,
            *(t / "bin" for t in (*tools, *toolkits) if (t / "bin").is_dir()),
            *driver,
        ),
        libraries=(
            *(f for tool in tools for f in (tool, tool / "lib") if any(f.glob("*.so*"))),
            *(cuda.library_path(packages) if devices.gpus else ()),
            *driver,
        ),
        readable=(python.prefix, packages, scratch / "in", *tools, *shared),
        network=spec.network,
        timeout=spec.timeout,
        memory=spec.memory,
        disk=spec.disk,
        devices=devices,
    )
    if spec.lock.has_conda:
        return conda_prefix.activated(launch, spec.lock, packages, spec.variables)
    return launch


def _with_copies(spec: TaskSpec, work: Path, *, in_place: bool) -> TaskSpec:
    """The spec with each outside path that the stage cannot reach replaced by that of its copy."""
    if not (copies := set(map(outside_paths.copy_of, spec.files)) - {None}):
        return spec
    paths = outside_paths.paths_in([*spec.command, *spec.variables.values()]) if in_place else []
    present = (path for path in paths if path.startswith("/") and os.path.lexists(path))
    reached = set(map(outside_paths.folder_of, present))
    command, variables = outside_paths.redirect(
        spec.command, spec.variables, copies - reached, f"{work}/"
    )
    files = tuple(file for file in spec.files if outside_paths.copy_of(file) not in reached)
    return replace(spec, command=command, variables=variables, files=files)


def _watch(
    cache: Cache, launch: Launch, contents: set[str], inputs: Mapping[str, str]
) -> Callable[[], list[str]]:
    """Returns a function that names what has changed since, of all that the stage shares."""
    kinds = (cache.root / "pythons", cache.root / "environments")
    folders = {path: _made_at(path) for path in launch.readable if path.parent in kinds}
    large = large_file_states(cache, contents)

    def changed() -> list[str]:
        found = []
        for path, made_at in folders.items():
            names = cache.changes(path.parent.name, path.name)
            if names or _made_at(path) != made_at:
                found.append(str(path.joinpath(*names[:1])))
        found += ["a large file"] * (large_file_states(cache, large) != large)
        lost = (stage for stage, uid in inputs.items() if not artefacts.is_intact(cache, uid))
        return [*found, *(f"the output of {stage}" for stage in lost)]

    return changed


def _made_at(folder: Path) -> int:
    with suppress(FileNotFoundError):
        return (folder / "bin").stat().st_ctime_ns
    return 0


def _copies_state(scratch: Path) -> str:
    """A digest that changes when a stage writes to its own copy of what is otherwise shared."""
    states = {
        name: (state.mode, state.size, state.mtime)
        for name, state in manifests.scan(scratch).items()
        if name.startswith(("environment/", "in/"))
        or (name.startswith(("work/", "tools-")) and state.size >= manifests.LARGE)
    }
    return digest(states)


def _read_metrics(path: Path) -> tuple[dict[str, float], list[str]]:
    """The finite numbers in the file, and remarks on whatever else it held."""
    try:
        written = json.loads(read_untrusted(path, METRICS_LIMIT) or "{}", parse_int=float)
    except (ValueError, RecursionError):
        written = None
    if not isinstance(written, dict):
        return {}, ["ignored MATRIX_METRICS: it is not a JSON object of at most 1 MB"]
    numbers, remarks = {}, []
    ignored: dict[str, list[str]] = {}
    for name, value in written.items():
        if not (name.strip() and name.isprintable() and len(name) <= MAX_METRIC_NAME):
            reason = f"a name is 1 to {MAX_METRIC_NAME} printable characters"
            ignored.setdefault(reason, []).append(ascii(name[:40]))
        elif not (isinstance(value, float) and math.isfinite(value)):
            ignored.setdefault("not finite numbers", []).append(name)
        elif name in MEASURED:
            other = f"reported_{name}"
            while other in written:
                other = f"reported_{other}"
            numbers[other] = value
            remarks.append(f"measures {name} itself, and kept the stage's own as {other}")
        else:
            numbers[name] = value
    remarks += [f"ignored the metrics {', '.join(names)}: {why}" for why, names in ignored.items()]
    return numbers, remarks
