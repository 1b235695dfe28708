"""What can go wrong. The command line catches the root, prints it and exits with its code."""

import platform
import sys
from collections.abc import Iterable
from difflib import get_close_matches


class MatrixError(Exception):
    """The root of our errors. Its message gives the place, the value and the way out."""

    exit_code = 2


class InputError(MatrixError):
    """The user's job, flags or files are wrong."""


class InfrastructureError(MatrixError):
    """The index, the engine, the disk or a node failed. It says nothing about the versions."""

    exit_code = 3
    is_retryable = True
    """Whether to try again."""


class Unplaceable(InfrastructureError):
    """No node has what a stage needs, so trying again will not help."""

    is_retryable = False


class NodesGone(InfrastructureError):
    """The nodes that had what a stage needs have died."""

    is_retryable = False


class InputsLost(InfrastructureError):
    """No node has an earlier stage's outputs any more, so that stage must run again."""

    is_retryable = False


class BuildTimeout(InfrastructureError):
    """A package's build ran into its time limit."""

    is_retryable = False


class NotStored(InfrastructureError):
    """A run without a network needs something that its bundle or the cache lacks."""

    is_retryable = False


class Unresolvable(MatrixError):
    """An environment cannot be resolved or built. If `lasting`, a later run would find the same."""

    def __init__(self, reason: str, *, lasting: bool = False) -> None:
        super().__init__(reason)
        self.lasting = lasting


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else all of them."""
    choices = sorted(known)
    if close := get_close_matches(word, choices, n=1, cutoff=0.75):
        return f'Did you mean "{close[0]}"?'
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."


def require_linux() -> None:
    """Raise, with the ways out, unless this is Linux on x86-64."""
    names = {"win32": "Windows", "darwin": "macOS", "linux": "Linux"}
    system, machine = names.get(sys.platform, sys.platform), platform.machine()
    if (system, machine) == ("Linux", "x86_64"):
        return
    ways = [
        # WSL 2 has the processor's own architecture.
        *["WSL 2 (wsl --install)"] * ((system, machine) == ("Windows", "AMD64")),
        "a Linux container (docker run --platform linux/amd64)",
        "a Linux x86-64 machine, from which --address can also reach a cluster",
    ]
    raise MatrixError(
        f"matrix needs Linux x86-64, and this is {system} on {machine}. Install it in one of these:"
        + "".join(f"\n  {way}" for way in ways)
    )
