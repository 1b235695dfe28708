"""Runs attempts as Ray tasks, and the driver's own slow work beside them."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import psutil

from matrix.cache.uv import Uv
from matrix.errors import InfrastructureError, MatrixError
from matrix.sandbox.launch import Devices
from matrix.scheduler.capacity import capacity, check_fits, edgetpu_paths
from matrix.scheduler.gate import Gate
from matrix.scheduler.local import LocalRay
from matrix.worker.execute import Outcome, Spec, execute, prepare

T = TypeVar("T")


class Queue:
    """Ray starts with the first attempt, so a run that executes nothing never pays for it."""

    def __init__(self, uv: Uv) -> None:
        self._uv = uv
        self._capacity = capacity()
        self._ray = LocalRay(self._capacity)
        self._ray_thread = ThreadPoolExecutor(1)
        self._started: asyncio.Future[None] | None = None
        self._threads = ThreadPoolExecutor(16)
        self._builders = asyncio.Semaphore(min(max(self.cores, 2), 8))
        self._gate = Gate()
        self._submitted = 0

    @property
    def cores(self) -> int:
        return int(self._capacity["cpu"])

    @property
    def idle(self) -> int:
        return max(0, self.cores - self._submitted)

    def check_fits(self, resources: Mapping[str, float]) -> None:
        check_fits(resources, self._capacity)

    async def aside(self, work: Callable[[], T]) -> T:
        """Do blocking work on the driver, but never while an attempt runs alone."""
        async with self._gate.shared():
            try:
                return await asyncio.get_running_loop().run_in_executor(self._threads, work)
            except OSError as error:
                raise InfrastructureError(f"the cache cannot be used: {error}") from error

    async def prepare(self, spec: Spec) -> None:
        if not self._started:
            loop = asyncio.get_running_loop()
            self._started = loop.run_in_executor(self._ray_thread, self._ray.start)
        async with self._builders:
            await self.aside(lambda: prepare(self._uv, spec))
        await asyncio.shield(self._started)

    async def run(self, spec: Spec, uid: str, inputs: Mapping[str, str], *, alone: bool) -> Outcome:
        """Execute a spec that has been prepared."""
        from ray.exceptions import RayError

        resources = dict(spec.resources)
        task = _remote().options(
            num_cpus=resources.pop("cpu"),
            num_gpus=resources.pop("gpu", 0),
            memory=resources.pop("memory", None),
            resources=resources,
        )
        self._submitted += 1
        try:
            async with self._gate.alone() if alone else self._gate.shared():
                result: Outcome | str = await task.remote(self._uv, spec, uid, inputs)
        except RayError as error:
            result = f"Ray lost the attempt: {error}"
        finally:
            self._submitted -= 1
        if isinstance(result, str):
            raise InfrastructureError(result)
        return result

    def close(self) -> None:
        """Stop Ray, and whatever else this process started and has not seen end."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        family = psutil.Process().children(recursive=True)
        self._ray_thread.submit(self._ray.stop).result()
        family += psutil.Process().children(recursive=True)
        # Supervisors are left to end their stages, which they do as soon as the lifeline goes.
        _end([process for process in set(family) if not _is_supervisor(process)])
        self._ray.remove_files()


@cache
def _remote() -> Any:
    import ray

    # Retries are the driver's: a silent one would hide a crash.
    return ray.remote(max_retries=0)(_attempt)


def _attempt(uv: Uv, spec: Spec, uid: str, inputs: Mapping[str, str]) -> Outcome | str:
    """The Ray task: an outcome, or why the infrastructure gave none."""
    import ray

    devices = Devices(
        gpus=tuple(map(str, ray.get_gpu_ids())),
        paths=edgetpu_paths() if spec.resources.get("edgetpu") else (),
    )
    try:
        return execute(uv, spec, uid, inputs, devices)
    except (MatrixError, OSError) as error:
        return str(error)


def _is_supervisor(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(word.endswith("sandbox/supervisor.py") for word in process.cmdline())
    return False


def _end(processes: list[psutil.Process]) -> None:
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.Error):
                stop(process)
        processes = psutil.wait_procs(processes, timeout=3)[1]
