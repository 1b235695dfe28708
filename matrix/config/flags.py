"""Writes the flags into the tables of a job, so that one validation serves files and flags."""

import os
import re
import zipfile
from pathlib import Path
from typing import Any

from matrix.config import steps
from matrix.config.axes.values import find_label
from matrix.config.job import find_axis
from matrix.config.options import Options
from matrix.config.requirements import path_from
from matrix.errors import InputError, suggestion
from matrix.steps._step import TOLERANCE

Raw = dict[str, Any]


def apply_flags(job: Raw, options: Options) -> None:
    """Change the job's raw tables as the flags say."""
    for text in options.axes or ():
        # `onnx==1.15` and `onnx>=1.14` mean what `onnx=1.15` and `onnx=">=1.14"` do.
        match = re.fullmatch(r"\s*([^<>=!~\s]+)\s*(?:==(?!.*\*)|=(?!=\d))?(.+)", text)
        if not match or not re.search(r"[<>=]", text):
            raise InputError(f'--axis "{text}": write NAME=VALUES, such as onnx=1.15.0,1.16.0.')
        _replace_axis(job, match[1], match[2])
    for text in options.parameters or ():
        name, values = _assignment("--param", text, "NAME=A,B")
        axes = job.setdefault("axes", {})
        axes[find_axis(name, axes) or name] = {"values": _split(values)}
    if options.python and (axis := find_axis("python", job.get("axes", {}))):
        job["axes"][axis] = [options.python]
    job.update(_given(python=options.python, as_of=options.as_of))
    for stage in job["stages"]:
        _apply_to_stage(stage, options)
    _refuse_unused_devices(job["stages"], options)
    _apply_step_options(job["stages"], options)
    for text in options.settings or ():
        _apply_setting(job["stages"], text)


def _replace_axis(job: Raw, name: str, values: str) -> None:
    """Add an axis, or give one of the job's other values while it keeps its kind and package."""
    axes = job.setdefault("axes", {})
    key = axis_key(axes, name)
    table = axes.get(key)
    if not isinstance(table, dict):
        axes[key] = values
    elif listed := next((kind for kind in ("values", "requirements") if kind in table), None):
        table[listed] = _split(values)
    elif listed := next((kind for kind in ("folders", "images") if kind in table), None):
        known = table[listed] if isinstance(table[listed], dict) else {}
        names = list(known or table[listed])
        labels = (find_label(value, names) or value for value in _split(values))
        table[listed] = {label: known.get(label, label) for label in labels}
    else:
        table["revisions" if "git" in table else "versions"] = values


def axis_key(axes: Raw, name: str) -> str:
    """The key of the axis of this name or on this package; failing that, of a new one."""
    renamed = {t["package"]: n for n, t in axes.items() if isinstance(t, dict) and "package" in t}
    renamed |= {
        f"conda:{t['conda']}": n for n, t in axes.items() if isinstance(t, dict) and "conda" in t
    }
    return find_axis(name, axes) or renamed.get(find_axis(name, renamed)) or name


def _apply_to_stage(stage: Raw, options: Options) -> None:
    stage |= _given(timeout=options.timeout, fail_if_log=options.fail_if_log, image=options.image)
    variables = dict(_assignment("--env", text, "NAME=VALUE") for text in options.env or ())
    stage["env"] = stage.get("env", {}) | variables
    if options.network:
        stage["network"] = True
    if "run" in stage:
        stage.update(_given(files=options.files))
        devices = _given(gpu=options.gpu, device=options.device)
        stage["resources"] = stage.get("resources", {}) | devices


def _refuse_unused_devices(stages: list[Raw], options: Options) -> None:
    """Refuse --gpu without a command: a step would run on the CPU, and pass for a GPU's run."""
    if (options.gpu or options.device) and not any("run" in stage for stage in stages):
        declared = ((stage["name"], steps.declaration(stage["uses"])) for stage in stages)
        ways = [f"--set {n}.{s.chooser}=cuda" for n, s in declared if "cuda" in s.devices]
        advice = f"For a step on a GPU: {' '.join(ways)}" if ways else "Leave them out"
        raise InputError(f"--gpu and --device go with a command, and this job has none. {advice}.")


def _apply_step_options(stages: list[Raw], options: Options) -> None:
    given = {name: getattr(options, name) for name in ("inputs", "reference", "rtol", "atol")}
    for name, value in _given(**given).items():
        takers = [s for s in stages if "uses" in s and name in steps.declaration(s["uses"]).options]
        if not takers and (name == "inputs" or not any(map(_is_own, stages))):
            raise InputError(f"--{name}: no step of this job takes it. Leave it out.")
        if isinstance(value, str):
            _check_archive(f"--{name}", path_from(Path(), value))
        for stage in takers:
            _set(stage, name, value)


def _is_own(stage: Raw) -> bool:
    """Whether it is a command or a step of the user's, which may write outputs to be judged."""
    return not steps.is_built_in(stage.get("uses"))


def _check_archive(flag: str, path: Path) -> None:
    """Refuse a file that is no .npz. A missing path may hold an `{axis}`, and is checked later."""
    if not os.access(path, os.F_OK):
        return
    if path.is_dir():
        if not (batches := sorted(path.glob("*.npz"))):
            raise InputError(f"{flag}: {path} holds no .npz file. Write one for each batch.")
        for batch in batches:
            _check_archive(flag, batch)
    elif not zipfile.is_zipfile(path):
        raise InputError(f"{flag}: {path} is no .npz file. Write one with numpy.savez.")


def _apply_setting(stages: list[Raw], text: str) -> None:
    key, value = _assignment("--set", text, "STAGE.OPTION=VALUE")
    name, _, option = key.partition(".")
    by_name = {stage["name"]: stage for stage in stages}
    if name not in by_name:
        raise InputError(f'--set "{text}": there is no stage "{name}". {suggestion(name, by_name)}')
    stage = by_name[name]
    known = steps.declaration(stage["uses"]).options if "uses" in stage else stage.get("with", {})
    if option not in known and not (option in TOLERANCE and _is_own(stage)):
        raise InputError(
            f'--set "{text}": {name} has no option "{option}". {suggestion(option, known)}'
        )
    _set(stage, option, value)


def _set(stage: Raw, option: str, value: Any) -> None:
    """Set a stage's option. A path starts from the current folder, not from the job's."""
    if "uses" in stage:
        is_path = {**TOLERANCE, **steps.declaration(stage["uses"]).options}[option].kind is Path
    else:
        is_path = bool(re.search(r"[./]", value)) and path_from(Path(), value).exists()
    if is_path and value:
        value = str(path_from(Path.cwd(), value))
    stage["with"] = stage.get("with", {}) | {option: value}


def _assignment(flag: str, text: str, form: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.strip() and equals):
        raise InputError(f'{flag} "{text}": write {form}.')
    return name.strip(), value


def _split(values: str) -> list[str]:
    return [value.strip() for value in values.split(",") if value.strip()]


def _given(**values: object) -> Raw:
    return {name: value for name, value in values.items() if value is not None}
