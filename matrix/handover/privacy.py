"""Keeps the user's credentials, and the paths of their machine, out of what strangers will read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from matrix import host
from matrix.cache.interpreters import is_path
from matrix.cache.layout import Cache
from matrix.handover.case import Case

SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API|ACCESS|PRIVATE)_?KEY)(_|$)", re.I
)
SECRET_FILE = re.compile(
    r"\.env(rc|\..+)?|.+\.(env|pem|key|p12|pfx)|[._](netrc|pypirc|npmrc|git-credentials)"
    r"|id_(rsa|ecdsa|ed25519)|pip\.(conf|ini)|\.?(credentials|secrets?)(\.\w+)?"
)
SECRET_TEXT = re.compile(
    r"://[^/\s:@]+:[^/\s@${}]+@|-----BEGIN [A-Z ]*PRIVATE KEY"
    r"|\b(gh[pousr]_|github_pat_|hf_|pypi-|xox[bp]-|sk-)[\w-]{30,}|\bAKIA[A-Z0-9]{16}\b"
)
SHORTEST_SECRET = 6
"""A shorter value, such as `1`, would be found everywhere."""
IN_CACHE = re.compile(
    r"(?<![\w.-])(?:/[^/\s\"':]+)+?/(?:(environment)s/[0-9a-f]{32}|(python)s/[\d.]+|scratch/tmp\w{8})"
)


@dataclass(frozen=True)
class Privacy:
    secrets: Mapping[str, str]
    """The name of the variable that holds each."""
    paths: Mapping[str, str]
    """What stands for each."""

    @classmethod
    def of(cls, case: Case, cache: Cache) -> Self:
        given = [(n, host.VARIABLES.get(n, "")) for work in case.works for n in work.passed]
        for work in case.works:
            given += [item for item in work.spec.variables.items() if SECRET_NAME.search(item[0])]
        requests = [work.spec.lock.python for work in case.works]
        paths = {
            **{str(Path(python).parent.parent): "<python>" for python in filter(is_path, requests)},
            **dict.fromkeys(case.job["indexes"]["find_links"], "packages"),
            str(Path.home()): "~",
            str(cache.root): "<cache>",
            case.job["folder"]: ".",
        }
        return cls(
            {value: name for name, value in given if len(value) >= SHORTEST_SECRET},
            {path: name for path, name in paths.items() if path.startswith("/") and path[1:]},
        )

    def scrub(self, text: str) -> str:
        text = host.redact(text)
        for value, name in self.secrets.items():
            text = text.replace(value, f"${name}")
        text = IN_CACHE.sub(lambda match: f"<{match[1] or match[2] or 'scratch'}>", text)
        text = re.sub(r"file://(/[^/\s]+)+(?=/[^/\s])", "file://...", text)
        for path in sorted(self.paths, key=len, reverse=True):
            text = _whole(path).sub(self.paths[path], text)
        return text

    def hide(self, signature: str) -> str:
        """With a placeholder, like those of its noise, for each secret."""
        for value in self.secrets:
            signature = signature.replace(value, "<secret>")
        return host.redact(signature)

    def holds_secret(self, name: str, text: str) -> bool:
        if SECRET_FILE.fullmatch(Path(name).name) or SECRET_TEXT.search(text):
            return True
        return any(value in text for value in self.secrets)

    def holds_path(self, text: str) -> bool:
        own = (path for path, name in self.paths.items() if name != "<python>")
        return any(_whole(path).search(text) for path in own)


def _whole(path: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![\w.>-]){re.escape(path)}(?![\w-])")
