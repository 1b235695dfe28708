"""Installs the packages of a lock into a new virtual environment."""

import shutil
from pathlib import Path

from matrix.cache import sources
from matrix.cache.interpreters import Interpreter
from matrix.cache.lock import Lock, pin
from matrix.cache.uv import Uv
from matrix.errors import Unresolvable


def install(uv: Uv, lock: Lock, python: Interpreter, image: str, folder: Path) -> None:
    uv.on_host("venv", "--no-project", "--python", python.executable, folder)
    wheels = [
        pin(name, sources.wheel(uv, version, python, image).as_uri())
        if sources.is_source(version)
        else pin(name, version)
        for name, version in lock.packages.items()
        if name not in lock.from_source
    ]
    if wheels:
        uv.on_host(
            *_install(uv, folder), "--only-binary=:all:", "--link-mode=hardlink", "--", *wheels
        )
    if lock.from_source:
        _build_sdists(uv, lock, python, image, folder)


def _build_sdists(uv: Uv, lock: Lock, python: Interpreter, image: str, folder: Path) -> None:
    """Into a prefix of their own, so that no `setup.py` can write to the shared wheels."""
    undated = {*lock.from_source, *uv.dateless}
    with uv.cache.scratch() as scratch:
        built = scratch / "built"
        try:
            uv.in_sandbox(
                *(*_install(uv, folder), f"--prefix={built}", f"--exclude-newer={lock.as_of}"),
                *(f"--exclude-newer-package={name}=false" for name in undated),
                *(pin(name, lock.packages[name]) for name in lock.from_source),
                scratch=scratch,
                python=python,
                image=image,
                readable=[folder],
            )
        except Unresolvable:
            if uv.dateless <= undated:
                raise
            _build_sdists(uv, lock, python, image, folder)  # A build tool has no upload times.
        else:
            shutil.copytree(built, folder, symlinks=True, dirs_exist_ok=True, copy_function=_move)


def _install(uv: Uv, folder: Path) -> list[str]:
    python = f"--python={folder}/bin/python"
    return ["pip", "install", "--no-deps", python, *uv.platform, *uv.refresh]


def _move(source: str, target: str) -> None:
    """Replace, and never write through, a file that is a link into the cache."""
    Path(source).replace(target)
