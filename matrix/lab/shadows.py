"""The package of the project in the job's folder, where it would hide an installed one."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from matrix.spec.job import Stage
from matrix.spec.project import Project

NOT_INSTALLED = re.compile(r"(test(s|ing)?|docs?|examples?|benchmarks?|scripts|tools)/.*")
COMPILED = (".c", ".cc", ".cpp", ".cu", ".f90", ".pyx", ".rs")


def own_package(
    folder: Path, stage: Stage, files: Collection[str], varied: Iterable[str]
) -> list[str]:
    """Its import name if it must be left out, which may differ from the project's name."""
    if not (tops := _top_packages(files)):
        return []
    project = Project.at(folder)
    if not (package := _installed_one(tops, project, files)):
        return []
    wanted = list(map(Requirement, stage.requirements))
    if project.name in {*varied, *(r.name for r in wanted if r.url != folder.as_uri())}:
        return [package]
    # The working tree is what was installed, and so does no harm unless its build adds files.
    is_installed = any(r.url == folder.as_uri() for r in wanted)
    is_partial = not project.states_version or any(name.endswith(COMPILED) for name in files)
    return [package] if is_installed and is_partial and not _is_read(package, stage, files) else []


def _top_packages(files: Collection[str]) -> list[str]:
    return [
        name.partition("/")[0]
        for name in files
        if re.fullmatch(r"[^/]+/__init__\.py", name) and not NOT_INSTALLED.fullmatch(name)
    ]


def _installed_one(tops: list[str], project: Project, files: Collection[str]) -> str | None:
    """The one that bears the project's name or, as setuptools has it, the only one."""
    named = [top for top in tops if canonicalize_name(top) == project.name]
    has_src = any(re.fullmatch(r"src/[^/]+/__init__\.py", name) for name in files)
    found = named or ([] if has_src else tops)
    return found[0] if len(found) == 1 else None


def _is_read(package: str, stage: Stage, files: Collection[str]) -> bool:
    """Whether the command needs the folder itself: it holds tests, or a path leads into it."""
    tests = re.compile(rf"{re.escape(package)}/(.*/)?(test_[^/]*|[^/]*_test)\.py")
    paths = (word.removeprefix("./") for word in stage.command)
    return any(map(tests.fullmatch, files)) or any(p.startswith(f"{package}/") for p in paths)
