"""HTTP requests to the indexes, with the user's logins, certificates and proxies."""

import ssl
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from http.client import responses
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
import urllib3
from packaging.utils import canonicalize_name
from pypi_simple import UnparsableFilenameError, parse_filename
from requests.adapters import HTTPAdapter, Retry

from matrix import host
from matrix.envs import index_settings
from matrix.envs.index_copy import copy_for, file_name, public
from matrix.envs.index_settings import IndexSettings
from matrix.envs.local_urls import path_of, response_from
from matrix.errors import InfrastructureError, InputError, NotStored

TIMEOUT = 60
RETRY = Retry(
    total=3, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504), raise_on_status=False
)
REFUSALS = (401, 403)
TRY_LATER = "Try again later, or give another --index-url."
Login = tuple[str, str]


class IndexClient:
    """Sends requests, and turns each way in which they fail into one plain sentence."""

    def __init__(self, indexes: IndexSettings) -> None:
        self._indexes = indexes
        self.copy = copy_for(indexes)
        self._insecure = index_settings.insecure_hosts()
        self._proxy = index_settings.pip_proxy()
        default, extra = index_settings.configured_indexes()
        self._with_logins = [
            *(entry.url_with_login for entry in indexes.entries),
            *(entry.dates_from for entry in indexes.entries),
            *(*indexes.extra, indexes.default, *indexes.pages, default or "", *extra),
        ]

    def login(self, url: str) -> Login | None:
        """The login for a URL: its own, that of the nearest index on its server, or ~/.netrc's."""
        known = [u for u in self._with_logins if "@" in u and server(u) == server(url)]
        known.sort(key=lambda index: not host.redact(url).startswith(host.redact(index)))
        for parts in map(urlsplit, (url, *known)):
            if parts.username or parts.password:
                return unquote(parts.username or ""), unquote(parts.password or "")
        return index_settings.netrc_login(urlsplit(url).hostname or "")

    @contextmanager
    def request(
        self,
        url: str,
        headers: Mapping[str, str] | None = None,
        *,
        method: str = "GET",
        anonymous: bool = False,
    ) -> Iterator[requests.Response]:
        """The response, whatever its status. Its body is read within the block."""
        if path := self.on_disk(url):
            with response_from(path, url) as response:
                yield response
            return
        parts = urlsplit(url)
        verify = self._insecure.isdisjoint({"*", parts.hostname, parts.netloc.rpartition("@")[2]})
        login = None if anonymous else self.login(url)
        try:
            with self._session.request(
                method,
                host.redact(url),
                headers=headers,
                auth=tuple(map(str.encode, login)) if login else _no_auth,  # type: ignore[arg-type]
                proxies={"all": self._proxy, parts.scheme: self._proxy} if self._proxy else None,
                verify=verify,
                timeout=TIMEOUT,
                stream=True,
            ) as response:
                yield response
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise index_error(url, _describe_failure(error)) from error

    def on_disk(self, url: str) -> Path | None:
        """The file that answers a URL without a request. Offline, it raises if there is none."""
        indexes, is_local = self._indexes, url.startswith("file:")
        is_copied = indexes.bundle or (indexes.offline and not is_local)
        if is_copied and (path := self.copy.file_at(url)):
            return path
        if indexes.offline and not is_local:
            raise self.lacking(url)
        return path_of(url) if is_local else None

    def lacking(self, url: str) -> NotStored:
        """The error for a file that an offline run does not have."""
        name = file_name(url).removesuffix(".metadata")
        addition = public(url)
        if not name.endswith((".conda", ".tar.bz2")):
            with suppress(UnparsableFilenameError):
                project, version, _ = parse_filename(name)
                addition = f"{canonicalize_name(project)}=={version}"
        return self._indexes.lacks(name, addition)

    def note_download(self, url: str, sha256: str = "") -> None:
        """Note a file that resolving or building needed, if a bundle is being gathered."""
        if self.copy.downloads is not None:
            self.copy.downloads[url] = sha256

    def keep_archive(self, url: str, path: Path) -> None:
        """Keep a file that every run downloads anew, so that an offline one has it."""
        if not self._indexes.offline:
            with path.open("rb") as file:
                sha256 = self.copy.keep_file(file_name(url), iter(lambda: file.read(1 << 20), b""))
            self.copy.keep_sha256(url, sha256)
            self.note_download(url, sha256)

    def check(self, url: str, response: requests.Response) -> None:
        """Raise unless the status is one of success."""
        if response.ok:
            return
        advice = TRY_LATER
        if response.status_code in REFUSALS:
            names = (r.token_env for r in self._indexes.entries if server(r.url) == server(url))
            if variable := next(filter(None, names), None):
                advice = f"Check ${variable}."
            elif self.login(url):
                advice = "Check the login that it is given."
            else:
                advice = "If it needs a login, put that in its URL or in ~/.netrc."
        status = f"{response.status_code} {responses.get(response.status_code, '')}".strip()
        raise index_error(url, f"answered {status}. {advice}")

    @cached_property
    def _session(self) -> requests.Session:
        if self._insecure:
            warnings.simplefilter("ignore", urllib3.exceptions.InsecureRequestWarning)
        session, adapter = requests.Session(), TlsAdapter(max_retries=RETRY, pool_maxsize=64)
        for scheme in ("http://", "https://"):
            session.mount(scheme, adapter)
        return session


class TlsAdapter(HTTPAdapter):
    """Trusts every authority that the system, uv or pip does. Requests takes only one bundle."""

    def build_connection_pool_key_attributes(
        self, request: requests.PreparedRequest, verify: Any, cert: Any = None
    ) -> Any:
        """The hook that Requests offers for a TLS context of one's own."""
        address, pool = super().build_connection_pool_key_attributes(request, bool(verify), cert)
        if address["scheme"] == "https":
            pool["ssl_context"] = self._verifying_context if verify else self._insecure_context
        return address, pool

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """Do nothing: the context verifies, and Requests would reload its bundle each time."""

    @cached_property
    def _verifying_context(self) -> ssl.SSLContext:
        context = _context()
        context.load_default_certs()
        trusted = (requests.utils.DEFAULT_CA_BUNDLE_PATH, *index_settings.ca_certificates())
        for path in map(Path, trusted):
            # uv reads every file of a folder; OpenSSL only those that are named by their hash.
            if path.is_dir() and any(path.glob("*.0")):
                context.load_verify_locations(capath=path)
                continue
            for file in path.iterdir() if path.is_dir() else [path]:
                with suppress(OSError):  # If it was needed, the failed connection says what to set.
                    context.load_verify_locations(file)
        return context

    @cached_property
    def _insecure_context(self) -> ssl.SSLContext:
        context = _context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def index_error(url: str, what: str) -> InfrastructureError:
    """The error that says what the index did at this URL, without its login or signature."""
    return InfrastructureError(f"the index at {host.redact(url).partition('?')[0]} {what}")


def server(url: str) -> tuple[str, str]:
    """The scheme, and the host with its port."""
    parts = urlsplit(url)
    address = parts.netloc.rpartition("@")[2].lower()
    return parts.scheme, address.removesuffix(":443" if parts.scheme == "https" else ":80")


def _context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if certificate := index_settings.client_certificate():
        try:
            context.load_cert_chain(Path(certificate).expanduser(), password="")
        except OSError as error:
            raise InputError(
                f"the client certificate {certificate} cannot be read. "
                "Give one PEM file with the certificate and its key."
            ) from error
    return context


def _no_auth(request: requests.PreparedRequest) -> requests.PreparedRequest:
    """Send no login. Given None, Requests would look for one itself."""
    return request


def _describe_failure(error: Exception) -> str:
    text = str(error)
    if isinstance(error, requests.exceptions.ProxyError):
        return "cannot be reached through the proxy. Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY."
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return "has a certificate that is not trusted. Set SSL_CERT_FILE to that of its authority."
    if isinstance(error, requests.exceptions.SSLError):
        return "refused a secure connection. If it wants a certificate, set SSL_CLIENT_CERT."
    reasons = {
        "NameResolutionError": "its name is not known",
        "Connection refused": "it refuses connections",
        "timed out": f"it gave no answer in {TIMEOUT} s",
        "redirects": "it redirects without end",
    }
    reason = next((said for sign, said in reasons.items() if sign in text), "the connection failed")
    return f"cannot be reached: {reason}. Check the address and the network, or try again later."
