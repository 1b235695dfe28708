"""A scheduled command as a GitHub Actions workflow, which keeps its database between nights."""

import json
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import distribution
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from matrix import host
from matrix.config.job import Job
from matrix.config.options import DEFAULT_DB
from matrix.digest import digest
from matrix.errors import InputError
from matrix.nightly.command import ScheduledCommand

DISTRIBUTION = "matrix-bisect"
SOURCE = "MATRIX_SOURCE"
"""The repository variable that says where to get matrix, if this installation cannot."""
CARRIED = re.compile(r"UV_(DEFAULT_INDEX|INDEX(_\w+)?|EXTRA_INDEX_URL)|PIP_(EXTRA_)?INDEX_URL")
"""The variables that mean the same on a runner. The others describe this machine."""
HEADER = "# Written by `matrix schedule`."


@dataclass(frozen=True)
class Workflow:
    """Writes and installs the workflow file of a scheduled command."""

    scheduled: ScheduledCommand

    def text(self) -> str:
        """Return the workflow's YAML."""
        variables, secrets = self._variables()
        jobs = [self._in_repository(word, job) for word, job in self.scheduled.jobs.items()]
        words = self.scheduled.words(jobs)
        folder = Path.cwd().relative_to(self._root)
        steps = [
            *[f"cd {_quoted(str(folder))}"] * bool(folder.parts),
            *(f"export {name}={_quoted(value)}" for name, value in variables.items()),
            f"matrix {' '.join(map(_quoted, words))}",
        ]
        # GitHub has the braces.
        jinja = Environment("[%", "%]", "[[", "]]", trim_blocks=True, undefined=StrictUndefined)
        jinja.filters["text"] = lambda text: json.dumps(text, ensure_ascii=False)
        template = jinja.from_string(Path(__file__).with_name("workflow.yml.j2").read_text())
        source = _source()
        body = template.render(
            name=self._name,
            at=self.scheduled.at,
            db=DEFAULT_DB,
            source=source and _quoted(source),
            variable=SOURCE,
            secrets=secrets,
            command=" && ".join(steps),
        )
        return f"{HEADER}\n{body}\n"

    def install(self) -> str:
        """Write the file into the repository, and return a line that says so."""
        path = self._root / ".github" / "workflows" / f"{self._name}.yml"
        if path.exists() and not path.read_text(errors="replace").startswith(HEADER):
            raise InputError(f"--install: {path} was not written by matrix. Move it away first.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.text())
        return f"Wrote {path}; commit it to the default branch."

    def advice(self) -> list[str]:
        """Return what the user should know or do for the workflow to work."""
        _, secrets = self._variables()
        source = f"Set the repository variable {SOURCE} to where pip gets matrix, such as git+URL."
        return [
            f"It runs at {self.scheduled.at:%H:%M} UTC, and keeps {DEFAULT_DB} in GitHub's cache.",
            *[f"Add the repository secrets {', '.join(secrets)}."] * bool(secrets),
            *[source] * (not _source()),
        ]

    def _variables(self) -> tuple[dict[str, str], list[str]]:
        variables, secrets = self.scheduled.variables(CARRIED)
        # A runner has no token file.
        cluster = ["RAY_AUTH_TOKEN"] * ("--address" in self.scheduled.flags)
        return variables, sorted({*secrets, *cluster})

    @cached_property
    def _root(self) -> Path:
        top = shutil.which("git") and host.call(["git", "rev-parse", "--show-toplevel"]).stdout
        return Path(top.rstrip("\n")).resolve() if top else Path.cwd()

    @property
    def _name(self) -> str:
        """The name of the file and of the cache, which no other set of jobs may share."""
        names = "+".join(sorted(job.name for job in self.scheduled.jobs.values()))
        plain = re.sub(r"[^A-Za-z0-9_-]+", "-", names).strip("-")[:40]
        return f"nightly-{plain}" + f"-{digest(names)[:6]}" * (plain != names)

    def _in_repository(self, word: str, job: Job) -> str:
        path = job.file or Path(word).resolve()
        if not (word and Path(word).exists()):
            return word
        if not path.is_relative_to(self._root):
            raise InputError(f"{word} is outside {self._root}, which is all a runner has. Move it.")
        return os.path.relpath(path)


def _source() -> str | None:
    """The requirement that gives this very matrix; None if it came from a local folder."""
    installed = distribution(DISTRIBUTION)
    origin = json.loads(installed.read_text("direct_url.json") or "null")
    if not origin:
        return f"{DISTRIBUTION}=={installed.version}"
    if not origin["url"].startswith("https://"):
        return None
    url, vcs = host.redact(origin["url"]), origin.get("vcs_info")
    return f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url


def _quoted(word: str) -> str:
    """GitHub evaluates `${{` before the shell sees any quote."""
    return shlex.quote(word).replace("${{", "$''{{")
