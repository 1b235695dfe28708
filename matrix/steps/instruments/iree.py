"""IREE's profiler. Python cannot read it, so IREE's own program repeats a first call."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Dict, Sequence, Tuple

from .._iree import RUNTIME
from ..switches._switch import Tool, record, unless_unsupported
from ..switches.iree import NAME
from .patching import at_exit, wrap

STATISTICS = "--print_device_statistics"
ITERATIONS = 10
DISPATCH = re.compile(
    r"(?m)^ +host_execute \S*?dispatch_\d+_?(\S*) +count=\d+ total=([\d.]+) (\w+)"
)
MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "ms": 1, "s": 1e3}


class FunctionCalls:
    """The calls of one function of a compiled module."""

    def __init__(self, module: Any, name: str, device: str) -> None:
        self.runs = 0
        self._module = module
        self._flags = [f"--function={name}", f"--device={device}"]

    def add(self, arguments: Sequence[Any]) -> None:
        """Count a call. The first is written down."""
        import numpy as np

        self.runs += 1
        if self.runs == 1:
            folder = Path(tempfile.mkdtemp())
            (folder / "model.vmfb").write_bytes(self._module.stashed_flatbuffer_blob)
            self._flags.append(f"--module={folder / 'model.vmfb'}")
            for number, argument in enumerate(arguments):
                array = argument.to_host() if hasattr(argument, "to_host") else argument
                np.save(str(folder / f"{number}.npy"), array)
                self._flags.append(f"--input=@{folder / f'{number}.npy'}")

    def report(self, program: Path) -> None:
        """Record the milliseconds of each dispatch, under its name less its shapes and types."""
        command = [str(program), *self._flags, f"--benchmark_min_time={ITERATIONS}x", STATISTICS]
        done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        log = done.stderr.decode(errors="replace")
        if done.returncode:
            is_old = STATISTICS[2:] in log
            raise RuntimeError("it has no profiler before 3.12" if is_old else log.strip()[-300:])
        kernels = [
            [re.sub(r"_[\dD][^_]*(_.*)?|_[a-z]+\d+.*", "", name) or "dispatch", "", ms]
            for name, total, unit in DISPATCH.findall(log)
            for ms in [round(float(total) * MILLISECONDS[unit] / ITERATIONS, 5)]
        ]
        if kernels:
            record("operators", once=False, runs=self.runs, kernels=kernels)


def _profile(runtime: Any) -> None:
    functions: Dict[Tuple[int, str], FunctionCalls] = {}
    invokers: Dict[Any, FunctionCalls] = {}

    def find(method: Any, bound: Any, name: str) -> Any:
        invoker, module = method(bound, name), bound.vm_module
        with unless_unsupported(NAME):
            calls = FunctionCalls(module, name, repr(bound._context.config.device))
            invokers[invoker] = functions.setdefault((id(module), name), calls)
        return invoker

    def call(method: Any, invoker: Any, *args: Any, **kwargs: Any) -> Any:
        with unless_unsupported(NAME):
            invokers[invoker].add(args)
        return method(invoker, *args, **kwargs)

    def report() -> None:
        program = Path(runtime.__file__).parents[1] / "_runtime_libs" / "iree-benchmark-module"
        while functions:
            calls = functions.popitem()[1]
            if calls.runs:
                calls.report(program)

    wrap(runtime.system_api.BoundModule, "__getitem__", find)
    wrap(runtime.function.FunctionInvoker, "__call__", call)
    at_exit(NAME, report)


PROFILER = Tool(name=NAME, packages=RUNTIME, after_import={"iree.runtime": _profile})
