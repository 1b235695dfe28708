"""The outputs of attempts that passed, each under its attempt's uid."""

import os
import shutil
import stat
from pathlib import Path

from matrix.cache.layout import Cache


def is_kept(cache: Cache, uid: str) -> bool:
    return cache.use("artefacts", uid)


def keep(cache: Cache, uid: str, outputs: Path) -> list[str]:
    """Move the outputs into the cache. Returns the names of what was not safe to hand on."""
    if outputs.is_symlink() or not outputs.is_dir():
        outputs.unlink(missing_ok=True)
        outputs.mkdir()
    dropped = []
    outputs.chmod(0o755)
    for parent, folders, files in os.walk(outputs):
        for path in (Path(parent, name) for name in folders + files):
            mode = path.lstat().st_mode
            if stat.S_ISDIR(mode):
                path.chmod(0o755)
            elif stat.S_ISREG(mode):
                path.chmod(0o555 if mode & 0o100 else 0o444)
            elif not _links_within(path, outputs):
                path.unlink()
                dropped.append(str(path.relative_to(outputs)))
    outputs.touch()
    outputs.rename(cache.folder("artefacts") / uid)
    return dropped


def lend(cache: Cache, uid: str, folder: Path) -> None:
    """Show an artefact at `folder`, read-only and without copying its files."""
    shutil.copytree(cache.root / "artefacts" / uid, folder, symlinks=True, copy_function=os.link)
    for parent, _, _ in os.walk(folder):
        Path(parent).chmod(0o555)


def _links_within(path: Path, root: Path) -> bool:
    return (
        path.is_symlink()
        and not path.readlink().is_absolute()
        and Path(os.path.realpath(path)).is_relative_to(root)
    )
