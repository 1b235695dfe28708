"""Runs when a Python of the environment starts, and turns on the instrument that is wanted."""

import os

from ..switches._startup import watch
from ..switches._switch import record
from . import functions, iree, onnxruntime, tvm
from .names import CAPTURE, OPERATORS, REQUEST

TOOLS = {
    OPERATORS: (onnxruntime.PROFILER, tvm.PROFILER, iree.PROFILER),
    CAPTURE: (onnxruntime.RECORDER, tvm.RECORDER),
}


def start() -> None:
    """Turn it on, unless this process already has."""
    instrument = os.environ[REQUEST]
    if watch(TOOLS.get(instrument, ()), REQUEST):
        record("started")
        if instrument not in TOOLS:
            functions.FunctionProfiler(instrument).start()
