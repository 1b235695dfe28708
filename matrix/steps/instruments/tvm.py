"""TVM's instruments, for Relax: time by kernel, and a recorder of imported ONNX models."""

import re
import time
from collections import defaultdict
from statistics import median
from typing import Any, Callable, DefaultDict, List, Sequence

from ..switches._switch import Tool, record, unless_unsupported
from ..switches.tvm import NAME, TOOL
from .capture import CapturedModel
from .patching import at_exit, wrap

MACHINES = ("tvm.runtime.vm", "tvm.runtime.relax_vm")
_imported: List[CapturedModel] = []


class KernelTimer:
    """An instrument of one virtual machine, which it calls before and after each kernel."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.runs = 0
        self._devices = devices
        self._times: DefaultDict[str, List[float]] = defaultdict(list)
        self._started: List[float] = []

    def __call__(self, _: Any, symbol: str, is_before: bool, *__: Any) -> int:
        if not str(symbol).startswith("vm.builtin."):
            for device in self._devices:
                device.sync()
            if is_before:
                self._started.append(time.perf_counter())
            else:
                self._times[str(symbol)].append(time.perf_counter() - self._started.pop())
        return 0

    def report(self) -> None:
        """Record the milliseconds of each kernel in one run. Its number is no part of its type."""
        runs = self.runs or min(map(len, self._times.values()), default=1)
        kernels = [
            [re.sub(r"_?\d+$", "", symbol), "", round(1000 * median(own) * len(own) / runs, 5)]
            for symbol, own in self._times.items()
        ]
        if kernels:
            record("operators", once=False, runs=runs, kernels=kernels)
        self._times.clear()


def _before_calls(machines: Any, notice: Callable[[Any, Sequence[Any]], None]) -> None:
    """Give `notice` the machine and the arguments of each call of a model's function."""

    def find(method: Any, machine: Any, name: str) -> Any:
        function = method(machine, name)

        def call(*args: Any) -> Any:
            with unless_unsupported(NAME):
                notice(machine, args)
            return function(*args)

        return call

    wrap(machines, "__getitem__", find)


def _profile(module: Any) -> None:
    machines = module.VirtualMachine

    def create(method: Any, self: Any, rt_mod: Any, device: Any, *args: Any, **kwargs: Any) -> None:
        method(self, rt_mod, device, *args, **kwargs)
        with unless_unsupported(NAME):
            timer = KernelTimer(device if isinstance(device, (list, tuple)) else [device])
            self.set_instrument(timer)
            self._matrix_timer = timer
            at_exit(NAME, timer.report)

    def count(machine: Any, _: Sequence[Any]) -> None:
        machine._matrix_timer.runs += 1

    wrap(machines, "__init__", create)
    _before_calls(machines, count)


def _capture_imports(module: Any) -> None:
    def from_onnx(convert: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        with unless_unsupported(NAME):
            _imported[:] = [CapturedModel(NAME, model.SerializeToString(), None, {})]
        return convert(model, *args, **kwargs)

    wrap(module, "from_onnx", from_onnx)


def _capture_calls(module: Any) -> None:
    def add(machine: Any, args: Sequence[Any]) -> None:
        """A machine is taken to run the model that was imported last before its first call."""
        for model in vars(machine).setdefault("_matrix_models", list(_imported)):
            if len(args) >= len(model.inputs):
                arrays = (x.numpy() if hasattr(x, "numpy") else x for x in args)
                model.add(dict(zip(model.inputs, arrays)))

    _before_calls(module.VirtualMachine, add)


PROFILER = Tool(name=NAME, packages=TOOL.packages, after_import=dict.fromkeys(MACHINES, _profile))
RECORDER = Tool(
    name=NAME,
    packages=TOOL.packages,
    after_import={
        "tvm.relax.frontend.onnx": _capture_imports,
        **dict.fromkeys(MACHINES, _capture_calls),
    },
)
