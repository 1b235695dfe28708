"""All that is public in Python: `run`, `bisect`, `compare`, `plan` and the database's readers.

A run is the command line in a child process. So it works inside an event loop and beside a Ray of
the caller's, it sees the variables and files of that moment, and it leaves nothing behind.
"""

import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from tempfile import TemporaryFile
from typing import Any

import pandas as pd
import typer

from matrix import host
from matrix.cli.app import command as command_line
from matrix.db.frames import attempts, compared, findings, pivot, planned, results
from matrix.errors import InfrastructureError, InputError, MatrixError, suggestion
from matrix.log import LOGGER

__all__ = ["Run", "attempts", "bisect", "compare", "findings", "pivot", "plan", "results", "run"]

Job = str | os.PathLike[str] | None
Command = Sequence[str | os.PathLike[str]] | str | None
KEYWORDS = {"--axis": "axes", "--with": "packages", "-r": "requirements"}
"""The flags whose keywords are not their own names."""
NOT_KEYWORDS = ("--json", "--dry-run", "--help")


@dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    """A finished run. `results` and `findings` are as the functions of those names give them."""

    id: int
    exit_code: int
    executed: int
    reused: int
    notes: list[str]
    results: pd.DataFrame = field(repr=False)
    findings: pd.DataFrame = field(repr=False)
    comparisons: pd.DataFrame = field(repr=False)
    """After `compare`, a row for each cell and metric. Otherwise it is empty."""


def run(job: Job = None, *, command: Command = None, **flags: Any) -> Run:
    """Sweep a job, a model or a command, then search wherever neighbouring cells disagree.

    The keywords are the flags of `matrix run`, with `axes` for --axis, `packages` for --with and
    `requirements` for -r. Bad input raises `MatrixError`; a failing cell does not.
    """
    return _finished_run("run", job, command, flags)


def bisect(
    job: Job = None, *, good: Any = None, bad: Any, command: Command = None, **flags: Any
) -> Run:
    """Find the release, day or commit between a good end and a bad one.

    An end is a pin, several pins, or an environment file. The other keywords are as for `run`.
    With no answer, the exit code is 1 and the notes say why.
    """
    return _finished_run("bisect", job, command, {"good": good, "bad": bad, **flags})


def compare(job: Job = None, *, command: Command = None, **flags: Any) -> Run:
    """Compare each value of the axes with the first: time, memory, size and outputs.

    The keywords are as for `run`. The answer is in the run's `comparisons`.
    """
    return _finished_run("compare", job, command, flags)


def plan(job: Job = None, *, command: Command = None, **flags: Any) -> pd.DataFrame:
    """The cells that `run` would sweep: their target, and a column for each axis."""
    _, document = _call("run", ["--dry-run", *_arguments("run", job, command, flags)])
    return planned(document["cells"])


def _finished_run(verb: str, job: Job, command: Command, flags: dict[str, Any]) -> Run:
    flags["db"] = db = flags.get("db") and os.path.expanduser(flags["db"])  # noqa: PTH111
    code, document = _call(verb, _arguments(verb, job, command, flags))
    return Run(
        id=document["run"],
        exit_code=code,
        executed=document["executed"],
        reused=document["reused"],
        notes=document["notes"],
        results=results(db, document["run"]),
        findings=findings(db, document["run"]),
        comparisons=compared(document.get("comparisons", [])),
    )


def _arguments(verb: str, job: Job, command: Command, flags: Mapping[str, Any]) -> list[str]:
    """The command line, checked by the parser that will read it."""
    parser = command_line().commands[verb]
    known = {
        KEYWORDS.get(flag, flag.lstrip("-").replace("-", "_")): option
        for option in parser.params
        if (flag := option.opts[0]).startswith("-") and flag not in NOT_KEYWORDS
    }
    words = [] if job is None else [os.fspath(job)]
    for name, value in flags.items():
        if name not in known:
            raise InputError(f'{verb}: there is no keyword "{name}". {suggestion(name, known)}')
        words += _flag_words(name, known[name], value)
    try:
        parser.make_context(verb, [word for word in words if word != "--verbose"])
    except typer.BadParameter as error:
        raise InputError(error.format_message()) from None
    if isinstance(command, str):
        raise InputError(f"command: give a list of words, such as {command.split()}.")
    return [*words, "--", *map(str, command or ())]


def _flag_words(name: str, option: Any, value: Any) -> Iterator[str]:
    """A list repeats the flag, and a dict repeats it with NAME=VALUE."""
    flag = option.opts[0]
    if value is None:
        return
    if option.is_flag or option.count:
        if not isinstance(value, int):
            raise InputError(f"{name}: give True or False, not {value!r}.")
        yield from [flag] * value
        return
    if isinstance(value, Mapping):
        value = [f"{key}={_listed(item)}" for key, item in value.items()]
    if isinstance(value, list | tuple) and not option.multiple:
        raise InputError(f"{name}: give one value, not {value!r}.")
    if isinstance(value, float) and name == "python":
        raise InputError('python: give the version as text, since 3.10 would be read as "3.1".')
    for item in value if isinstance(value, list | tuple) else [value]:
        yield from (flag, str(item))


def _listed(values: object) -> str:
    return ",".join(map(str, values)) if isinstance(values, list | tuple | range) else str(values)


def _call(verb: str, arguments: Sequence[str]) -> tuple[int, dict[str, Any]]:
    """The exit code and the JSON of a command. What it says on the way goes to `sys.stderr`."""
    levels = (logging.INFO, logging.DEBUG) if "--verbose" not in arguments else ()
    verbose = ["--verbose" for level in levels if LOGGER.isEnabledFor(level)]
    command = [
        *host.DIE_WITH_PARENT,
        sys.executable,
        "-Pm",
        "matrix",
        verb,
        "--json",
        *verbose,
        *arguments,
    ]
    with (
        TemporaryFile() as stdout,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            errors="replace",
        ) as child,
    ):
        assert child.stderr, "it was started with a pipe"
        try:
            error = _relay(child.stderr, to_logger=bool(verbose))
        except KeyboardInterrupt:
            child.send_signal(signal.SIGINT)
            child.communicate()
            raise
        code = child.wait()
        stdout.seek(0)
        document = json.loads(stdout.read() or "{}")
    if code == 130:
        raise KeyboardInterrupt
    if not (document.get("run") or "estimate" in document):
        kind: type[MatrixError] = InputError if code == 2 else InfrastructureError
        raise kind(error or f"matrix {verb} ended with exit code {code}.")
    return code, document


def _relay(lines: Iterable[str], *, to_logger: bool) -> str:
    """Pass the command's stderr on, but for its closing error, which is returned."""
    error: list[str] = []
    for line in lines:
        label, _, text = line.partition(": ")
        if error or label == "error":
            error.append(line if error else text)
        elif to_logger and label in ("info", "debug"):
            LOGGER.log(logging.INFO if label == "info" else logging.DEBUG, "%s", text.rstrip())
        else:
            sys.stderr.write(line)
    return "".join(error).strip()
