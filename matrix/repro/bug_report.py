"""A bug report, and a repro's README. Whatever came from a user or a stage is set as code."""

import re
import shlex
from collections.abc import Collection, Iterator
from functools import cache
from itertools import islice

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from matrix.cache.directory import Cache
from matrix.config.steps import PACKAGE
from matrix.credentials import is_secret_name
from matrix.db.database import Database
from matrix.db.read import Row
from matrix.envs.lock import pin
from matrix.errors import InputError
from matrix.formatting import clip, count, error_of, short, tally
from matrix.report import markdown
from matrix.report.blame import commit_text
from matrix.report.finding import ReleaseNotes, differences, is_cause, metric_text
from matrix.report.terminal import log_end
from matrix.report.workarounds import evidence_text, switches_text
from matrix.repro.case import Case, Notice, Side
from matrix.repro.packing import Packer, models_of
from matrix.repro.privacy import Privacy
from matrix.repro.reduced import ReducedCase, reduced_case
from matrix.repro.replay import Replay
from matrix.repro.script_data import ScriptData
from matrix.repro.tool_scripts import ToolScripts, file_name
from matrix.repro.user_files import UserFiles

SHORT_SCRIPT, MAX_SCRIPTS = 6000, 5
MAX_SYMPTOM = 90
CODE = (".py", ".sh")
HEADINGS = {
    "break": "Regression in",
    "fix": "Fixed in",
    "change": "Another failure in",
    "metric": "Change in",
}
OWN_FRAME = re.compile(rf'^  File "[^"\n]*({PACKAGE}/|runpy)[^"\n]*".*\n(    .*\n)*', re.M)
"""A frame of a built-in step in a traceback, which means nothing to a tool's maintainer."""


def title(case: Case) -> str:
    """Return the one-line title of a bug report or a repro."""
    if not (finding := case.finding):
        cell = case.bad.cell
        return f"{case.bad.label}: {cell['status']} at {cell['stage']}"
    before, after = short(finding["before"]), short(finding["after"])
    symptom = metric_text(finding["metric"]) if finding["metric"] else error_of(finding)
    where = f" at {finding['stage']}" * (len(case.job["stages"]) > 1)
    step = f"{HEADINGS[finding['kind']]} {finding['axis']} {before} -> {after}"
    return f"{step}{where}: {clip(symptom, MAX_SYMPTOM)}"


def bug_report(db: Database, case: Case, notes: ReleaseNotes, cache: Cache, notice: Notice) -> str:
    """Return the Markdown of `matrix show --markdown`, without secrets or local paths."""
    privacy, small = Privacy.of(case, cache), reduced_case(db, cache, case, notice)
    case = small.case if small else case
    replay = Replay(db=db, cache=cache, case=case, sandbox=None, notice=notice)
    data = ScriptData(replay=replay, small=small)
    writer = ToolScripts(case=case, data=data)
    written = writer.all()
    scripts = dict(_scripts(case, UserFiles(cache, case.job), privacy))
    scripts = dict(islice(scripts.items(), MAX_SCRIPTS))
    own = (task for task in case.bad.tasks.values() if not task.is_step)
    code = {file.path for task in own for file in task.spec.files if file.path.endswith(CODE)}
    return _render(
        "report.md.j2",
        case,
        privacy,
        release_notes=notes,
        small=small,
        commands=_commands(case.bad, written),
        scripts=scripts | {file_name(stage): text for stage, text in written.items()},
        unshown=len(code - scripts.keys()),
        data=data,
        unscripted=[t.stage for t in writer.stages if t.is_step and t.stage not in written],
        is_judged=case.bad.was_refused and case.bad.stage not in written,
    )


def readme(
    case: Case, small: ReducedCase | None, packer: Packer, plan: Row, dockerfiles: list[str]
) -> str:
    """Return the README of a repro's folder."""
    more = {"small": small, "packer": packer, "plan": plan, "dockerfiles": dockerfiles}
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
    templates.filters |= {"pins": _pins, "log": _log, "tally": tally, "count": count}
    templates.filters |= {"commit_text": commit_text, "suspect_text": _suspect_text}
    templates.filters |= {"evidence_text": evidence_text, "switches_text": switches_text}
    return templates.get_template(name)


def _pins(stage: Row) -> str:
    return "\n".join(pin(*item) for item in stage["packages"].items())


def _suspect_text(suspect: Row, is_anonymized: bool) -> str:
    """One suspect of `matrix explain`, with its figures on both sides."""
    kind, name, nodes = suspect["kind"], suspect["name"], suspect.get("nodes")
    before, after, share = map(suspect.get, ("before", "after", "share"))
    is_node = kind == "node"
    if is_node:
        operator, name = suspect.get("operator") or "", "" if is_anonymized else name
        name = name if operator in name else f"{name} {operator}".strip()
    elif nodes and not is_anonymized:
        name += f" in {clip(', '.join(nodes), 80)}"
    if before is None:
        return f"{kind} {name}, which the error names; the two sides were not compared"
    parts = [f"{'first node that differs:' if is_node else kind} {name}"]
    if isinstance(before, int | float) and isinstance(after, int | float):
        parts.append(f"{'error ' * is_node}{before:.3g} before, {after:.3g} after")
    if share and not is_node:
        parts.append(f"{share:.0%} of the difference")
    return "; ".join(parts)


def _commands(side: Side, scripted: Collection[str]) -> str:
    """The user's commands and the steps' scripts as lines of shell, with the job's variables."""
    lines = []
    for stage, task in side.tasks.items():
        if task.is_step and stage not in scripted:
            continue
        command = ("python", file_name(stage)) if task.is_step else task.spec.command
        variables = [
            f"{name}={shlex.quote(value)}"
            for name, value in task.spec.variables.items()
            if not (name.startswith("MATRIX_") or is_secret_name(name))
        ]
        comment = f"  # {stage}" * (len(side.tasks) > 1)
        lines.append(" ".join([*variables, shlex.join(command)]) + comment)
    return "\n".join(lines)


def _log(side: Side) -> str:
    """The end of a failing side's log, unless it was given host variables, which it may print."""
    task = side.tasks.get(side.stage)
    log = side.failures[0]["log"] if side.failures and not (task and task.passed) else ""
    return log_end(OWN_FRAME.sub("", log))


def _scripts(case: Case, user_files: UserFiles, privacy: Privacy) -> Iterator[tuple[str, str]]:
    """The user's scripts that a command or its log names, if short, unchanged and no secret.

    The log counts since a test runner finds its files by itself.
    """
    models = models_of(case.tasks, case.job)
    log = case.bad.failures[0]["log"] if case.bad.failures else ""
    commands = [(task, " ".join(task.spec.command)) for task in case.bad.tasks.values()]
    for task, words in [*commands, (case.bad.tasks.get(case.bad.stage), log)]:
        for file in task.spec.files if task and not task.is_step else ():
            name = rf"(?<![\w./-])(\./|\S*/work/)?{re.escape(file.path)}(?!\.?\w)"
            if file.path.endswith(CODE) and file.path in words and re.search(name, words):
                try:
                    text = user_files.stored(file).read_text(errors="replace")
                except InputError:
                    continue
                is_private = file.content in models or privacy.holds_secret(file.path, text)
                if len(text) <= SHORT_SCRIPT and not is_private:
                    yield file.path, text
