"""From the command line's job, model or command to a validated `Job`."""

import os
import re
import shlex
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from matrix import host
from matrix.errors import InputError, way_out
from matrix.spec import steps
from matrix.spec.axes import axis_spec
from matrix.spec.chains import FIRST_STEPS, is_model, usual_chain
from matrix.spec.flags import Raw, apply_flags
from matrix.spec.indexes import indexes
from matrix.spec.job import PLACEHOLDER, AxisSpec, Job, find_axis
from matrix.spec.options import Options
from matrix.spec.patterns import pattern
from matrix.spec.project import Project
from matrix.spec.requirements import Reader, read_text
from matrix.spec.schema import PATTERNS, JobTable, Size
from matrix.spec.stages import Binder

FLAGS = "the command line"
OTHER_MODELS = (".pt", ".pth", ".pt2", ".ckpt", ".safetensors", ".bin", ".pb", ".pkl", ".joblib")


def load(options: Options) -> Job:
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
        jobs = ", ".join(_shipped())
        raise InputError(f"give a job, a model, or a command after --. Shipped jobs: {jobs}.")
    elif is_model(Path(options.job)):
        if not (PLACEHOLDER.search(options.job) or os.access(options.job, os.F_OK)):
            raise InputError(f'there is no model "{options.job}". Check the path.')
        axes = [re.split(r"[<>=!~]", text)[0].strip() for text in options.axes or ()]
        raw = usual_chain(Path(options.job).absolute(), [*axes, *more_axes])
    else:
        file = _find(options.job)
        raw = _read(file)
    apply_flags(raw, options)
    return raw, file


def build(raw: Raw, file: Path | None, options: Options, reader: Reader | None = None) -> Job:
    """`reader` has read the freeze files, if there are any."""
    place, reader = _place(file), reader or Reader()
    table = _validate(raw, place)
    folder = file.resolve().parent if file else Path.cwd()
    axes = _axes(table, folder, place)
    binder = Binder(
        tables=table.stages,
        axes=axes,
        folder=folder,
        place=place,
        reader=reader,
        further=tuple(_further(options, reader)),
        memory=_memory(options.memory),
        uses_every_axis=bool(options.command),
    )
    return Job(
        name=table.name or (file.stem if file else FLAGS),
        file=file.resolve() if file else None,
        place=place,
        folder=folder,
        axes=axes,
        stages=binder.stages(),
        excludes=tuple(pattern(t, axes, f"{place}, [[exclude]]") for t in table.exclude),
        expects=tuple(pattern(t, axes, f"{place}, [[expect]]", expects=True) for t in table.expect),
        python=table.python,
        as_of=_as_of(table.as_of, place),
        pre=options.pre,
        sample=options.sample is not None,
        indexes=indexes(table.indexes, options, reader, place),
    )


def end_of_day(day: date) -> datetime:
    return datetime.combine(day + timedelta(days=1), time(), UTC)


def _find(job: str) -> Path:
    for path in (Path(job), host.shipped("jobs") / f"{job}.toml"):
        if path.is_file():
            return path
    raise InputError(f'there is no job file or model "{job}". {way_out(job, _shipped())}')


def _shipped() -> list[str]:
    return sorted(path.stem for path in host.shipped("jobs").glob("*.toml"))


def _place(file: Path | None) -> str:
    return str(file) if file else FLAGS


def _read(file: Path) -> Raw:
    if file.suffix.lower() in OTHER_MODELS:
        raise InputError(
            f"{file}: there is no chain for this format, only for {', '.join(FIRST_STEPS)} and a "
            "SavedModel's folder. Export it to ONNX, or start from the job torch-onnx or "
            "sklearn-onnx."
        )
    try:
        # Floats stay as they were typed, or `python = 3.10` would be 3.1.
        raw = tomllib.loads(read_text(file), parse_float=str)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = "" if file.suffix == ".toml" else f" To run a command: matrix run -- python {file}"
        raise InputError(f"{file} is not a TOML job file: {error}.{hint}") from None
    for stage in _validate(raw, str(file)).stages:
        if stage.uses is not None:
            steps.declaration(stage.uses, f'{file}, stage "{stage.name}"')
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
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    elif error["type"] == "missing":
        problem = "this key is required. Add it"
    elif error["type"] == "string_pattern_mismatch":
        problem = f"{error['input']!r:.80} will not do. {PATTERNS[error['ctx']['pattern']]}"
    else:
        problem = f"{error['input']!r:.80} will not do. {error['msg']}"
    raise InputError(f"{', '.join([place, *keys])}: {problem}{'' if problem[-1] in '.?' else '.'}")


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


def _memory(size: str | None) -> int | None:
    try:
        return None if size is None else TypeAdapter(Size).validate_python(size)
    except ValidationError:
        raise InputError(f'--memory "{size}": write a size of 16MB or more, such as 2GB.') from None


def _further(options: Options, reader: Reader) -> Iterator[str]:
    for entry in options.further or ():
        yield from reader.entry(entry, Path.cwd(), "--with")
    for name in options.further_files or ():
        yield from reader.file(Path(name), Path.cwd())
    for name in options.groups or ():
        yield from Project.at(Path.cwd()).group(name)
