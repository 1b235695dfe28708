"""One attempt: lay out what the stage may see, run it, and keep what it wrote."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from matrix.cache import artefacts, external, nvidia
from matrix.cache.environments import environment
from matrix.cache.files import File, lay_out
from matrix.cache.interpreters import interpreter_of
from matrix.cache.lock import Lock
from matrix.cache.uv import Uv
from matrix.sandbox.launch import DISK_LIMIT, Devices, Ending, Launch, read_untrusted

METRICS_LIMIT = 1 << 20
THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "TVM_NUM_THREADS")


@dataclass(frozen=True, kw_only=True)
class Spec:
    """All that a stage sees, but for its inputs."""

    command: tuple[str, ...]
    lock: Lock
    image: str
    files: tuple[File, ...]
    tools: tuple[tuple[File, ...], ...]
    """Folders to put on PATH."""
    variables: Mapping[str, str]
    network: bool
    timeout: float
    memory: int
    resources: Mapping[str, float]
    """What it holds while it runs: `cpu`, and perhaps `memory` and a kind of device."""
    hardware: str = ""
    """The model and driver of its devices."""
    disk: int = DISK_LIMIT


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    metrics: dict[str, float]
    started: datetime
    finished: datetime


def prepare(uv: Uv, spec: Spec) -> Path:
    """Get the image and the environment ready. It holds no core, so it overlaps with attempts."""
    folder = environment(uv, spec.lock, spec.image)
    uv.sandbox.provide(spec.image)
    return folder


def execute(uv: Uv, spec: Spec, uid: str, inputs: Mapping[str, str], devices: Devices) -> Outcome:
    """Run the stage on the artefacts of the attempts named in `inputs`."""
    started = datetime.now(UTC)
    with uv.cache.scratch() as scratch:
        ending = uv.sandbox.run(launch_for(uv, spec, inputs, devices, scratch))
        metrics, remarks = _read_metrics(scratch / "metrics.json")
        is_sound = ending.exit_code == 0 and not ending.disk_full
        if is_sound and (dropped := artefacts.keep(uv.cache, uid, scratch / "out")):
            remarks.append(f"did not hand on {', '.join(dropped[:10])}: not a file of MATRIX_OUT")
    log = "".join(f"[matrix {remark}]\n" for remark in remarks) + ending.log
    return Outcome(replace(ending, log=log), metrics, started, datetime.now(UTC))


def launch_for(
    uv: Uv, spec: Spec, inputs: Mapping[str, str], devices: Devices, scratch: Path
) -> Launch:
    packages = environment(uv, spec.lock, spec.image)
    python = interpreter_of(uv.cache, spec.lock)
    shared = lay_out(uv.cache, spec.files, scratch / "work")
    tools = [scratch / f"tools-{number}" for number in range(len(spec.tools))]
    for folder, files in zip(tools, spec.tools, strict=True):
        lay_out(uv.cache, files, folder)
    (scratch / "out").mkdir()
    (scratch / "in").mkdir()
    for stage, uid in inputs.items():
        artefacts.lend(uv.cache, uid, scratch / "in" / stage)
    (scratch / "in").chmod(0o555)
    if spec.lock.packages.keys() & {"onnx", "onnx-weekly"}:
        for folder in (scratch / "in", *[scratch / "work"] * bool(shared)):
            external.unlink_data(folder)
    return Launch(
        command=spec.command,
        scratch=scratch,
        python=python.executable,
        image=spec.image,
        variables={
            **dict.fromkeys(THREAD_COUNTS, str(math.ceil(spec.resources["cpu"]))),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            **spec.variables,
            "VIRTUAL_ENV": str(packages),
            "MATRIX_IN": str(scratch / "in"),
            "MATRIX_OUT": str(scratch / "out"),
            "MATRIX_METRICS": str(scratch / "metrics.json"),
        },
        path=(packages / "bin", *tools, *(t / "bin" for t in tools if (t / "bin").is_dir())),
        libraries=(
            *(f for tool in tools for f in (tool, tool / "lib") if any(f.glob("*.so*"))),
            *(nvidia.library_path(packages) if devices.gpus else ()),
        ),
        readable=(python.prefix, packages, scratch / "in", *tools, *shared),
        network=spec.network,
        timeout=spec.timeout,
        memory=spec.memory,
        disk=spec.disk,
        devices=devices,
    )


def _read_metrics(path: Path) -> tuple[dict[str, float], list[str]]:
    """The finite numbers in the file, and remarks on whatever else it held."""
    try:
        written = json.loads(read_untrusted(path, METRICS_LIMIT) or "{}", parse_int=float)
    except (ValueError, RecursionError):
        written = None
    if not isinstance(written, dict):
        return {}, ["ignored MATRIX_METRICS: it is not a JSON object of at most 1 MB"]
    numbers = {k: v for k, v in written.items() if isinstance(v, float) and math.isfinite(v)}
    others = ", ".join(name for name in written if name not in numbers)
    return numbers, [f"ignored the metrics {others}: not finite numbers"] if others else []
