"""Keeps the user's credentials, and the paths of their machine, out of what strangers will read."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from matrix import host
from matrix.cache.directory import Cache
from matrix.credentials import MASK, SHORTEST_SECRET, is_secret_name, typed_secrets
from matrix.envs.interpreters import is_path
from matrix.repro.case import Case

SECRET_FILE = re.compile(
    r"\.env(rc|\..+)?|.+\.(env|pem|key|p12|pfx)|[._](netrc|pypirc|npmrc|git-credentials)"
    r"|id_(rsa|ecdsa|ed25519)|pip\.(conf|ini)|\.?(credentials|secrets?)(\.\w+)?"
)
TOKEN = (
    r"\b(gh[pousr]_|github_pat_|hf_|pypi-|xox[bp]-|sk-)(?=[\w-]*[\dA-Z])[\w-]{30,}|\bAKIA\w{16}\b"
)
SIGNED_URL = re.compile(
    r"(://[^\s?\"']{1,2000})\?(?:[^\s#\"']*&)?[\w-]*"
    r"(?:sig|signature|token|key|secret|credential|password|auth|hmac|jwt)=[\w%][^\s#\"']*",
    re.IGNORECASE,
)
CHANNEL_TOKEN = r"://[^/\s]+(/\S*)?/t/(?=[\w-]*\d)[\w-]{16,}/"
SECRET_TEXT = re.compile(
    rf"{TOKEN}|{CHANNEL_TOKEN}|-----BEGIN [A-Z ]*PRIVATE KEY|://([^/\s:@]+:[^/\s@${{}}]+|[\w-]{{16,}})@"
)
COMMON_PATHS = ("/", "/tmp", "/usr", "/usr/local")
IN_CACHE = re.compile(
    r"(?<![\w.-])(?:/[^/\s\"':]+)+?/"
    r"(?:(environment)s/[0-9a-f-]{32,}|(python)s/[\d.]+|(scratch)/[0-9a-f-]{16,})"
)
"""The folders of a stage, in the cache of whichever node ran it."""


@dataclass(frozen=True)
class Privacy:
    """The secrets and local paths of a case, with the means to find and remove them."""

    secrets: Mapping[str, str]
    """Each secret value, with the name of the variable that holds it."""
    paths: Mapping[str, str]
    """Each local path, with its placeholder."""

    @classmethod
    def of(cls, case: Case, cache: Cache) -> Self:
        """Collect them from the case's tasks and job, and from this host."""
        given = [(n, host.VARIABLES.get(n, "")) for task in case.tasks for n in task.passed]
        for task in case.tasks:
            given += [item for item in task.spec.variables.items() if is_secret_name(item[0])]
            given += typed_secrets(task.spec.command)
        requests = [task.spec.lock.python for task in case.tasks]
        paths = {
            **{str(Path(python).parent.parent): "<python>" for python in filter(is_path, requests)},
            **dict.fromkeys(case.job["indexes"]["find_links"], "packages"),
            **{c["url"]: "packages" for c in case.job["indexes"].get("channels", ())},
            str(Path.home()): "~",
            str(cache.root): "<cache>",
            case.job["folder"]: ".",
        }
        return cls(
            {value: name for name, value in given if len(value) >= SHORTEST_SECRET},
            {p: name for p, name in paths.items() if p.startswith("/") and p not in COMMON_PATHS},
        )

    def scrub(self, text: str) -> str:
        """Replace each secret and local path in the text with a placeholder."""
        for value in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(value, f"${{{self.secrets[value]}}}")
        text = SIGNED_URL.sub(r"\1", re.sub(TOKEN, MASK, host.redact(text)))
        text = IN_CACHE.sub(lambda match: f"<{match[1] or match[2] or match[3]}>", text)
        text = re.sub(r"file://(/[^/\s]+)+(?=/[^/\s])", "file://...", text)
        for path in sorted(self.paths, key=len, reverse=True):
            text = _path_pattern(path).sub(self.paths[path], text)
        return text

    def hide(self, signature: str) -> str:
        """Mask each secret in a signature, in the way that its noise is masked."""
        for value in self.secrets:
            signature = signature.replace(value, MASK)
        return SIGNED_URL.sub(rf"\1{MASK}", re.sub(TOKEN, MASK, host.redact(signature)))

    def names_in(self, texts: Iterable[str]) -> list[str]:
        """Return the variables that stand for a secret in these texts once they are scrubbed."""
        return sorted({n for text in texts for value, n in self.secrets.items() if value in text})

    def holds_secret(self, name: str, text: str) -> bool:
        """Whether a file's name or text suggests that it holds a credential."""
        if SECRET_FILE.fullmatch(Path(name).name) or SECRET_TEXT.search(text):
            return True
        return bool(SIGNED_URL.search(text) or self.names_in([text]))

    def holds_path(self, text: str) -> bool:
        """Whether the text names a path of this machine."""
        return any(_path_pattern(path).search(text) for path in self.paths)


def _path_pattern(path: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![\w.>-]){re.escape(path)}(?![\w-])")
