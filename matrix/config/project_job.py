"""The job that `matrix init` writes for a project: its tests, across its dependencies' releases."""

import json
from collections.abc import Iterator

from packaging.requirements import Requirement

from matrix.config import declared
from matrix.config.formats.file import MINORS
from matrix.config.requirements import Project

MAX_AXES = 5
"""Each doubles the cells at least."""
TEST_EXTRAS = ("test", "tests", "testing", "dev")


def project_job(project: Project, job: str) -> str | None:
    """The text of the job, or None if the project has no dependency on a release."""
    wanted = {r.name: r for r in declared.dependencies(project)}
    varied = [r for r in wanted.values() if not (r.url or r.marker)]
    if not varied:
        return None
    axes, packages = varied[:MAX_AXES], list(_tools(project))
    if not any(entry.startswith(".") for entry in packages):
        packages += (str(r) for r in declared.dependencies(project) if r not in axes)
    packages += (r.name + f"[{','.join(sorted(r.extras))}]" * bool(r.extras) for r in axes)
    lines = [
        f"# Run it:                      matrix run {job}",
        f"# The newest set that passes:  matrix upgrade {job}",
        "",
        *_python(project),
        "# A cell is one value of each axis. Wherever neighbouring cells disagree, the releases",
        '# between them are searched. Also: ["1.17.3", "1.20.1"], ">=1.16,<1.20", "all".',
        "[axes]",
        *map(_axis, axes),
        *["# Each further axis multiplies the cells; --sample pairwise keeps them few."]
        * bool(varied[MAX_AXES:]),
        *(f"# {_axis(requirement)}" for requirement in varied[MAX_AXES:]),
        "",
        "[[stages]]",
        'name = "test"',
        'run = "python -m pytest"  # It passes if it exits 0.',
        f"packages = {json.dumps(list(dict.fromkeys(packages)), ensure_ascii=False)}",
    ]
    return "\n".join([*lines, ""])


def _axis(requirement: Requirement) -> str:
    """The newest releases, or the declared range where that would rule them out."""
    is_capped = any(s.operator not in (">=", ">") for s in requirement.specifier)
    name = requirement.name
    if is_capped:
        return f'{name} = "{requirement.specifier}"'
    return f'{name} = "latest:2"' + f"  # declared: {requirement.specifier}" * bool(
        requirement.specifier
    )


def _python(project: Project) -> list[str]:
    """The default is the newest Python, which a project may rule out."""
    allowed = declared.pythons(project)
    return [f'python = "{allowed[-1]}"', ""] if allowed and allowed[-1] != MINORS[-1] else []


def _tools(project: Project) -> Iterator[str]:
    extras = declared.extras(project)
    extra = next((name for name in TEST_EXTRAS if name in extras), None)
    tools = extras[extra] if extra else []
    if declared.is_buildable(project):
        yield f".[{extra}]" if extra else "."
    else:
        yield from map(str, tools)
    groups = project.tables.get("dependency-groups", ())
    if group := next((name for name in TEST_EXTRAS if name in groups and not extra), None):
        tools = [r for r in map(Requirement, project.group(group)) if not r.url]
        yield from map(str, tools)
    if all(tool.name != "pytest" for tool in tools):
        yield "pytest"
