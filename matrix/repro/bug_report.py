"""A bug report, and a repro's README. Whatever came from a user or a stage is set as code."""

import shlex
from collections.abc import Iterator
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from matrix.cache.directory import Cache
from matrix.credentials import is_secret_name
from matrix.db.read import Row
from matrix.envs.lock import pin
from matrix.errors import InputError
from matrix.formatting import short
from matrix.report import markdown
from matrix.report.finding import ReleaseNotes, differences, is_cause, metric_text
from matrix.report.terminal import log_end
from matrix.report.workarounds import evidence_text
from matrix.repro.case import Case, Side
from matrix.repro.packing import Packer, models_of, named_files
from matrix.repro.privacy import Privacy
from matrix.repro.user_files import UserFiles

SHORT_SCRIPT = 6000


def title(case: Case) -> str:
    """Return the one-line title of a bug report or a repro."""
    if not (finding := case.finding):
        cell = case.bad.cell
        return f"{case.bad.label}: {cell['status']} at {cell['stage']}"
    before, after = short(finding["before"]), short(finding["after"])
    return f"{finding['kind']}: {finding['axis']} {before} -> {after}, at {finding['stage']}"


def bug_report(case: Case, cache: Cache, release_notes: ReleaseNotes) -> str:
    """Return the Markdown of `matrix show --markdown`, without secrets or local paths."""
    privacy = Privacy.of(case, cache)
    scripts = dict(_scripts(case, UserFiles(cache, case.job), privacy))
    return _render("report.md.j2", case, privacy, release_notes=release_notes, scripts=scripts)


def readme(case: Case, packer: Packer, plan: Row, dockerfiles: list[str]) -> str:
    """Return the README of a repro's folder."""
    more = {"packer": packer, "plan": plan, "dockerfiles": dockerfiles}
    return _render("readme.md.j2", case, packer.privacy, release_notes=ReleaseNotes(), **more)


def _render(template: str, case: Case, privacy: Privacy, **more: object) -> str:
    def code(text: object) -> str:
        return markdown.code(privacy.scrub(str(text)))

    def block(text: str, language: str = "text") -> str:
        return markdown.block(privacy.scrub(text), language)

    cells = [side.cell for side in case.sides]
    return _template(template).render(
        case=case,
        finding=case.finding,
        title=title(case),
        differences=differences(*cells) if case.finding else [],
        code=code,
        table_code=lambda text: code(text).replace("|", r"\|"),
        block=block,
        **more,
    )


@cache
def _template(name: str) -> Template:
    templates = Environment(
        loader=PackageLoader("matrix.repro"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals |= {"is_cause": is_cause, "metric_text": metric_text}
    templates.filters |= {"pins": _pins, "commands": _commands, "log": _log}
    templates.filters["evidence_text"] = evidence_text
    return templates.get_template(name)


def _pins(stage: Row) -> str:
    return "\n".join(pin(*item) for item in stage["packages"].items())


def _commands(side: Side) -> str:
    """Each stage as a line of shell, with the variables that the job set."""
    lines = []
    for stage, task in side.tasks.items():
        variables = [
            f"{name}={shlex.quote(value)}"
            for name, value in task.spec.variables.items()
            if not (name.startswith("MATRIX_") or is_secret_name(name))
        ]
        comment = f"  # {stage}" * (len(side.tasks) > 1)
        lines.append(" ".join([*variables, shlex.join(task.spec.command)]) + comment)
    return "\n".join(lines)


def _log(side: Side) -> str:
    """The end of a failing side's log, unless it was given host variables, which it may print."""
    task = side.tasks.get(side.stage)
    return log_end(side.failures[0]["log"]) if side.failures and not (task and task.passed) else ""


def _scripts(case: Case, user_files: UserFiles, privacy: Privacy) -> Iterator[tuple[str, str]]:
    """The user's scripts that the commands name, if they are short, unchanged and no secret."""
    models = models_of(case.tasks, case.job)
    for task in case.bad.tasks.values():
        for file in named_files(task):
            if file.path in task.spec.command and file.path.endswith((".py", ".sh")):
                try:
                    text = user_files.stored(file).read_text(errors="replace")
                except InputError:
                    continue
                is_private = file.content in models or privacy.holds_secret(file.path, text)
                if len(text) <= SHORT_SCRIPT and not is_private:
                    yield file.path, text
