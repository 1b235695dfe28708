"""The nightly command that a schedule runs, and what it needs from its surroundings."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import time
from itertools import pairwise
from typing import Self

from matrix import host
from matrix.config.job import Job
from matrix.config.options import INDEX_VARIABLES
from matrix.credentials import is_secret_name, typed_secrets
from matrix.envs.index_settings import without_token
from matrix.errors import InputError
from matrix.nightly import webhook

NOTIFY = "MATRIX_NOTIFY"
MEANINGFUL_IF_EMPTY = ("CUDA_VISIBLE_DEVICES",)
MAY_HOLD_LOGIN = re.compile(r"_(USERNAME|HEADERS|AUTH_CONFIG)$|^GIT_CONFIG_(VALUE_|PARAMETERS)")
UNITS = {"h": 3600, "m": 60, "s": 1, "": 1}
PART = r"(\d+(?:\.\d+)?)([hms]|$)"


@dataclass(frozen=True, kw_only=True)
class ScheduledCommand:
    """The `matrix nightly` command that a crontab or a workflow runs."""

    jobs: Mapping[str, Job]
    """By the word that names each on the command line; none does for a command after `--`."""
    flags: Sequence[str]
    command: Sequence[str]
    at: time
    secrets: Sequence[str]
    """The variables that it needs, and whose values must not be written anywhere."""

    @classmethod
    def of(
        cls,
        jobs: Mapping[str, Job],
        flags: Sequence[str],
        command: Sequence[str],
        *,
        at: str,
        notify: str | None,
    ) -> Self:
        """Check the arguments of `matrix schedule`, and refuse any that hold a secret."""
        _refuse_secrets(jobs, flags, command)
        secrets = [n for job in jobs.values() for s in job.stages.values() for n in s.pass_env]
        secrets += [r.token_env for j in jobs.values() for r in j.indexes.entries if r.token_env]
        templates = (c.template for job in jobs.values() for c in job.indexes.channels)
        secrets += [name for text in templates for name in re.findall(r"\$\{(\w+)\}", text)]
        if notify is not None:
            secrets.append(webhook.variable_in(notify) or NOTIFY)
            flags = [*flags, "--notify", secrets[-1]]
        return cls(jobs=jobs, flags=flags, command=command, at=_time(at), secrets=secrets)

    def words(self, jobs: Sequence[str], *more: str) -> list[str]:
        """Return the arguments that follow `matrix`."""
        command = ["--", *self.command] if self.command else []
        return ["nightly", *filter(None, jobs), *self.flags, *more, *command]

    def variables(self, names: re.Pattern[str]) -> tuple[dict[str, str], list[str]]:
        """Return the matching variables that may be written down, and the names of all secrets."""
        found = {
            name: value
            for name, value in sorted(host.VARIABLES.items())
            if names.fullmatch(name) and (value or name in MEANINGFUL_IF_EMPTY)
        }
        secrets = sorted({*self.secrets, *(n for n in found if _is_secret(n, found[n]))})
        return {name: value for name, value in found.items() if name not in secrets}, secrets


def budget_seconds(budget: str) -> float:
    """Parse a `--budget`, such as `1h30m`."""
    total = sum(float(amount) * UNITS[unit] for amount, unit in re.findall(PART, budget))
    if not (re.fullmatch(f"({PART})+", budget) and total):
        raise InputError(f'--budget "{budget}": write a time above zero, such as 2h, 1h30m or 90s.')
    return total


def _time(text: str) -> time:
    if not (match := re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9])", text)):
        raise InputError(f'--at "{text}": write a time from 00:00 to 23:59, such as 02:00.')
    return time(int(match[1]), int(match[2]))


def _is_secret(name: str, value: str) -> bool:
    is_path = name.endswith(("_PATH", "_FILE")) or name.startswith("GIT_CONFIG_KEY_")
    return bool(
        (is_secret_name(name) and not is_path)
        or MAY_HOLD_LOGIN.search(name)
        # Not `redact`, since a proxy may be written without a scheme, and a token in a query.
        or re.search(r"@|://\S*\?|\n", value)
    )


def _refuse_secrets(jobs: Iterable[str], flags: Sequence[str], command: Sequence[str]) -> None:
    for word in (*jobs, *flags, *command):
        if re.search(r"https?://[^/\s]+@", word):
            raise InputError(
                f'"{host.redact(word)}" holds credentials, which a schedule must not. '
                f"Put them in ~/.netrc, or the default index's URL in {INDEX_VARIABLES[0]}."
            )
    for flag, url in pairwise(flags):
        if flag == "--channel" and without_token(url) != url and "${" not in url:
            raise InputError(
                f'"{without_token(url)}" holds a token, which a schedule must not. '
                "Write ${NAME} in its place, in single quotes, and set that variable."
            )
    given = [value.partition("=")[0] for flag, value in pairwise(flags) if flag == "--env"]
    if names := [*filter(is_secret_name, given), *dict(typed_secrets(command))]:
        raise InputError(
            f"the value of {names[0]} would be written into the schedule. "
            f'Give the stage pass_env = ["{names[0]}"] in a job file instead.'
        )
