"""Lets several commands share the flags that are the fields of `Options`."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import fields, replace
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from matrix.config.options import Options
from matrix.errors import InputError

Command = Callable[..., None]


def with_options(command: Command) -> Command:
    """Give Typer the fields of `Options` in place of the command's first parameter."""
    return with_one_job(without=())(command)


def with_one_job(*, without: Collection[str]) -> Callable[[Command], Command]:
    """`with_options` for a command to which some of the flags mean nothing."""

    def one(options: Options, jobs: list[str]) -> Options:
        if jobs[1:]:
            raise InputError(f'"{" ".join(jobs)}": give one job, or put -- before a command.')
        return replace(options, job=jobs[0] if jobs else None)

    usage = "[JOB | MODEL | -- COMMAND...]"
    return lambda command: _with_flags(command, usage, one, without=without)


def with_jobs(*, without: Collection[str]) -> Callable[[Command], Command]:
    """`with_options` for a command of several jobs, which gets the `Options` of each."""

    def each(options: Options, jobs: list[str]) -> list[Options]:
        return [replace(options, job=job) for job in dict.fromkeys(jobs)] or [options]

    return lambda command: _with_flags(command, "[JOB... | -- COMMAND...]", each, without=without)


def typed_flags(context: typer.Context, *, without: Collection[str]) -> list[str]:
    """The flags of the command line, as words for another command."""
    words = []
    for flag in context.command.params:
        source = context.get_parameter_source(flag.name or "")
        if source and source.name == "COMMANDLINE" and flag.name not in (*without, "target"):
            given = context.params[flag.name or ""]
            for value in given if isinstance(given, list | tuple) else [given]:
                words += [flag.opts[0]] if value is True else [flag.opts[0], str(value)]
    return words


def _jobs(incomplete: str) -> list[str]:
    """Complete a job's name, and files too: a shell offers those only where this offers nothing."""
    from matrix.host import shipped

    names = [job.stem for job in shipped("jobs").glob("*.toml") if job.stem.startswith(incomplete)]
    return sorted([*names, *(path.name for path in Path().glob("[!.]*"))]) if names else []


def _with_flags(
    command: Command,
    usage: str,
    choose: Callable[[Options, list[str]], object],
    *,
    without: Collection[str],
) -> Command:
    keyword = inspect.Parameter.KEYWORD_ONLY
    shared = [field for field in fields(Options) if field.name not in ("job", "command", *without)]
    own = dict(list(inspect.signature(command).parameters.items())[1:])

    @wraps(command)
    def wrapper(context: typer.Context, target: list[str] | None, **given: Any) -> None:
        options = Options(command=context.obj, **{f.name: given.pop(f.name) for f in shared})
        if "context" in own:
            given["context"] = context
        command(choose(options, target or []), **given)

    argument = typer.Argument(
        metavar=usage, show_default=False, help="What to run.", autocompletion=_jobs
    )
    target = Annotated[list[str] | None, argument]
    parameters = [
        inspect.Parameter("context", keyword, annotation=typer.Context),
        inspect.Parameter("target", keyword, annotation=target, default=None),
        *(parameter for name, parameter in own.items() if name != "context"),
        *(inspect.Parameter(f.name, keyword, annotation=f.type, default=f.default) for f in shared),
    ]
    vars(wrapper)["__signature__"] = inspect.Signature(parameters)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
