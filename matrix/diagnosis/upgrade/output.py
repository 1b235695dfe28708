"""Writes an upgraded set as a requirements file or a pylock.toml, and never over a user's file."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.version import Version

from matrix.cache import git, written
from matrix.db.read import Row
from matrix.diagnosis.upgrade.conda import conda_export, environment_yml, requirement_of
from matrix.diagnosis.upgrade.subject import Subject
from matrix.envs.lock import Lock, applies, is_url, pin
from matrix.errors import InputError
from matrix.host import redact
from matrix.report.upgrade import held_reason
from matrix.runner.setup import Setup

HEADER = "# Written by matrix upgrade."
YAML = (".yml", ".yaml")


def output_paths(output: Path, subject: Subject) -> dict[str, Path]:
    """The file for each stage. Raises if one is the user's own, or has no place to go."""
    stages = list(subject.job.stages)
    if output.is_dir() or (stages[1:] and not output.suffix):
        names = ("requirements-{}.txt", "environment-{}.yml")
        paths = {stage: output / names[subject.has_conda(stage)].format(stage) for stage in stages}
    elif stages[1:]:
        paths = {stage: output.with_suffix(f".{stage}{output.suffix}") for stage in stages}
    else:
        paths = {stages[0]: output}
    has_conda = any(map(subject.has_conda, stages))
    if has_conda and output.suffix in (".lock", ".json", ".toml"):
        raise InputError(f"--output {output}: for conda's packages, give a name such as new.yml.")
    if (
        output.suffix in (".lock", ".json", *YAML * (not has_conda))
        or output.name == "pyproject.toml"
    ):
        raise InputError(
            f"--output {output}: give a requirements file such as new.txt, or pylock.toml."
        )
    sources = {Path(one.name).resolve() for one in subject.lists}
    for path in paths.values():
        if path.resolve() in sources or not _is_free(path):
            raise InputError(
                f"--output: {path} is your own file, and is never changed. Give another name."
            )
        folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"--output: {folder} is no folder that can be written. Give another.")
    return paths


def _is_free(path: Path) -> bool:
    if not os.access(path, os.F_OK):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(HEADER)) in (b"", HEADER.encode())


@dataclass(frozen=True)
class LockWriter:
    """Writes the locks of an answer."""

    subject: Subject
    setup: Setup

    def write(self, path: Path, lock: Lock, answer: Row) -> None:
        """Write one stage's lock. A name that ends in `.toml` gets the format of pylock.toml."""
        header = f"{HEADER} This set passed on Python {answer['python']}, on Linux x86-64."
        # pip would take a backslash at the end of a comment for a line that goes on.
        reasons = {row["package"]: held_reason(row).rstrip("\\ ") for row in answer["held"]}
        if path.suffix == ".toml":
            lines = self._pylock(lock, answer["python"], path)
        else:
            lines = self._requirements(lock, answer["python"], reasons)
        if path.suffix in YAML:
            lines = environment_yml(lock, self.setup.job.indexes, reasons, list(lines))
        elif lock.has_conda:  # As `conda list --export` has it, with PyPI's marked as such.
            wheels = (re.sub(r"^([\w.-]+)==(\S+)", r"\1=\2=pypi_0", line) for line in lines)
            lines = chain(["# platform: linux-64"], conda_export(lock, reasons), wheels)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(redact("\n".join([header, *lines, ""])), "utf-8")
        written.remember(self.setup.cache, [path])

    def _requirements(self, lock: Lock, python: str, reasons: Mapping[str, str]) -> Iterator[str]:
        yield from self.subject.index_options
        for name, version in lock.pypi_packages.items():
            if local := self._local(version):
                inside = local.is_relative_to(Path.cwd())
                yield (
                    f"./{local.relative_to(Path.cwd())}".removesuffix("/.")
                    if inside
                    else local.as_uri()
                )
            else:
                yield pin(name, version) + (f"  # {reasons[name]}" if name in reasons else "")
        if others := [
            line for line in self.subject.listed if not applies(requirement_of(line), python)
        ]:
            yield "# For other systems or Pythons. These were not tested, and are as they were."
            yield from others

    def _pylock(self, lock: Lock, python: str, path: Path) -> Iterator[str]:
        yield 'lock-version = "1.0"'
        yield 'created-by = "matrix"'
        yield f'requires-python = "=={".".join(python.split(".")[:2])}.*"'
        for name, version in lock.packages.items():
            yield from ("", "[[packages]]", f"name = {_toml(name)}")
            for key, value in self._source(name, version, lock, path.absolute().parent).items():
                yield f"{key} = {_toml(value)}"

    def _source(self, name: str, version: str, lock: Lock, folder: Path) -> dict[str, object]:
        hashes = (lock.hashes or {}).get(name, {})
        if local := self._local(version):
            place: dict[str, object] = {"path": os.path.relpath(local, folder)}
            if local.is_dir():
                return {"directory": place}
            return {
                "archive": place
                | {"hashes": {"sha256": hashlib.sha256(local.read_bytes()).hexdigest()}}
            }
        if match := git.GIT_URL.fullmatch(version):
            vcs = {"type": "git", "url": match["url"], "commit-id": match["revision"]}
            inner = (match["fragment"] or "").partition("subdirectory=")[2].partition("&")[0]
            return {"vcs": vcs | ({"subdirectory": inner} if inner else {})}
        if is_url(version):
            return {"archive": {"url": version, "hashes": {"sha256": hashes[""]}}}
        files = [
            {
                "name": file.filename,
                "url" if "://" in file.url else "path": file.url,
                "hashes": {"sha256": hashes[file.filename]},
            }
            for file in self.setup.index.releases(name)[Version(version)].files
            if file.filename in hashes
        ]
        return {"version": version} | (
            {"sdist": files[0]} if name in lock.from_source else {"wheels": files}
        )

    def _local(self, version: str) -> Path | None:
        """The user's folder or wheel that a lock's URL stands for."""
        for given, fixed in self.setup.layouts.fixed_lines.items():
            url = requirement_of(given).url or ""
            if url.startswith("file:") and requirement_of(fixed).url == version:
                return Path(unquote(urlsplit(url).path))
        return None


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{key} = {_toml(inner)}" for key, inner in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)
