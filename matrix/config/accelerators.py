"""Fits what steps install and write to the accelerator that they are for."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product

from matrix.config import steps
from matrix.config.job import AxisSpec, Stage, fill
from matrix.envs import cuda

Axes = Mapping[str, AxisSpec]
Stages = Mapping[str, Stage]
TFLITE_RUNTIME = "tflite-runtime"
CORAL_RUNTIME, CORAL_PYTHON = f"{TFLITE_RUNTIME}==2.7.0", "3.9"
"""Google's last libedgetpu was built against 2.5. This is PyPI's nearest release for Linux."""


def for_accelerators(axes: Axes, stages: Stages) -> tuple[Axes, Stages]:
    """A job's axes and stages, with the defaults that its GPUs and Edge TPUs need."""
    on_gpu = {name for name, stage in stages.items() if _is_always_on_gpu(stage, axes)}
    compiled = {name for s in stages.values() if s.step == "edgetpu" for name in s.ancestors}
    fitted_axes, fitted = dict(axes), {}
    for name, axis in axes.items():
        users = {stage.name for stage in stages.values() if name in stage.installs}
        if axis.kind == "package" and users and users <= on_gpu:
            fitted_axes[name] = replace(axis, packages=tuple(map(cuda.gpu_build, axis.packages)))
    for name, stage in stages.items():
        if name in on_gpu:
            stage = replace(stage, requirements=tuple(map(cuda.gpu_build, stage.requirements)))
        if name in compiled and stage.step == "tflite":
            stage = replace(stage, options={"static_shapes": True, **stage.options})
        if steps.is_built_in(stage.step) and TFLITE_RUNTIME in stage.requirements:
            stage = _with_working_runtime(stage)
        fitted[name] = stage
    return fitted_axes, fitted


def _is_always_on_gpu(stage: Stage, axes: Axes) -> bool:
    """Whether it is a step that asks for a GPU, whichever values the axes take."""
    if not stage.step:
        return False
    step = steps.declaration(stage.step)
    chooser = step.options.get(step.chooser)
    choice = str(stage.options.get(step.chooser, chooser and chooser.default))
    named = {kind: n for kind, n in stage.resources.items() if kind in ("gpu", "vulkan", "edgetpu")}
    used = [name for name in stage.axes if stage.mentions(name) and not axes[name].installs]
    for chosen in product(*((*axes[name].terms, *axes[name].ends) for name in used)):
        values = dict(zip(used, chosen, strict=True))
        devices = named or step.devices.get(step.choice({step.chooser: fill(choice, values)}), {})
        if not devices.get("gpu") or fill(stage.device, values).lower() == "cpu":
            return False
    return True


def _with_working_runtime(stage: Stage) -> Stage:
    """Choose for a stage that names no release of tflite-runtime. The last knows no NumPy 2."""
    changes = {"numpy": "numpy<2"}
    if stage.step == "edgetpu-run" and not stage.python:
        changes[TFLITE_RUNTIME] = CORAL_RUNTIME
        axes = tuple(name for name in stage.axes if name != "python" or stage.mentions(name))
        stage = replace(stage, python=CORAL_PYTHON, axes=axes)
    return replace(stage, requirements=tuple(changes.get(r, r) for r in stage.requirements))
