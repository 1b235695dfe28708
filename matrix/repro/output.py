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
    """An empty folder to fill. If filling it fails, nothing is left."""
    existed = path.exists()
    try:
        if existed and not (path.is_dir() and next(path.iterdir(), None) is None):
            raise _taken(path)
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from None
    try:
        yield path
    except BaseException:
        for part in list(path.iterdir()) if existed else [path]:
            shutil.rmtree(part) if part.is_dir() else part.unlink()
        raise
    written.remember(cache, [path])


def check_free(cache: Cache, path: Path) -> None:
    """A file may be written where there is none, or over matrix's own."""
    try:
        if path.exists() and not (path.is_file() and written.is_remembered(cache, path.resolve())):
            raise _taken(path)
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _unwritable(path, error) from None


def new_file(cache: Cache, path: Path, text: str) -> None:
    check_free(cache, path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise _unwritable(path, error) from None
    written.remember(cache, [path])


def copy_for_user(source: str | Path, target: str | Path) -> None:
    """Copy a file out of the cache, where it is read-only and may be linked to."""
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    Path(target).chmod(0o755 if Path(source).stat().st_mode & 0o100 else 0o644)


def _taken(path: Path) -> InputError:
    return InputError(f"{path} exists, and matrix overwrites nothing. Give another --output.")


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path} cannot be written: {error.strerror}. Give another --output.")
