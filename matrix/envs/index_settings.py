"""Which indexes packages come from, and what the user's uv and pip settings say about them."""

import configparser
import netrc
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from packaging.utils import canonicalize_name

from matrix import host
from matrix.credentials import SHORTEST_SECRET
from matrix.errors import InputError
from matrix.host import redact

DISTRIBUTION = re.compile(r"(\w[\w.-]*?)-\d.*\.(whl|tar\.gz|zip)")
CHANNEL_TOKEN = re.compile(r"(https?://\S+?)/t/[^/\s]+/")
NO_DEFAULTS = "nodefaults"
"""Among the channels, this keeps conda-forge from being asked."""


class Token:
    """A secret that is pickled whole, for a cluster's nodes, but is never printed or stored."""

    def __init__(self, value: str = "") -> None:
        self.value = value

    def __repr__(self) -> str:
        return "****"


@dataclass(frozen=True)
class IndexEntry:
    """One package index: its URL, its token, and the packages that are tied to it."""

    url: str
    packages: tuple[str, ...] = ()
    """If it names any, they come from this index alone, and nothing else does."""
    dates_from: str = ""
    token_env: str = ""
    token: Token = field(default_factory=Token, compare=False)

    @property
    def login(self) -> tuple[str, str] | None:
        """The user and password that its token stands for."""
        user, colon, password = self.token.value.partition(":")
        return (user, password) if colon else ("__token__", user) if user else None

    @property
    def url_with_login(self) -> str:
        """Its URL with the token in it. Never print or store this."""
        login = ":".join(quote(part, safe="") for part in self.login or ())
        return self.url.replace("://", f"://{login}@", 1) if login else self.url

    @property
    def identity(self) -> str:
        """Its address and settings as one text, without secrets."""
        terms = {"packages": ",".join(self.packages), "dates_from": redact(self.dates_from)}
        given = (f"{name}={value}" for name, value in terms.items() if value)
        return " ".join([redact(self.url).rstrip("/"), *given])


@dataclass(frozen=True)
class CondaChannel:
    """One conda channel: a URL or a folder."""

    url: str
    """Without its login or token. A folder's is its absolute path."""
    template: str = ""
    """The URL as it was written, if that takes its secret from a `${VARIABLE}`."""
    token: Token = field(default_factory=Token, compare=False)
    """The whole URL, if that has a secret."""

    @classmethod
    def at(cls, url: str, template: str = "") -> "CondaChannel":
        """The channel at a URL that may hold a login, or anaconda.org's `/t/TOKEN/`."""
        public = without_token(url).rstrip("/")
        return cls(public, template, Token(url.rstrip("/") * (public != url.rstrip("/"))))

    @property
    def folder(self) -> Path | None:
        """Its folder, if it is one."""
        return Path(self.url) if self.url.startswith("/") else None

    @property
    def url_with_login(self) -> str:
        """Its URL with all its secrets. Never print or store this."""
        return self.token.value or self.url

    @property
    def url_with_token(self) -> str:
        """Its URL with the token in its path, but no login. Never print or store this."""
        return redact(self.url_with_login)

    def with_login(self, url: str) -> str:
        """The URL of one of its files, with its secrets."""
        return self.url_with_login + url[len(self.url) :] if url.startswith(self.url) else url

    def without_secrets(self, text: str) -> str:
        """A message about it, without its login or token."""
        return without_token(text) if self.token.value else text


def without_token(text: str) -> str:
    """The text without the logins and the `/t/TOKEN/` of the channels' URLs in it."""
    return CHANNEL_TOKEN.sub(r"\1/", redact(text))


CONDA_FORGE = CondaChannel("https://conda.anaconda.org/conda-forge")


@dataclass(frozen=True)
class IndexSettings:
    """Where packages come from, with uv's meaning of each option."""

    default: str = "https://pypi.org/simple"
    extra: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    entries: tuple[IndexEntry, ...] = ()
    """The job's `[[indexes]]`, which are asked first."""
    channels: tuple[CondaChannel, ...] = ()
    """The user's conda channels, which are asked before conda-forge."""

    @property
    def tied(self) -> dict[str, IndexEntry]:
        """The index of each package that may come from only one."""
        return {name: entry for entry in self.entries for name in entry.packages}

    @property
    def general(self) -> list[IndexEntry]:
        """The indexes that any package may come from, in the order in which they are asked."""
        plain = map(IndexEntry, (*self.extra, self.default))
        return [*(entry for entry in self.entries if not entry.packages), *plain]

    def asked_for(self, package: str) -> list[IndexEntry]:
        """The indexes that are asked for this package, in order."""
        return [self.tied[package]] if package in self.tied else self.general

    @property
    def folders(self) -> list[Path]:
        """The `--find-links` that are local folders."""
        return [Path(link) for link in self.find_links if "://" not in link]

    @property
    def pages(self) -> list[str]:
        """The `--find-links` that are URLs."""
        return [link for link in self.find_links if "://" in link]

    @property
    def local_files(self) -> dict[Path, str]:
        """The wheels and sdists in the folders, each with the name of its package."""
        files = (path for folder in self.folders for path in sorted(folder.iterdir()))
        named = ((file, DISTRIBUTION.fullmatch(file.name)) for file in files)
        return {file: canonicalize_name(match[1]) for file, match in named if match}

    @property
    def identity(self) -> list[str]:
        """The indexes' addresses, by which keys told files apart before locks had hashes."""
        plain = map(IndexEntry, (*self.extra, self.default, *self.pages))
        return [entry.identity for entry in (*self.entries, *plain)]

    def without_secrets(self, text: str) -> str:
        """The text without the indexes' logins, whole or in parts."""
        own = (url for r in self.entries for url in (r.url_with_login, r.dates_from))
        for url in map(urlsplit, (*own, *self.extra, self.default, *self.pages)):
            secret = url.password or url.username or ""
            for spelling in {secret, unquote(secret)} if len(secret) >= SHORTEST_SECRET else ():
                text = text.replace(spelling, "****")
        return redact(text)


def configured_indexes() -> tuple[str | None, list[str]]:
    """The default index and the further ones that uv is set to use, or if it has none, pip."""
    uv, pip = _uv_settings(), _pip_settings()
    tables = [table for table in uv.get("index", ()) if not table.get("explicit")]
    defaults = [
        *_words("UV_DEFAULT_INDEX", "UV_INDEX_URL"),
        *(f"{t.get('name', '')}={t.get('url')}" for t in tables if t.get("default")),
        *filter(None, [uv.get("index-url")]),
    ]
    extra = [
        *_words("UV_INDEX", "UV_EXTRA_INDEX_URL"),
        *(f"{t.get('name', '')}={t.get('url')}" for t in tables if not t.get("default")),
        *uv.get("extra-index-url", ()),
    ]
    defaults = defaults or pip.get("index-url", "").split()
    extra = extra or pip.get("extra-index-url", "").split()
    return next(_urls(defaults), None), list(_urls(extra))


def ca_certificates() -> list[str]:
    """The files and folders of certificates to trust beside the system's."""
    names = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
    given = [*(host.VARIABLES.get(name, "") for name in names), _pip_settings().get("cert", "")]
    return list(dict.fromkeys(path for paths in given for path in paths.split(":") if path))


def client_certificate() -> str | None:
    """The file with the certificate and key by which an index knows this user."""
    return host.VARIABLES.get("SSL_CLIENT_CERT") or _pip_settings().get("client-cert")


def insecure_hosts() -> set[str]:
    """Each `host` or `host:port` whose certificate is not to be checked."""
    given = [
        *_words("UV_INSECURE_HOST"),
        *_uv_settings().get("allow-insecure-host", ()),
        *_pip_settings().get("trusted-host", "").split(),
    ]
    return {name.rpartition("://")[2].rstrip("/").lower() for name in given}


def pip_proxy() -> str | None:
    """The proxy that pip is set to use, in place of the usual variables."""
    return _pip_settings().get("proxy")


def netrc_login(hostname: str) -> tuple[str, str] | None:
    """The login for this host. Requests would look in the HOME that Ray was given."""
    with suppress(OSError, netrc.NetrcParseError, UnicodeError):
        path = Path(host.VARIABLES.get("NETRC") or _home() / ".netrc").expanduser()
        if entry := netrc.netrc(path).authenticators(hostname):
            return entry[0] or entry[1], entry[2]
    return None


def _urls(entries: list[str]) -> Iterator[str]:
    """Each `URL` or `NAME=URL` that is no folder, with the login that uv's variables give it."""
    for entry in entries:
        if match := re.fullmatch(r"(?:([\w.-]*)=)?(https?://)(.+)", entry):
            prefix = "UV_INDEX_" + re.sub(r"\W", "_", match[1] or "").upper()
            parts = [host.VARIABLES.get(f"{prefix}_{p}", "") for p in ("USERNAME", "PASSWORD")]
            login = ":".join(quote(part, safe="") for part in parts) + "@" if any(parts) else ""
            yield match[2] + login + (match[3].rpartition("@")[2] if login else match[3])


def _words(*variables: str) -> list[str]:
    return [word for name in variables for word in host.VARIABLES.get(name, "").split()]


def _home() -> Path:
    return Path(host.VARIABLES.get("HOME") or Path.home())


def _config_folders() -> list[Path]:
    """The XDG configuration folders: the system's, then the user's."""
    system = (host.VARIABLES.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    return [*map(Path, system), Path(host.VARIABLES.get("XDG_CONFIG_HOME") or _home() / ".config")]


def _pip_settings() -> dict[str, str]:
    """The settings of `pip install`. Later files win, and variables win over files."""
    *system, user = (folder / "pip/pip.conf" for folder in _config_folders())
    chosen = host.VARIABLES.get("PIP_CONFIG_FILE", "")
    files = [*system, Path("/etc/pip.conf")]
    files += [] if chosen and Path(chosen).exists() else [_home() / ".pip/pip.conf", user]
    files += [Path(venv, "pip.conf") for venv in [host.VARIABLES.get("VIRTUAL_ENV")] if venv]
    parser = configparser.RawConfigParser()
    for file in [] if chosen == "/dev/null" else [*files, Path(chosen)]:
        try:
            parser.read(file, encoding="utf-8")
        except (configparser.Error, UnicodeError) as error:
            raise InputError(
                f"pip's settings in {file} cannot be read. Mend the file, "
                "or set PIP_CONFIG_FILE=/dev/null."
            ) from error
    items = [i for name in ("global", "install") if name in parser for i in parser.items(name)]
    items += [(k[4:], v) for k, v in host.VARIABLES.items() if k.startswith("PIP_") and v]
    return {name.lower().replace("_", "-"): value for name, value in items}


def _uv_settings() -> dict[str, Any]:
    """The settings of `uv pip`. Lists are joined, the project's first; else the nearest wins."""
    if chosen := host.VARIABLES.get("UV_CONFIG_FILE"):
        tables = [_uv_table(Path(chosen))]
    elif host.VARIABLES.get("UV_NO_CONFIG", "").lower() in ("1", "true", "yes", "on"):
        tables = []
    else:
        folders = (Path.cwd(), *Path.cwd().parents)
        near = (_uv_table(f / name) for f in folders for name in ("uv.toml", "pyproject.toml"))
        others = (_uv_table(f / "uv/uv.toml") for f in (Path("/etc"), *_config_folders()))
        tables = [*others, next(filter(None, near), {})]
    settings: dict[str, Any] = {}
    for table in tables:
        for name, value in (*table.items(), *table.get("pip", {}).items()):
            settings[name] = [*value, *settings.get(name, ())] if type(value) is list else value
    return settings


def _uv_table(file: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8"))
    except OSError:
        return {}
    except ValueError as error:
        if file.name == "pyproject.toml":
            return {}  # As uv does: it may be any project's, in any state.
        raise InputError(f"{file}: {error}. Mend it, or set UV_NO_CONFIG=1.") from error
    return dict(table.get("tool", {}).get("uv", {})) if file.name == "pyproject.toml" else table
