"""Readers of the locks of uv, Poetry, PDM and Pipenv, and of pylock.toml."""

import json
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from packaging.markers import default_environment
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from uv import find_uv_bin

from matrix import host
from matrix.cache.directory import Cache
from matrix.config.formats.file import (
    MINORS,
    PYPI,
    EnvironmentFile,
    Table,
    all_of,
    any_of,
    can_apply,
    file_name,
    pythons_for,
    vcs_url,
)
from matrix.config.requirements import expand_variables, is_archive
from matrix.envs.lock import pinned_version
from matrix.errors import InputError

UV_REVISION = 5
"""The first lock revision that uv exports without its project: it has the default groups."""
ALWAYS, NEVER = 'os_name != ""', 'os_name == ""'
GROUP_TEST = re.compile(r"""["']([^"']*)["'] (not in|in) (extras|dependency_groups)""")
Edges = Mapping[str, list[tuple[str, str]]]
"""For each package, those that need it, each with the marker under which it does."""


def read_uv_lock(file: EnvironmentFile) -> Iterator[str]:
    """What `uv sync` would install. Only uv knows which markers lead to each package."""
    lock = tomllib.loads(file.text)
    exported = _uv_export(file, lock)
    file.require_python(lock.get("requires-python"))
    packages = lock.get("package", [])
    left = {package["name"] for package in packages if "virtual" not in package["source"]}
    for line in exported:
        entry, _, marker = line.removeprefix("-e ").partition(" ; ")
        if entry.startswith((".", "/", "file:")):
            path = (file.folder / entry.removeprefix("file://")).resolve()
            package: Table = next((p for p in packages if path in _uv_paths(file, p)), {})
            entry = file.local_url(entry)
        else:
            wanted = Requirement(entry)
            named = (p for p in packages if p["name"] == wanted.name)
            version = pinned_version(wanted)
            package = next((p for p in named if version in (None, p.get("version"))), {})
        left.discard(package.get("name"))
        hashes = [
            (file_name(f.get("url") or f.get("path") or f.get("filename", "")), f["hash"])
            for f in (*package.get("wheels", ()), package.get("sdist", {}))
            if "hash" in f
        ]
        index = package.get("source", {}).get("registry")
        yield file.requirement(entry, marker=marker, index=index, hashes=hashes)
    file.note_left_out(left, "which only extras, other groups or other members need")


def _uv_paths(file: EnvironmentFile, package: Table) -> list[Path]:
    kinds = {"editable", "directory", "path"} & set(package["source"])
    return [(file.folder / package["source"][kind]).resolve() for kind in kinds]


def _uv_export(file: EnvironmentFile, lock: Table) -> list[str]:
    """Run `uv export`. An older lock lacks only its default groups, so it passes as a new one."""
    text, groups = file.text, []
    if lock.get("revision", 0) < UV_REVISION:
        text = f"revision = {UV_REVISION}\n" + re.sub(r"(?m)^\s*revision\s*=.*", "", text, count=1)
        default = file.pyproject.get("tool", {}).get("uv", {}).get("default-groups")
        if default == "all":
            groups = ["--all-groups"]
        elif default is not None:
            locked = {*lock.get("manifest", {}).get("dependency-groups", ())}
            for package in lock.get("package", ()):
                if "." in package["source"].values():
                    locked.update(package.get("dev-dependencies", ()))
            chosen = sorted(locked.intersection(map(canonicalize_name, default)))
            groups = ["--no-default-groups", *(f"--group={name}" for name in chosen)]
    with Cache.default().scratch() as scratch:
        (scratch / "uv.lock").write_text(text, "utf-8")
        done = host.call(
            [
                *(find_uv_bin(), "export", "--frozen", "--offline", "--no-config", "--no-cache"),
                *("--preview-features=frozen-lockfile", "--no-hashes", f"--directory={scratch}"),
                *("--no-header", "--no-annotate", *groups),
            ],
            variables={"NO_COLOR": "1"},
        )
    if done.returncode:
        said = host.redact(done.stderr.strip().replace(f"{scratch}/", ""))
        raise InputError(f"{file.path} is no uv.lock that uv can read. Give a freeze file.\n{said}")
    return list(filter(None, done.stdout.splitlines()))


def read_pylock(file: EnvironmentFile) -> Iterator[str]:
    """The packages of a pylock.toml's default groups, with no extras."""
    from packaging.pylock import Pylock, PylockValidationError

    try:
        lock = Pylock.from_dict(tomllib.loads(file.text))
    except PylockValidationError as error:
        raise ValueError(error) from None
    file.require_python(str(lock.requires_python or ""))
    groups = set(map(canonicalize_name, lock.default_groups or ()))

    def decided(test: re.Match[str]) -> str:
        is_chosen = test[3] == "dependency_groups" and canonicalize_name(test[1]) in groups
        return ALWAYS if is_chosen == (test[2] == "in") else NEVER

    left = []
    for package in lock.packages:
        marker, tests = GROUP_TEST.subn(decided, str(package.marker or ""))
        if tests and not can_apply(marker):
            left.append(package.name)
            continue
        files = list(filter(None, [*(package.wheels or ()), package.sdist, package.archive]))
        index = package.index
        if vcs := package.vcs:
            url = vcs.url or (file.folder / (vcs.path or "")).resolve().as_uri()
            entry = f"{package.name} @ {vcs_url(vcs.type, url, vcs.commit_id, vcs.subdirectory)}"
        elif folder := package.directory:
            entry = file.local_url(str(Path(folder.path, folder.subdirectory or "")))
        elif archive := package.archive:
            url = archive.url or file.local_url(archive.path or "")
            inner = f"#subdirectory={archive.subdirectory}" if archive.subdirectory else ""
            entry = f"{package.name} @ {url}{inner}"
        else:
            entry = f"{package.name}=={package.version}" if package.version else package.name
            urls = (f.url or f.path or "" for f in files)
            beside = (str(Path(u.removeprefix("file://")).parent) for u in urls if u[:4] != "http")
            index = index or next(beside, None)
        hashes = [
            (file_name(f.url or f.path or ""), f"{algorithm}:{value}")
            for f in files
            for algorithm, value in f.hashes.items()
        ]
        marker = "" if tests and pythons_for(marker) == MINORS else marker
        yield file.requirement(entry, marker=marker, index=index, hashes=hashes)
    file.note_left_out(left, "which only extras, other groups or other systems need")


def read_poetry_lock(file: EnvironmentFile) -> Iterator[str]:
    """What `poetry install --no-root` would install: no extras, and no optional groups."""
    lock = tomllib.loads(file.text)
    metadata, packages = lock["metadata"], lock.get("package", [])
    file.require_python(_poetry_range(metadata.get("python-versions", "*")))
    groups = file.pyproject.get("tool", {}).get("poetry", {}).get("group", {})
    optional = {canonicalize_name(name) for name, group in groups.items() if group.get("optional")}
    listed = {canonicalize_name(n): files for n, files in metadata.get("files", {}).items()}
    inferred = []
    if not any("groups" in package for package in packages):
        inferred = _inferred_markers(file, packages, _poetry_edges(file, packages))
    left = []
    for at, package in enumerate(packages):
        name, given = canonicalize_name(package["name"]), package.get("markers", "")
        markers = [
            given.get(group, "") if isinstance(given, dict) else given
            for group in package.get("groups", ["main"])
            if canonicalize_name(group) not in optional
        ]
        marker = inferred[at] if inferred else any_of(markers)
        if not markers or (package.get("optional") and (inferred or not can_apply(marker))):
            left.append(name)
        elif marker != NEVER:
            source = package.get("source", {})
            files = package.get("files") or listed.get(name, ())
            yield file.requirement(
                _poetry_entry(file, package, source),
                marker=marker,
                index=source.get("url") if source.get("type", "legacy") == "legacy" else None,
                hashes=[(f["file"], f["hash"]) for f in files],
            )
    file.note_left_out(left, "which only extras or optional groups need")


def _poetry_entry(file: EnvironmentFile, package: Table, source: Table) -> str:
    name, kind, inner = package["name"], source.get("type"), source.get("subdirectory")
    if kind == "git":
        commit = source.get("resolved_reference") or source.get("reference")
        return f"{name} @ {vcs_url(kind, source['url'], commit, inner)}"
    if kind == "directory":
        return file.local_url(source["url"])
    if kind in ("file", "url"):
        url = source["url"] if kind == "url" else file.local_url(source["url"])
        return f"{name} @ {url}" + (f"#subdirectory={inner}" if inner else "")
    if kind not in (None, "legacy"):
        raise ValueError(f'{name} has a source of the unknown type "{kind}"')
    return f"{name}=={package['version']}"


def _poetry_range(text: str) -> str:
    """A range of Pythons in PEP 440's words, or nothing if it has none for it."""
    text = re.sub(r"\^\s*", ">=", text)
    text = re.sub(r"^(?:~\s*(\d+\.\d+)[.\d]*|(\d+\.\d+)(?:\.\*)?)$", r"==\1\2.*", text.strip())
    with suppress(InvalidSpecifier):
        return str(SpecifierSet(text))
    return ""


def _poetry_edges(file: EnvironmentFile, packages: Sequence[Table]) -> Edges:
    poetry = file.pyproject.get("tool", {}).get("poetry", {})
    own = [poetry, *poetry.get("group", {}).values()]
    tables = [
        *((canonicalize_name(p["name"]), p.get("dependencies", {})) for p in packages),
        *(("", table.get("dependencies", {})) for table in own),
        ("", poetry.get("dev-dependencies", {})),
    ]
    edges = defaultdict(list)
    for parent, dependencies in tables:
        for name, given in dependencies.items():
            for choice in given if isinstance(given, list) else [given]:
                terms = choice if isinstance(choice, dict) else {}
                python = SpecifierSet(_poetry_range(terms.get("python", "")))
                markers = [
                    terms.get("markers", ""),
                    f'sys_platform == "{terms["platform"]}"' if "platform" in terms else "",
                    *(f'python_full_version {s.operator} "{s.version}"' for s in python),
                ]
                edges[str(canonicalize_name(name))].append((parent, all_of(markers)))
    return edges


def _inferred_markers(file: EnvironmentFile, packages: Sequence[Table], edges: Edges) -> list[str]:
    """Each package's marker, for an older lock that has markers only on its dependencies."""
    known: dict[str, str] = {"": ""}

    def marker_of(name: str) -> str:
        if name not in known:
            known[name] = ""  # In a cycle, to install too much is the lesser harm.
            # The lock holds a package's optional dependency only if its extra was asked for.
            known[name] = any_of(
                all_of([marker_of(parent), "" if "extra" in marker else marker])
                for parent, marker in edges.get(name, ())
            )
        return known[name]

    names = [canonicalize_name(package["name"]) for package in packages]
    markers = list(map(marker_of, names))
    for name in sorted({name for name in names if names.count(name) > 1}):
        versions = {at: Version(p["version"]) for at, p in enumerate(packages) if names[at] == name}
        if len(set(versions.values())) == 1:
            continue
        file.note(f"it has several versions of {name}. Each Python takes the newest that it can.")
        free = MINORS
        for at in sorted(versions, key=versions.__getitem__, reverse=True):
            given = packages[at].get("python-versions") or packages[at].get("requires_python", "")
            allowed = SpecifierSet(_poetry_range(given))
            taken = [minor for minor in free if f"{minor}.99" in allowed]
            free = [minor for minor in free if minor not in taken]
            if taken:
                limits = f'python_version >= "{taken[0]}"', f'python_version <= "{taken[-1]}"'
                markers[at] = all_of([markers[at], *limits])
            else:
                markers[at] = NEVER
    return markers


def read_pdm_lock(file: EnvironmentFile) -> Iterator[str]:
    """What `pdm sync --no-self` would install: every group that was locked."""
    lock = tomllib.loads(file.text)
    metadata, packages = lock["metadata"], lock.get("package", [])
    if len(targets := metadata.get("targets", ())) == 1:
        file.require_python(targets[0].get("requires_python"))
    # The lock does not say where a package came from.
    for source in file.pyproject.get("tool", {}).get("pdm", {}).get("source", ()):
        url = expand_variables(source.get("url", ""))
        if source.get("type") == "find_links":
            file.reader.find_links.append(url.replace("/${PROJECT_ROOT}", str(file.folder)))
        elif url and source.get("name") == "pypi":
            file.reader.index_url = url
        elif url:
            file.reader.extra_index_urls.append(url)
    markers = [package.get("marker", "") for package in packages]
    if not any("groups" in package for package in packages):
        markers = _inferred_markers(file, packages, _pdm_edges(file, packages))
    for package, marker in zip(packages, markers, strict=True):
        name, inner = package["name"], package.get("subdirectory")
        if "git" in package:
            commit = package.get("revision") or package.get("ref")
            entry = f"{name} @ {vcs_url('git', package['git'], commit, inner)}"
        elif location := package.get("path") or package.get("url"):
            entry = _located(file, name, location, inner)
        else:
            entry = f"{name}=={package['version']}"
        older = metadata.get("files", {}).get(f"{name} {package.get('version')}", ())
        files = package.get("files", older)
        hashes = [(file_name(f.get("file") or f["url"]), f["hash"]) for f in files]
        if marker != NEVER:
            yield file.requirement(entry, marker=marker, hashes=hashes)


def _pdm_edges(file: EnvironmentFile, packages: Sequence[Table]) -> Edges:
    edges = defaultdict(list)
    for package in (*packages, {**file.pyproject.get("project", {}), "name": ""}):
        for line in package.get("dependencies", ()):
            name = re.split(r"[^\w.-]", line)[0]
            edge = (str(canonicalize_name(package["name"])), line.partition(";")[2].strip())
            edges[str(canonicalize_name(name))].append(edge)
    return edges


def read_pipfile_lock(file: EnvironmentFile) -> Iterator[str]:
    """What `pipenv sync --dev` would install."""
    lock = json.loads(file.text)
    meta = lock.pop("_meta")
    requires = meta.get("requires", {})
    python = requires.get("python_version") or requires.get("python_full_version") or ""
    if minor := re.match(r"3\.\d+", python):
        file.python = minor[0]
        file.require_python(f"=={minor[0]}.*")
    sources = {s.get("name"): expand_variables(s["url"]) for s in meta.get("sources", ())}
    first = next(iter(sources.values()), PYPI[0])
    if first.rstrip("/") not in PYPI:
        file.reader.index_url = first
    default = lock.pop("default", {})
    packages = default | lock.pop("develop", {}) | default
    for name, package in packages.items():
        inner = package.get("subdirectory")
        if "git" in package:
            url = re.sub(r"@[^/:@]*$", "", package["git"]) if "ref" in package else package["git"]
            entry = f"{name} @ {vcs_url('git', expand_variables(url), package.get('ref'), inner)}"
        elif location := package.get("path") or package.get("file"):
            entry = _located(file, name, location, inner)
        else:
            entry = name + package["version"].removeprefix("*")
        tests = (f"{key} {package[key]}" for key in default_environment() if key in package)
        index = sources.get(package.get("index", ""))
        yield file.requirement(
            entry,
            marker=package.get("markers") or all_of(tests),
            index=None if index == first else index,
            hashes=[("", value) for value in package.get("hashes", ())],
        )
    others = (name for category in lock.values() for name in category if name not in packages)
    file.note_left_out(others, "which only other categories need")


def _located(file: EnvironmentFile, name: str, location: str, subdirectory: str | None) -> str:
    """The entry of a package that a lock gives by a URL or a path."""
    url = location if re.match(r"https?://", location) else file.local_url(location)
    if url.startswith("file:") and not (url.endswith(".whl") or is_archive(url)):
        return f"{url}/{subdirectory}" if subdirectory else url
    return f"{name} @ {url}" + (f"#subdirectory={subdirectory}" if subdirectory else "")
