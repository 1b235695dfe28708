"""The driver's view of the built-in steps: their declarations, options and source files."""

import importlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

import matrix.steps
from matrix.config.job import Scalar
from matrix.errors import InputError, suggestion
from matrix.steps._step import Option, Step

FOLDER = Path(matrix.steps.__file__).parent
PACKAGE = "_matrix_steps"
"""What the steps' package is called inside a stage, where a user's `matrix` may be installed."""


def declaration(name: str, place: str = "") -> Step:
    if name not in names():
        raise InputError(f'{place}: there is no step "{name}". {suggestion(name, names())}')
    step: Step = importlib.import_module(f"matrix.steps.{module(name)}").STEP
    return step


def module(name: str) -> str:
    return name.replace("-", "_")


def sources(name: str) -> dict[str, Path]:
    paths = [FOLDER / f"{module(name)}.py", *FOLDER.glob("_*.py")]
    return {f"{PACKAGE}/{path.name}": path for path in paths}


def complete(name: str, given: Mapping[str, Scalar], place: str) -> dict[str, Scalar | None]:
    """Every option of the step, in its declared type."""
    declared = declaration(name).options
    for key in given:
        if key not in declared:
            raise InputError(f'{place}: {name} has no option "{key}". {suggestion(key, declared)}')
    return {
        key: _value(option, given.get(key), f'{place}, option "{key}"')
        for key, option in declared.items()
    }


def _value(option: Option, given: Scalar | None, place: str) -> Scalar | None:
    if given is None or given == "":
        if option.required:
            raise InputError(f'{place}: it is required. Give it under "with", or with --set.')
        default: Scalar | None = option.default
        return default
    if option.choices and given not in option.choices:
        raise InputError(
            f'{place}: "{given}" is not known. {suggestion(str(given), option.choices)}'
        )
    if option.kind in (str, Path):
        return str(given)
    try:
        value: Scalar = _adapter(option.kind).validate_python(given)
    except ValidationError:
        raise InputError(f'{place}: "{given}" is not of type {option.kind.__name__}.') from None
    return value


@cache
def _adapter(kind: type) -> TypeAdapter[Scalar]:
    return TypeAdapter(kind)


@cache
def names() -> list[str]:
    return sorted(path.stem.replace("_", "-") for path in FOLDER.glob("[a-z]*.py"))
