"""A scheduled command as one line of a crontab."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_config_path

from matrix import host
from matrix.config.job import Job
from matrix.digest import digest
from matrix.errors import InfrastructureError, InputError
from matrix.nightly.command import ScheduledCommand

CARRIED = re.compile(
    r"""
    HOME | TMPDIR | LD_LIBRARY_PATH | XDG_(CACHE_HOME|CONFIG_(HOME|DIRS)|DATA_HOME|RUNTIME_DIR)
    | MATRIX_(CACHE|CACHE_SIZE|RESOURCES) | RAY_\w+ | DOCKER_\w+
    | CUDA_(VISIBLE_DEVICES|DEVICE_ORDER) | NVIDIA_VISIBLE_DEVICES | VK_\w+
    | UV_(?!RUN_|INTERNAL_|PUBLISH_)\w+ | PIP_\w+ | CONDA_OVERRIDE_\w+ | RATTLER_\w+
    | GIT_(SSH\w*|SSL_\w+|CONFIG_\w+|PROXY_\w+|HTTP_\w+|LFS_\w+|ASKPASS|ALLOW_PROTOCOL)
    | SSH_AUTH_SOCK | NETRC | PYTHON_KEYRING_BACKEND
    | SSL_(CERT_(FILE|DIR)|CLIENT_CERT) | (REQUESTS|CURL)_CA_BUNDLE | (?i:(https?|all|no)_proxy)
    """,
    re.VERBOSE,
)
"""The variables that a run depends on, and that cron would not set."""
PROGRAMS = ("git", "git-lfs", "ssh", "keyring", "docker", "nvidia-smi", "mmdebstrap")
LONGEST_LINE = 1000


@dataclass(frozen=True)
class Crontab:
    """Writes and installs the crontab line of a scheduled command."""

    scheduled: ScheduledCommand
    db: Path

    def text(self) -> str:
        """Return the line."""
        at = self.scheduled.at
        return f"{at.minute} {at.hour} * * * {self._command()} {self._marker()}\n"

    def install(self) -> str:
        """Replace the line of these very jobs, and leave every other as it is."""
        lines = _installed_crontab().split("\n")
        others = "\n".join(line for line in lines if not line.endswith(self._marker())).rstrip("\n")
        table = os.fsencode(f"{others}\n" * bool(others) + self.text())
        done = subprocess.run(["crontab", "-"], input=table, capture_output=True)
        if done.returncode:
            reason = os.fsdecode(done.stderr).strip()
            raise InfrastructureError(f"crontab refused the line: {reason}")
        return "Installed in your crontab."

    def advice(self) -> list[str]:
        """Return what the user should know or do for the line to work."""
        _, secrets = self.scheduled.variables(CARRIED)
        too_long = f"Some crons refuse a line over {LONGEST_LINE} bytes: move flags into the job."
        lines = ", ".join(f"{name}='...'" for name in secrets)
        return [
            f"It runs at {self.scheduled.at:%H:%M} local time, and logs to {self._log}.",
            *[too_long] * (len(os.fsencode(self.text())) > LONGEST_LINE),
            *[f"Write {lines} into {_secrets_file()}, readable by you alone."] * bool(secrets),
        ]

    @property
    def _log(self) -> Path:
        return self.db.with_name("nightly.log")

    def _command(self) -> str:
        variables, secrets = self.scheduled.variables(CARRIED)
        variables |= {"PATH": self._path()}
        # -P, or a matrix.py in the user's folder would be run instead.
        program = [sys.executable, "-P", "-m", "matrix"]
        words = self.scheduled.words(list(self.scheduled.jobs), "--db", str(self.db))
        steps = [
            *[f'f={_quoted(_secrets_file())}; set -a; [ ! -f "$f" ] || . "$f"'] * bool(secrets),
            f"cd {_quoted(Path.cwd())}",
            f"mkdir -p {_quoted(self.db.parent)}",
            " ".join(f"{name}={_quoted(value)}" for name, value in variables.items())
            + f" {' '.join(map(_quoted, [*program, *words]))} >>{_quoted(self._log)} 2>&1",
        ]
        return " && ".join(steps)

    def _path(self) -> str:
        """A short PATH: the user's whole one may alone be more than cron takes."""
        pythons = (name for job in self.scheduled.jobs.values() for name in _pythons(job))
        names = [*(name for name in pythons if name and "/" not in name), *PROGRAMS]
        found = [str(Path(path).absolute().parent) for path in map(shutil.which, names) if path]
        return ":".join(dict.fromkeys([*found, "/usr/bin", "/bin"]))

    def _marker(self) -> str:
        jobs = sorted(str(job.file or job.name) for job in self.scheduled.jobs.values())
        return f"# matrix {digest(str(self.db.resolve()), jobs)[:12]}"


def _pythons(job: Job) -> list[str | None]:
    axis = job.axes.get("python")
    listed = axis.selection if axis and isinstance(axis.selection, tuple) else ()
    return [job.python, *(stage.python for stage in job.stages.values()), *listed]


def _quoted(word: str | Path) -> str:
    """Quote for the shell and cron, which ends a command at `%` and may halve backslashes."""
    if "\n" in str(word):
        raise InputError(f"{str(word)!r}: a crontab cannot hold a line break. Use a job file.")
    pieces = re.split(r"(%)|(?<=\\)(?=\\)", str(word))
    return "".join("\\%" if p == "%" else shlex.quote(p) for p in pieces if p) or "''"


def _secrets_file() -> Path:
    return user_config_path("matrix") / "secrets"


def _installed_crontab() -> str:
    if not shutil.which("crontab"):
        raise InputError("--install: there is no crontab program. Install cron, or use --github.")
    done = host.call(["crontab", "-l"])
    # Any other failure must not pass for an empty table, which would then replace the user's.
    if done.returncode and not re.search(r"no crontab|No such file", done.stderr):
        reason = done.stderr.strip()
        raise InfrastructureError(f"crontab -l failed, so nothing was changed: {reason}")
    return done.stdout
