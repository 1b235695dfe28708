"""Lets several commands share the flags that are the fields of `Options`."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Annotated, Any

import typer

from matrix.errors import InputError
from matrix.spec.options import Options

Target = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[JOB | MODEL | -- COMMAND...]", show_default=False, help="What to run."
    ),
]


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give Typer the fields of `Options` in place of the command's first parameter."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    shared = [field for field in fields(Options) if field.name not in ("job", "command")]

    @wraps(command)
    def wrapper(context: typer.Context, target: list[str] | None, **given: Any) -> None:
        if target and target[1:]:
            raise InputError(f'"{" ".join(target)}": give one job, or put -- before a command.')
        chosen = {field.name: given.pop(field.name) for field in shared}
        command(Options(job=target[0] if target else None, command=context.obj, **chosen), **given)

    parameters = [
        inspect.Parameter("context", keyword, annotation=typer.Context),
        inspect.Parameter("target", keyword, annotation=Target, default=None),
        *list(inspect.signature(command).parameters.values())[1:],
        *(inspect.Parameter(f.name, keyword, annotation=f.type, default=f.default) for f in shared),
    ]
    vars(wrapper)["__signature__"] = inspect.Signature(parameters)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
