"""A list of what an environment holds, as pip, uv or conda wrote it, read into requirements."""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from matrix import host
from matrix.cache.layout import Cache
from matrix.cache.lock import Indexes
from matrix.errors import InputError
from matrix.spec.requirements import Reader, read_text

UV_LOCK = re.compile(r"^\[\[package\]\]", re.MULTILINE)
PYLOCK = re.compile(r"^lock-version\s*=", re.MULTILINE)
PIP_LIST = re.compile(r"^Package\s+Version.*\n[- ]+$", re.MULTILINE)
PIP_ROW = re.compile(r"^([\w.-]+)[ \t]+(\d\S*)(?:[ \t]+(.*))?$", re.MULTILINE)
CONDA = re.compile(
    r"^# packages in environment|^# Name\s+Version|^dependencies:|^[\w.-]+=\d[^=\s]*=\w+$",
    re.MULTILINE,
)
CONDA_ROW = re.compile(
    r"^[ \t-]*(?:[\w-]+::)?([\w.-]+)(?:[ \t]+|==?)(\d[^=\s]*)(?:(?:[ \t]+|=)(\S+))?", re.MULTILINE
)


@dataclass(frozen=True)
class Freeze:
    name: str
    requirements: tuple[str, ...]
    is_conda: bool = False
    python: str | None = None
    """The minor version, where the list gives it."""
    binaries: tuple[str, ...] = ()
    """What a conda list holds besides Python packages."""


def read_freeze(name: str, reader: Reader) -> Freeze:
    """The format is told by the contents, since two files cannot both be called uv.lock."""
    path = Path(name)
    text = "\n".join(line.rstrip() for line in read_text(path, errors="replace").splitlines())
    if CONDA.search(text):
        return _conda_list(name, text, reader)
    if UV_LOCK.search(text):
        text = _uv_lock(path, text, reader)
    elif PYLOCK.search(text):
        text = "\n".join(_pylock(path, text, reader))
    elif header := PIP_LIST.search(text):
        text = _pip_list(text[header.end() :], "Editable" in header[0])
    return _freeze(name, text, reader)


def _freeze(name: str, text: str, reader: Reader, **more: Any) -> Freeze:
    if not (lines := reader.text(text, Path(name), Path.cwd())):
        raise InputError(f"{name} lists no packages. Write it again, in the environment meant.")
    return Freeze(name, tuple(dict.fromkeys(lines)), **more)


def _pip_list(rows: str, has_projects: bool) -> str:
    return "\n".join(
        f"-e {project}" if has_projects and project.startswith("/") else f"{name}=={version}"
        for name, version, project in PIP_ROW.findall(rows)
    )


def _conda_list(name: str, text: str, reader: Reader) -> Freeze:
    """A build string tells a Python package from a library, which may have a namesake on PyPI."""
    pins, binaries, python = [], [], None
    for package, version, build in CONDA_ROW.findall(text):
        if package == "python":
            python = ".".join(version.split(".")[:2])
        elif "py" in (build or "py"):
            pins.append(f"{package}=={version.replace('_', '.')}")
        else:
            binaries.append(package)
    return _freeze(
        name, "\n".join(pins), reader, is_conda=True, python=python, binaries=tuple(binaries)
    )


def _uv_lock(path: Path, text: str, reader: Reader) -> str:
    """What `uv sync` would install. Only uv knows which markers lead to each package."""
    with Cache.default().scratch() as scratch:
        (scratch / "uv.lock").write_text(text)
        done = host.call(
            [
                *(find_uv_bin(), "export", "--frozen", "--offline", "--no-config", "--no-cache"),
                *("--preview-features=frozen-lockfile", "--no-hashes", f"--directory={scratch}"),
            ],
            variables={"NO_COLOR": "1"},
        )
    if done.returncode:
        said = host.redact(done.stderr.strip().replace(f"{scratch}/", ""))
        raise InputError(f"{path} is no uv.lock that uv can read. Give a freeze file.\n{said}")
    for package in tomllib.loads(text)["package"]:
        _note_origin(reader, package["name"], package["source"].get("registry"))
    return done.stdout


def _pylock(path: Path, text: str, reader: Reader) -> Iterator[str]:
    from packaging.pylock import Pylock, PylockValidationError

    try:
        lock = Pylock.from_dict(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, PylockValidationError) as error:
        raise InputError(f"{path} is no valid pylock.toml: {error}.") from None
    chosen = {"extras": frozenset(), "dependency_groups": frozenset(lock.default_groups or ())}
    for package in lock.packages:
        marker = f" ; {package.marker}" if package.marker else ""
        if package.marker and any(name in marker for name in chosen):
            if not package.marker.evaluate(chosen, context="lock_file"):
                continue
            marker = ""
        _note_origin(reader, package.name, package.index)
        if vcs := package.vcs:
            inner = f"#subdirectory={vcs.subdirectory}" if vcs.subdirectory else ""
            yield f"{package.name} @ {vcs.type}+{vcs.url}@{vcs.commit_id}{inner}{marker}"
        elif package.archive and package.archive.url:
            yield f"{package.name} @ {package.archive.url}{marker}"
        elif local := package.directory or package.archive:
            yield f"{Path(local.path or '').absolute()}{marker}"
        else:
            yield f"{package.name}{f'=={package.version}' if package.version else ''}{marker}"


def _note_origin(reader: Reader, package: str, index: str | None) -> None:
    url = (index or "").rstrip("/")
    is_known = any(package in packages for packages in reader.origins.values())
    if url.startswith("http") and url != Indexes.default and not is_known:
        reader.origins.setdefault(host.redact(url), set()).add(package)
