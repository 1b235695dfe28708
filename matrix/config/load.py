"""Loads a `Job` from a job file, a model file or a command, with the flags applied."""

import os
import re
import shlex
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from matrix import host
from matrix.config import steps
from matrix.config.accelerators import for_accelerators
from matrix.config.axes import axis_spec
from matrix.config.axes.listed import EDGETPU_COMPILER
from matrix.config.flags import Raw, apply_flags
from matrix.config.formats.read import read_entry, read_included
from matrix.config.indexes import indexes
from matrix.config.job import PLACEHOLDER, AxisSpec, FileDetails, Job, Stage, find_axis
from matrix.config.judging import JudgingRules, with_checks
from matrix.config.options import Options
from matrix.config.patterns import pattern
from matrix.config.requirements import (
    Project,
    RequirementsReader,
    path_from,
    read_text,
    with_its_line,
)
from matrix.config.schema import HEADERS, PATTERNS, STAGE_TABLES, JobTable, Size
from matrix.config.stages import StageBinder
from matrix.envs.conda_specs import pypi_name
from matrix.errors import InputError, suggestion

FIRST_STEPS = {
    **dict.fromkeys([".keras", ".h5", ".pb"], "keras"),
    ".onnx": "onnx",
    ".tflite": "tflite-model",
}
COMMAND_LINE = "the command line"
OTHER_MODELS = (".pt", ".pth", ".pt2", ".ckpt", ".safetensors", ".bin", ".pb", ".pkl", ".joblib")


def load(options: Options) -> Job:
    """The job that the command line describes."""
    return build(*draft(options), options)


def draft(options: Options, more_axes: tuple[str, ...] = ()) -> tuple[Raw, Path | None]:
    """The job's tables with the flags applied, and its file if it has one."""
    file = None
    if options.command and options.job:
        raise InputError(f'give either the job "{options.job}" or a command after --, not both.')
    if options.command:
        stage = {"name": "command", "run": list(options.command)}
        raw: Raw = {"name": shlex.join(options.command), "stages": [stage]}
    elif not options.job:
        jobs = ", ".join(_shipped_jobs())
        raise InputError(f"give a job, a model, or a command after --. Shipped jobs: {jobs}.")
    elif _is_model(Path(options.job)):
        if not (PLACEHOLDER.search(options.job) or os.access(options.job, os.F_OK)):
            raise InputError(f'there is no model "{options.job}". Check the path.')
        axes = [re.split(r"[<>=!~]", text)[0].strip() for text in options.axes or ()]
        raw = _model_job(Path(options.job).absolute(), [*axes, *more_axes])
    else:
        file = _find_job_file(options.job)
        raw = _read(file)
    apply_flags(raw, options)
    return raw, file


def build(
    raw: Raw, file: Path | None, options: Options, reader: RequirementsReader | None = None
) -> Job:
    """Validate raw tables into a `Job`. `reader` has read the freeze files, if there are any."""
    place, reader = str(file or COMMAND_LINE), reader or RequirementsReader()
    table = _validate(raw, place)
    folder = file.resolve().parent if file else Path.cwd()
    axes = _axes(table, folder, place)
    known = len(reader.constraints)
    common = tuple(_extra_requirements(options, reader))
    binder = StageBinder(
        tables=table.stages,
        axes=axes,
        folder=folder,
        place=place,
        reader=reader,
        requirements=common,
        constraints=tuple(reader.constraints[known:]),
        memory=_memory(options.memory),
        uses_every_axis=bool(options.command),
    )
    axes, stages = for_accelerators(axes, binder.stages())
    return Job(
        name=table.name or (file.stem if file else COMMAND_LINE),
        file=file.resolve() if file else None,
        place=place,
        folder=folder,
        axes=axes,
        stages=stages,
        excludes=tuple(pattern(t, axes, f"{place}, [[exclude]]") for t in table.exclude),
        expects=tuple(pattern(t, axes, f"{place}, [[expect]]", expects=True) for t in table.expect),
        python=table.python or _listed_python(reader, axes),
        as_of=_as_of(table.as_of, place),
        pre=options.pre,
        sample=options.sample is not None,
        indexes=indexes(table, options, reader, folder, place),
        judging=_judging(options, stages, common),
        from_files=FileDetails(
            hashes=tuple(dict.fromkeys(reader.hashes)),
            constraints=tuple(dict.fromkeys(reader.constraints)),
            pythons=reader.pythons,
            notes=tuple(dict.fromkeys(reader.notes)),
            conda_lists=tuple(reader.conda_lists),
        ),
    )


def end_of_day(day: date) -> datetime:
    """The midnight, in UTC, at which this day ends."""
    return datetime.combine(day + timedelta(days=1), time(), UTC)


def _listed_python(reader: RequirementsReader, axes: Mapping[str, AxisSpec]) -> str | None:
    """The Python of the first conda file that names one, unless it is an axis."""
    named = (listed.python for listed in reader.conda_lists if "python" not in axes)
    return next(filter(None, named), None)


def _is_model(path: Path) -> bool:
    return path.suffix.lower() in FIRST_STEPS or (path / "saved_model.pb").is_file()


def _model_job(model: Path, axes: list[str]) -> Raw:
    """A job for the model, with a branch for each back end that one of these axes names."""
    first = FIRST_STEPS.get(model.suffix.lower(), "keras")
    stages: list[Raw] = [{"name": "export", "uses": first, "with": {"model": str(model)}}]
    if first == "keras":
        stages.append({"name": "convert", "uses": "tf2onnx"})
    source = [stages[-1]["name"]]
    runtime = "tflite-run" if first == "tflite-model" else "onnxruntime"
    stages.append({"name": "infer", "uses": runtime})
    if _is_asked_for("tvm", axes):
        stages.append({"name": "tvm", "uses": "tvm", "needs": source})
    if _is_asked_for("iree", axes) or _is_asked_for("iree-run", axes):
        stages.append({"name": "iree", "uses": "iree", "needs": source})
        stages.append({"name": "iree-run", "uses": "iree-run"})
    if first == "tflite-model" and find_axis(EDGETPU_COMPILER, axes):
        stages.append({"name": "edgetpu", "uses": "edgetpu", "needs": source})
    return {"name": model.name, "stages": stages}


def _is_asked_for(step: str, axes: list[str]) -> bool:
    tool = steps.declaration(step).packages[0]
    return any(find_axis(name, map(pypi_name, axes)) for name in tool.names)


def _find_job_file(job: str) -> Path:
    for path in (Path(job), host.shipped("jobs") / f"{job}.toml"):
        if path.is_file():
            return path
    raise InputError(f'there is no job file or model "{job}". {suggestion(job, _shipped_jobs())}')


def _shipped_jobs() -> list[str]:
    return sorted(path.stem for path in host.shipped("jobs").glob("*.toml"))


def _read(file: Path) -> Raw:
    if file.suffix.lower() in OTHER_MODELS:
        raise InputError(
            f"{file}: there is no chain for this format, only for {', '.join(FIRST_STEPS)} and a "
            "SavedModel's folder. Export it to ONNX, or start from the job torch-onnx or "
            "sklearn-onnx."
        )
    text = read_text(file)
    try:
        # Floats stay as they were typed, or `python = 3.10` would be 3.1.
        raw = tomllib.loads(text, parse_float=str)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = "" if file.suffix == ".toml" else f" To run a command: matrix run -- python {file}"
        # A header's brackets are the usual reason why a table seems to be given twice.
        twice = re.match(r"Cannot (declare|overwrite|mutate).*at line (\d+)", str(error))
        line = "".join(text.split("\n")[int(twice[2]) - 1 :][:1]) if twice else ""
        if (header := re.match(r"\s*\[+\s*(\w+)", line)) and header[1] in HEADERS:
            hint = f" For {header[1]}, write it {HEADERS[header[1]]}."
        problem = with_its_line(error, text)
        raise InputError(f"{file} is not a TOML job file: {problem}.{hint}") from None
    for stage, table in zip(_validate(raw, str(file)).stages, raw["stages"], strict=True):
        if stage.uses is not None:
            if stage.uses.endswith(".py"):
                table["uses"] = os.path.normpath(path_from(file.resolve().parent, stage.uses))
            steps.declaration(table["uses"], f'{file}, stage "{stage.name}"')
    return raw


def _validate(raw: Raw, place: str) -> JobTable:
    try:
        return JobTable.model_validate(raw)
    except ValidationError as errors:
        error = errors.errors()[0]
    keys = [str(key) for key in error["loc"] if re.fullmatch(r"[\w.-]+", str(key))]
    if keys[:1] == ["axes"] and keys[1:]:
        keys[:2] = [f'axis "{error["loc"][1]}"']
    elif keys[:1] == ["stages"] and keys[1:]:
        stage = raw["stages"][int(keys[1])]
        name = stage.get("name") if isinstance(stage, dict) else None
        keys[:2] = [f'stage "{name}"' if name else f"stage {int(keys[1]) + 1}"]
    if advice := _bracket_advice(error["loc"], error["type"], error["input"]):
        problem = advice
    elif error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    elif error["type"] == "missing":
        problem = "this key is required. Add it"
    elif error["type"] == "string_pattern_mismatch":
        problem = f"{error['input']!r:.80} will not do. {PATTERNS[error['ctx']['pattern']]}"
    else:
        problem = f"{error['input']!r:.80} will not do. {error['msg']}"
    raise InputError(f"{', '.join([place, *keys])}: {problem}{'' if problem[-1] in '.?' else '.'}")


def _bracket_advice(location: tuple[int | str, ...], kind: str, given: object) -> str | None:
    """How to write what was given as a table in place of a list, or the other way round."""
    top, last = str(location[0]) if location else "", location[-1] if location else ""
    has_tables = isinstance(given, list) and any(isinstance(item, dict) for item in given)
    if not kind.endswith("_type"):
        return None
    if top in HEADERS and (len(location) == 1 or (len(location) == 2 and top != "axes")):
        items = given.items() if isinstance(given, dict) else ()
        inner = [key for key, value in items if isinstance(value, dict)]
        names = [key for key in inner if top == "stages" and key not in STAGE_TABLES]
        example = f', and name = "{names[0]}" in place of [stages.{names[0]}]' if names else ""
        return f"write it {HEADERS[top]}{example}"
    if top == "axes" and location[2:3] == ("versions",) and has_tables:
        return f"write [axes.{location[1]}] once, in single brackets"
    if kind in ("dict_type", "model_type"):
        keys = ".".join(str(key) for key in location if not isinstance(key, int) and "[" not in key)
        return f"it is one table. Write [{keys}] in single brackets, or {{ NAME = VALUE }}"
    if isinstance(given, dict) and top == "stages" and isinstance(last, int):
        return f'it is a list, not a table. Write {location[-2]} = ["...", "..."]'
    return None


def _axes(table: JobTable, folder: Path, place: str) -> Mapping[str, AxisSpec]:
    axes: dict[str, AxisSpec] = {}
    for name, axis_table in table.axes.items():
        axis = axis_spec(name, axis_table, folder, place)
        if find_axis(axis.name, axes):
            raise InputError(f'{place}, axis "{name}": it is given twice. Remove one.')
        axes[axis.name] = axis
    return axes


def _as_of(text: str | None, place: str) -> str | None:
    if text in (None, "release", "now"):
        return "now" if text == "now" else None
    with suppress(ValueError, OverflowError):
        return end_of_day(date.fromisoformat(str(text))).isoformat()
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(str(text))
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).isoformat()
    raise InputError(f'{place}, as_of: "{text}" is no date. Write 2024-06-16, now or release.')


def _judging(options: Options, stages: Mapping[str, Stage], further: Sequence[str]) -> JudgingRules:
    built_in = [
        steps.declaration(s.step or "") for s in stages.values() if steps.is_built_in(s.step)
    ]
    rules = JudgingRules().with_tolerance(
        {"rtol": options.rtol, "atol": options.atol}, COMMAND_LINE
    )
    if options.reference and not any("reference" in step.options for step in built_in):
        path = path_from(Path.cwd(), options.reference)
        if not (PLACEHOLDER.search(options.reference) or os.access(path, os.F_OK)):
            raise InputError(
                f'--reference: there is no file "{options.reference}". Check the path.'
            )
        rules = replace(rules, reference=str(path))
    if len(built_in) == len(stages) and not any("rtol" in step.options for step in built_in):
        has_reference = any(stage.options.get("reference") for stage in stages.values())
        if has_reference or options.check:
            unused = "the reference" if has_reference else "--check"
            raise InputError(
                f"nothing would use {unused}, since no stage runs the model. Leave it out."
            )
    return with_checks(rules, options.check or (), further)


def _memory(size: str | None) -> int | None:
    try:
        return None if size is None else TypeAdapter(Size).validate_python(size)
    except ValidationError:
        raise InputError(f'--memory "{size}": write a size of 16MB or more, such as 2GB.') from None


def _extra_requirements(options: Options, reader: RequirementsReader) -> Iterator[str]:
    for entry in options.further or ():
        yield from read_entry(entry, Path.cwd(), "--with", reader)
    for name in options.further_files or ():
        yield from read_included(Path(name), Path.cwd(), reader)
    for name in options.groups or ():
        yield from Project.at(Path.cwd()).group(name)
