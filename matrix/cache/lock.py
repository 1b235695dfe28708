"""An environment, written down: an interpreter and the exact version of every package."""

import json
import re
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

from matrix.digest import digest
from matrix.host import redact

SHORTEST_SECRET = 6


@dataclass(frozen=True)
class Indexes:
    """Where packages come from, with uv's meaning of each option."""

    default: str = "https://pypi.org/simple"
    extra: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()

    @property
    def folders(self) -> list[Path]:
        return [Path(link) for link in self.find_links if "://" not in link]

    @property
    def pages(self) -> list[str]:
        return [link for link in self.find_links if "://" in link]

    @property
    def local_files(self) -> list[Path]:
        files = (path for folder in self.folders for path in sorted(folder.iterdir()))
        return [
            file for file in files if re.fullmatch(r"\w[\w.-]*-\d.*\.(whl|tar\.gz|zip)", file.name)
        ]

    @property
    def identity(self) -> list[str]:
        """Two indexes may hold different files under one name. A local folder's are hashed."""
        return [redact(url).rstrip("/") for url in (*self.extra, self.default, *self.pages)]

    def without_secrets(self, text: str) -> str:
        """A build is given the indexes' URLs, and may print them whole or in parts."""
        for url in map(urlsplit, (*self.extra, self.default, *self.pages)):
            secret = url.password or url.username or ""
            for spelling in {secret, unquote(secret)} if len(secret) >= SHORTEST_SECRET else ():
                text = text.replace(spelling, "****")
        return redact(text)


@dataclass(frozen=True, kw_only=True)
class Lock:
    python: str
    """As it was asked for: a version or a path."""
    interpreter: str
    packages: dict[str, str]
    """Each package's version, or its URL if it comes from no index."""
    origins: list[str]
    """The indexes, and the digests of the local files among the packages."""
    from_source: list[str]
    as_of: str

    @cached_property
    def digest(self) -> str:
        """The contents alone: two dates that give the same packages are one environment."""
        return digest(self.interpreter, self.packages, self.origins)

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> Self:
        return cls(**json.loads(text))


def is_url(version: str) -> bool:
    return ":" in version


def pin(package: str, version: str) -> str:
    return f"{package} @ {version}" if is_url(version) else f"{package}=={version}"
