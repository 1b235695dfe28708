"""Where a command writes: never over a user's files, and unseen by the stages of later runs."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from matrix.cache import written
from matrix.cache.directory import Cache
from matrix.errors import InputError


@contextmanager
def new_folder(cache: Cache, path: Path) -> Iterator[Path]:
    """Give an empty folder to fill. If filling it fails, nothing is left."""
    existed = path.exists()
    with _explaining_errors(path):
        if existed and not (path.is_dir() and next(path.iterdir(), None) is None):
            raise _taken(path)
        path.mkdir(parents=True, exist_ok=True)
    try:
        yield path
    except BaseException:
        for part in list(path.iterdir()) if existed else [path]:
            shutil.rmtree(part) if part.is_dir() else part.unlink()
        raise
    written.remember(cache, [path])


def check_free(cache: Cache, path: Path) -> None:
    """Raise unless the path is writable, and either free or a file that matrix wrote."""
    with _explaining_errors(path):
        if path.exists() and not (path.is_file() and written.is_remembered(cache, path.resolve())):
            raise _taken(path)
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        TemporaryFile(dir=folder).close()


def new_file(cache: Cache, path: Path, text: str) -> None:
    """Write a text file, but never over one of the user's."""
    check_free(cache, path)
    with _explaining_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    written.remember(cache, [path])


def copy_for_user(source: str | Path, target: str | Path) -> None:
    """Copy a file out of the cache, where it is read-only and may be linked to."""
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    Path(target).chmod(0o755 if Path(source).stat().st_mode & 0o100 else 0o644)


def _taken(path: Path) -> InputError:
    return InputError(f"{path} exists, and matrix overwrites nothing. Give another --output.")


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"{path} cannot be written: {error.strerror}. Give another --output."
        raise InputError(message) from None
