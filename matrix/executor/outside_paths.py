"""Paths that a command names outside its working folder, and the copies that stand for them.

A copy is among the stage's files, and so in its key. The command keeps the path as it was typed.
"""

import re
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import PurePosixPath

from matrix.cache.files import File
from matrix.digest import digest

FOLDER = ".matrix-outside"
_BEFORE = r"(?:^|(?<=[\s=,:;|&<(\[{@]))(?<!>\s)"
_NO_URL = r"(?!//)"
PATHS = [
    re.compile(pattern)
    for pattern in (
        # The longest readings first, since a name may hold spaces or commas.
        r"\A()(.+)\Z",
        r"\A([\w.-]+=)(.+)\Z",
        rf"""{_BEFORE}(['"])([^'"\n]+)(?=\1)""",
        rf"""{_BEFORE}(['"]?){_NO_URL}([^\s'"=,:;|&<>()`$*?\[\]{{}}@]+)""",
        r"""(\A-[A-Za-z]|file://)(/[^\s'"]+)""",
    )
]


def substitute(text: str, replacement: Callable[[str], str | None]) -> str:
    """Replace each part of a word or script that may be a path, if `replacement` gives a new one.

    What a shell redirects its output to is no input, and is not offered.
    """
    for pattern in PATHS:
        text = pattern.sub(lambda match: match[1] + _replaced(match[2], replacement), text)
    return text


def name_of(path: str) -> str:
    """Where in the working folder the copy of this path goes. It tells nothing of the driver."""
    return folder_of(path) + PurePosixPath(path).name


def folder_of(path: str) -> str:
    """The folder around the copy of this path, which also holds a model's external data."""
    return f"{FOLDER}/{digest(path)[:8]}/"


def copy_of(file: File) -> str | None:
    """The folder that holds the copy to which this file belongs, if it belongs to one."""
    return file.path[: len(FOLDER) + 10] if file.path.startswith(f"{FOLDER}/") else None


def redirect(
    command: Iterable[str],
    variables: Mapping[str, str],
    copies: Container[str | None],
    folder: str = "",
) -> tuple[tuple[str, ...], dict[str, str]]:
    """The command and variables, naming these copies below `folder` in place of the originals."""

    def replacement(path: str) -> str | None:
        return folder + name_of(path) if folder_of(path) in copies else None

    words = tuple(substitute(word, replacement) for word in command)
    return words, {name: substitute(text, replacement) for name, text in variables.items()}


def paths_in(texts: Iterable[str]) -> list[str]:
    """Each part of these words or scripts that may be a path."""
    found: list[str] = []
    for text in texts:
        substitute(text, found.append)
    return list(dict.fromkeys(found))


def _replaced(path: str, replacement: Callable[[str], str | None]) -> str:
    new = replacement(path)
    return path if new is None else new + "/" * path.endswith("/")
