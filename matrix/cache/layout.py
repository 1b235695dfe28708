"""Where things are in the cache, and how an entry is made exactly once."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock
from platformdirs import user_cache_path

from matrix import host


@dataclass(frozen=True)
class Cache:
    root: Path

    @classmethod
    def default(cls) -> Self:
        chosen = host.VARIABLES.get("MATRIX_CACHE")
        return cls((Path(chosen).expanduser() if chosen else user_cache_path("matrix")).resolve())

    def folder(self, kind: str) -> Path:
        path = self.root / kind
        path.mkdir(parents=True, exist_ok=True)
        return path

    def once(self, kind: str, name: str, make: Callable[[Path], object]) -> Path:
        """The entry, made by `make` unless a thread or process has already finished it.

        It is made in place, because interpreters and environments cannot be moved. A marker
        beside it says that it is whole; what a killed maker left is thrown away.
        """
        path = self.folder(kind) / name
        if not self.has(kind, name):
            with FileLock(f"{path}.lock"):
                if not self.has(kind, name):
                    Path(f"{path}.whole").unlink(missing_ok=True)
                    shutil.rmtree(path, ignore_errors=True)
                    make(path)
                    Path(f"{path}.whole").touch()
        return path

    def has(self, kind: str, name: str) -> bool:
        return (self.root / kind / f"{name}.whole").exists() and (self.root / kind / name).exists()

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder from which the cache's files can be hard-linked."""
        parent = self.folder("scratch")
        with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
            yield Path(folder)
