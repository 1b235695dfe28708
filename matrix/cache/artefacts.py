"""The outputs of attempts that passed, each under its attempt's uid."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from matrix.cache import manifests
from matrix.cache.directory import Cache, CacheDamaged, remove


def is_kept(cache: Cache, uid: str) -> bool:
    """Whether the outputs are there and intact. If so, they stay until this process ends."""
    return cache.use("artefacts", uid) and is_intact(cache, uid)


def is_intact(cache: Cache, uid: str) -> bool:
    """Whether the outputs are as the stage left them. Damaged ones are removed."""
    folder, manifest = cache.root / "artefacts" / uid, cache.manifest("artefacts", uid)
    # Empty outputs have no manifest, nor have those of earlier releases.
    if manifest.exists() and manifests.changes(manifest, folder):
        with suppress(FileNotFoundError):
            remove(folder.rename(cache.scratch_path()))
        return False
    return folder.exists()


def keep(cache: Cache, uid: str, outputs: Path) -> list[str]:
    """Move a stage's outputs into the cache. Returns the names of those dropped as unsafe."""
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
    move_in(cache, uid, outputs)
    return dropped


def move_in(cache: Cache, uid: str, folder: Path) -> None:
    """Make a finished folder the artefact of this attempt, once it is on disk."""
    if any(folder.iterdir()):
        manifests.write(cache.manifest("artefacts", uid), folder)
    folder.touch()
    folder.rename(cache.folder("artefacts") / uid)


def lay_out(cache: Cache, uid: str, folder: Path, *, link: bool = True) -> None:
    """Put an artefact's files at `folder`, read-only. With `link`, large ones are not copied."""

    def link_or_copy(source: str, target: str) -> None:
        is_shared = link and Path(source).stat().st_size >= manifests.LARGE
        (os.link if is_shared else shutil.copy2)(source, target)

    try:
        shutil.copytree(
            cache.root / "artefacts" / uid, folder, symlinks=True, copy_function=link_or_copy
        )
    finally:
        if not is_intact(cache, uid):
            raise CacheDamaged("the output of an earlier stage is damaged or gone.")
    for parent, _, _ in os.walk(folder):
        Path(parent).chmod(0o555)


def _links_within(path: Path, root: Path) -> bool:
    return (
        path.is_symlink()
        and not path.readlink().is_absolute()
        and Path(os.path.realpath(path)).is_relative_to(root)
    )
