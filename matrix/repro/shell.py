"""A shell, or any command, where a stage ran: its sandbox, environment, files and inputs."""

import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from matrix import host
from matrix.formatting import describe
from matrix.repro.case import Side
from matrix.repro.replay import Replay
from matrix.sandbox.launch import Launch

SHELL = ("sh", "-c", "command -v bash >/dev/null && exec bash --norc; exec sh")


def shell(replay: Replay, side: Side, stage: str | None, command: Sequence[str]) -> int:
    """Run a command, or else a shell, where a stage ran. Returns its exit code."""
    cell, stage = side.cell, stage or side.stage
    task = side.task(stage)
    attempts = [side.attempts[name] for name in (*side.tasks, stage) if name in side.attempts]
    lineage = replay.artefacts(task.upstream, attempts)
    replay.notice(f"Cell {cell['cell']}, stage {stage}: {describe(cell['axes'])}")
    replay.notice(f"Its command: {shlex.join(task.spec.command)}")
    with replay.opened(task) as installer, replay.cache.scratch() as scratch:
        launch = replay.launch(installer, task, lineage, scratch)
        if not command and _is_terminal():
            launch = _for_typing(launch, stage)
        launch = replace(launch, command=tuple(command or SHELL))
        with installer.sandbox.interactive(launch, tty=_is_terminal()) as (words, variables):
            return _wait(words, variables)


def _is_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def _for_typing(launch: Launch, stage: str) -> Launch:
    """Add a prompt, and put the stage's command one press of the up arrow away."""
    history = launch.scratch / "history"
    history.write_text(shlex.join(launch.command) + "\n")
    term = host.VARIABLES.get("TERM", "xterm")
    interactive = {"PS1": f"({stage}) $ ", "TERM": term, "HISTFILE": str(history)}
    return replace(launch, variables={**interactive, **launch.variables})


def _wait(command: Sequence[str], variables: Mapping[str, str]) -> int:
    if _is_terminal():
        # Ctrl-C reaches the command too, and is its own to handle.
        signal.signal(signal.SIGINT, lambda *_: None)
    code = subprocess.call(command, env=variables)
    return 128 - code if code < 0 else code
