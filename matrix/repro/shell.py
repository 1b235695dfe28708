"""A shell, or any command, where a stage ran: its sandbox, environment, files and inputs."""

import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from matrix import host
from matrix.errors import InfrastructureError
from matrix.formatting import describe
from matrix.repro.case import Side
from matrix.repro.replay import Replay
from matrix.sandbox.docker import DockerSandbox
from matrix.sandbox.launch import SUPERVISOR, Launch
from matrix.sandbox.process import SYSTEM_PATH, ProcessSandbox

SHELL = ("sh", "-c", "command -v bash >/dev/null && exec bash --norc; exec sh")
ATTACH = ("docker", "start", "--attach", "--interactive")


def shell(replay: Replay, side: Side, stage: str | None, command: Sequence[str]) -> int:
    """Returns the exit code of the command, or with none that of the shell."""
    cell, stage = side.cell, stage or side.stage
    task = side.task(stage)
    attempts = [side.attempts[name] for name in (*side.tasks, stage) if name in side.attempts]
    lineage = replay.artefacts(task.upstream, attempts)
    replay.notice(f"Cell {cell['cell']}, stage {stage}: {describe(cell['axes'])}")
    replay.notice(f"Its command: {shlex.join(task.spec.command)}")
    with replay.opened(task) as uv, replay.cache.scratch() as scratch:
        launch = replay.launch(uv, task, lineage, scratch)
        if not command and _is_terminal():
            launch = _for_typing(launch, stage)
        launch = replace(launch, command=tuple(command or SHELL))
        if isinstance(uv.sandbox, DockerSandbox):
            return _in_container(uv.sandbox, launch)
        assert isinstance(uv.sandbox, ProcessSandbox), "there are two kinds"
        return _as_process(uv.sandbox, launch)


def _is_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def _for_typing(launch: Launch, stage: str) -> Launch:
    """With a prompt, and the stage's command one press of the up arrow away."""
    history = launch.scratch / "history"
    history.write_text(shlex.join(launch.command) + "\n")
    term = host.VARIABLES.get("TERM", "xterm")
    comforts = {"PS1": f"({stage}) $ ", "TERM": term, "HISTFILE": str(history)}
    return replace(launch, variables={**comforts, **launch.variables})


def _in_container(sandbox: DockerSandbox, launch: Launch) -> int:
    # The SDK cannot hand a container the terminal, with its raw mode and its changes of size.
    if not shutil.which("docker"):
        raise InfrastructureError("there is no `docker` command. Install it, or --sandbox process.")
    with sandbox.container(launch, "--enter", stdin_open=True, tty=_is_terminal()) as container:
        return _wait([*ATTACH, container], host.VARIABLES)


def _as_process(sandbox: ProcessSandbox, launch: Launch) -> int:
    brief = launch.brief(liveness_file=sandbox.liveness_file, contained=False)
    command = [sys.executable, "-I", "-S", str(SUPERVISOR), str(brief), "--enter"]
    return _wait(command, {"PATH": SYSTEM_PATH})


def _wait(command: Sequence[str], variables: Mapping[str, str]) -> int:
    if _is_terminal():
        # Ctrl-C reaches the command too, and is its own to handle.
        signal.signal(signal.SIGINT, lambda *_: None)
    code = subprocess.call(command, env=variables)
    return 128 - code if code < 0 else code
