"""An environment, written down: an interpreter and the exact version of every package."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote, urlsplit

from packaging.utils import canonicalize_name

from matrix.credentials import SHORTEST_SECRET
from matrix.digest import digest
from matrix.host import redact

DISTRIBUTION = re.compile(r"(\w[\w.-]*?)-\d.*\.(whl|tar\.gz|zip)")


class Token:
    """A secret that is pickled whole, for a cluster's nodes, but is never printed or stored."""

    def __init__(self, value: str = "") -> None:
        self.value = value

    def __repr__(self) -> str:
        return "****"


@dataclass(frozen=True)
class Registry:
    """One index."""

    url: str
    packages: tuple[str, ...] = ()
    """If it names any, they come from this index alone, and nothing else does."""
    dates_from: str = ""
    token_env: str = ""
    token: Token = field(default_factory=Token, compare=False)

    @property
    def login(self) -> tuple[str, str] | None:
        user, colon, password = self.token.value.partition(":")
        return (user, password) if colon else ("__token__", user) if user else None

    @property
    def url_with_login(self) -> str:
        login = ":".join(quote(part, safe="") for part in self.login or ())
        return self.url.replace("://", f"://{login}@", 1) if login else self.url

    @property
    def identity(self) -> str:
        terms = {"packages": ",".join(self.packages), "dates_from": redact(self.dates_from)}
        given = (f"{name}={value}" for name, value in terms.items() if value)
        return " ".join([redact(self.url).rstrip("/"), *given])


@dataclass(frozen=True)
class Indexes:
    """Where packages come from, with uv's meaning of each option."""

    default: str = "https://pypi.org/simple"
    extra: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    registries: tuple[Registry, ...] = ()
    """The job's `[[indexes]]`, which are asked first."""

    @property
    def tied(self) -> dict[str, Registry]:
        return {name: registry for registry in self.registries for name in registry.packages}

    @property
    def general(self) -> list[Registry]:
        """The indexes that any package may come from, in the order in which they are asked."""
        plain = map(Registry, (*self.extra, self.default))
        return [*(registry for registry in self.registries if not registry.packages), *plain]

    def asked_for(self, package: str) -> list[Registry]:
        return [self.tied[package]] if package in self.tied else self.general

    @property
    def folders(self) -> list[Path]:
        return [Path(link) for link in self.find_links if "://" not in link]

    @property
    def pages(self) -> list[str]:
        return [link for link in self.find_links if "://" in link]

    @property
    def local_files(self) -> dict[Path, str]:
        """The wheels and sdists in the folders, each with the name of its package."""
        files = (path for folder in self.folders for path in sorted(folder.iterdir()))
        named = ((file, DISTRIBUTION.fullmatch(file.name)) for file in files)
        return {file: canonicalize_name(match[1]) for file, match in named if match}

    @property
    def identity(self) -> list[str]:
        """The addresses, by which keys told files apart before locks had hashes."""
        plain = map(Registry, (*self.extra, self.default, *self.pages))
        return [registry.identity for registry in (*self.registries, *plain)]

    def without_secrets(self, text: str) -> str:
        """The text without the indexes' logins, whole or in parts."""
        own = (url for r in self.registries for url in (r.url_with_login, r.dates_from))
        for url in map(urlsplit, (*own, *self.extra, self.default, *self.pages)):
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
    hashes: dict[str, dict[str, str]] | None = None
    """For each package that is downloaded, its file's name and SHA-256. Formats 1 to 3 had none."""
    known_as: str = ""
    """The digest under which a database from before hashes has attempts with these very files."""

    @cached_property
    def digest(self) -> str:
        """Its name in keys and in the database."""
        return self.known_as or self.content_digest

    @cached_property
    def content_digest(self) -> str:
        """The contents alone: two dates or two mirrors that give the same files are one."""
        if self.hashes is None:
            return self.address_digest
        return digest(self.interpreter, self.packages, self.hashes)

    @property
    def address_digest(self) -> str:
        """Its name before locks had hashes, when the indexes' addresses stood in for them."""
        return digest(self.interpreter, self.packages, self.origins)

    def dumps(self) -> str:
        return json.dumps(
            {
                "python": self.python,
                "interpreter": self.interpreter,
                "packages": self.packages,
                "origins": self.origins,
                "from_source": self.from_source,
                "as_of": self.as_of,
                "hashes": self.hashes,
                "known_as": self.known_as,
            }
        )

    @classmethod
    def loads(cls, text: str) -> Self:
        stored = json.loads(text)
        return cls(
            python=stored["python"],
            interpreter=stored["interpreter"],
            packages=stored["packages"],
            origins=stored["origins"],
            from_source=stored["from_source"],
            as_of=stored["as_of"],
            hashes=stored.get("hashes"),
            known_as=stored.get("known_as", ""),
        )


def is_url(version: str) -> bool:
    return ":" in version


def pin(package: str, version: str) -> str:
    return f"{package} @ {version}" if is_url(version) else f"{package}=={version}"
