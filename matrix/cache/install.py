"""Installs the packages of a lock into a new virtual environment."""

import shutil
from pathlib import Path

from matrix.cache import sources
from matrix.cache.interpreters import Interpreter
from matrix.cache.lock import Lock, is_url, pin
from matrix.cache.uv import Uv
from matrix.errors import InfrastructureError, Unresolvable


def install(uv: Uv, lock: Lock, python: Interpreter, image: str, folder: Path) -> None:
    """Make the environment in this folder, of the very files whose hashes the lock has."""
    from matrix.cache.proxy import Call

    uv.on_host("venv", "--no-project", "--python", python.executable, folder)
    wheels = [
        pin(name, sources.wheel(uv, version, python, image).as_uri())
        if sources.is_source(version)
        else _line(lock, name)
        for name, version in lock.packages.items()
        if name not in lock.from_source
    ]
    try:
        if wheels:
            with uv.cache.scratch() as scratch:
                uv.on_host(
                    *_install(uv, lock, folder, wheels, scratch),
                    *("--only-binary=:all:", "--link-mode=hardlink"),
                    call=Call(uv.pages, only=lock.hashes or {}),
                )
        if lock.from_source:
            _build_sdists(uv, lock, python, image, folder)
    except Unresolvable:
        _check_files(uv, lock)
        raise


def _build_sdists(uv: Uv, lock: Lock, python: Interpreter, image: str, folder: Path) -> None:
    """Into a prefix of their own, so that no `setup.py` can write to the shared wheels."""
    from matrix.cache.proxy import Call

    # A build may want another release of a package in the lock as its tool.
    sdists = {
        name: files for name, files in (lock.hashes or {}).items() if name in lock.from_source
    }
    with uv.cache.scratch() as scratch:
        built = scratch / "built"
        uv.in_sandbox(
            *_install(uv, lock, folder, [_line(lock, name) for name in lock.from_source], scratch),
            *(f"--prefix={built}", f"--exclude-newer={lock.as_of}"),
            *(f"--exclude-newer-package={name}=false" for name in lock.from_source),
            scratch=scratch,
            python=python,
            image=image,
            readable=[folder],
            call=Call(uv.pages, only=sdists),
        )
        shutil.copytree(built, folder, symlinks=True, dirs_exist_ok=True, copy_function=_move)


def _line(lock: Lock, name: str) -> str:
    hashes = (lock.hashes or {}).get(name, {}).values()
    return " ".join([pin(name, lock.packages[name]), *(f"--hash=sha256:{h}" for h in hashes)])


def _install(uv: Uv, lock: Lock, folder: Path, lines: list[str], scratch: Path) -> list[str]:
    (scratch / "locked.txt").write_text("\n".join(lines))
    urls = {n: v for n, v in lock.packages.items() if is_url(v) and n in (lock.hashes or {})}
    for url in urls.values():
        uv.pages.sha256(url, uv.cache)  # The proxy gives a login only to URLs that it knows.
    return [
        *("pip", "install", "--no-deps", f"--python={folder}/bin/python", *uv.platform),
        *(*uv.refresh, *(f"--refresh-package={name}" for name in urls)),
        f"--requirements={scratch / 'locked.txt'}",
    ]


def _check_files(uv: Uv, lock: Lock) -> None:
    """A lock was once resolved, so if its files are not there, the fault is the index's."""
    from matrix.cache.proxy import Call

    call, local = Call(uv.pages, only=lock.hashes or {}), {f.name for f in uv.indexes.local_files}
    for name, files in call.only.items():
        if not (is_url(lock.packages[name]) or local & files.keys() or call.files(name)):
            raise InfrastructureError(
                f"the index no longer has the {next(iter(files))} that was locked: "
                "it was deleted or uploaded again. Run the job again, to lock what is there now."
            )


def _move(source: str, target: str) -> None:
    """Replace, and never write through, a file that is a link into the cache."""
    Path(source).replace(target)
