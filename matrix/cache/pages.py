"""Reads the files of a package from the indexes' pages, in JSON or HTML."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from urllib.parse import urlsplit

import requests
from packaging.utils import canonicalize_name, canonicalize_version
from pypi_simple import (
    ACCEPT_JSON_PREFERRED,
    DistributionPackage,
    ProjectPage,
    UnsupportedContentTypeError,
    UnsupportedRepoVersionError,
)
from requests.adapters import HTTPAdapter, Retry

from matrix.cache.lock import Indexes, Registry
from matrix.errors import InfrastructureError

TIMEOUT = 60
RETRY = Retry(total=3, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504))
FAULTS = (
    requests.RequestException,
    UnsupportedContentTypeError,
    UnsupportedRepoVersionError,
    ValueError,
)
Files = list[DistributionPackage]


class Pages:
    def __init__(self, indexes: Indexes) -> None:
        self._indexes = indexes
        self._session = requests.Session()
        self._session.headers["Accept"] = ACCEPT_JSON_PREFERRED
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=RETRY, pool_maxsize=16))

    def of_indexes(self, package: str) -> Files:
        """As in uv, the first index that knows the package is the only one that counts."""
        for registry in self._indexes.asked_for(package):
            if (files := self._page(registry, package)) is None:
                continue
            if registry.dates_from and not all(file.upload_time for file in files):
                return _dated(files, self._page(Registry(registry.dates_from), package) or [])
            return files
        return []

    def of_links(self, package: str) -> Files:
        files: Files = []
        for url in self._indexes.pages:
            with self._reading(package):
                response = self._session.get(url, timeout=TIMEOUT, headers={"Accept": "*/*"})
                response.raise_for_status()
                files += ProjectPage.from_html(package, response.content, response.url).packages
        return [file for file in files if is_of(file, package)]

    def _page(self, registry: Registry, package: str) -> Files | None:
        url = f"{registry.url.rstrip('/')}/{package}/"
        with self._reading(package):
            response = self._session.get(url, auth=registry.login, timeout=TIMEOUT)
            # pypiserver sends a client on to PyPI for whatever it lacks.
            is_other = registry.packages and _server(response.url) != _server(url)
            if response.status_code == 404 or is_other:
                return None
            if response.status_code in (401, 403) and registry.token_env:
                raise ValueError(f"{response.status_code} from {url}. Check ${registry.token_env}.")
            response.raise_for_status()
            return ProjectPage.from_response(response, package).packages

    @contextmanager
    def _reading(self, package: str) -> Iterator[None]:
        try:
            yield
        except FAULTS as error:
            said = self._indexes.without_secrets(str(error))
            raise InfrastructureError(
                f"the index did not give the releases of {package}: {said}"
            ) from error


def is_of(file: DistributionPackage, package: str) -> bool:
    return canonicalize_name(file.project or "") == package


def _server(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2].lower().removesuffix(":443").removesuffix(":80")


def _dated(files: Files, others: Files) -> Files:
    """Each file with the upload time of its namesake, or else the first of its release."""
    uploads = sorted((f.upload_time, f.filename, _public(f)) for f in others if f.upload_time)
    times = {key: time for time, *keys in reversed(uploads) for key in keys}
    return [
        replace(f, upload_time=f.upload_time or times.get(f.filename) or times.get(_public(f)))
        for f in files
    ]


def _public(file: DistributionPackage) -> str:
    """`2.5.1+cpu` was released with 2.5.1."""
    return canonicalize_version((file.version or "").partition("+")[0])
