"""Calls uv: on the host while only wheels are involved, in the sandbox once code may run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from packaging.utils import canonicalize_name
from uv import find_uv_bin

from matrix import host
from matrix.cache.interpreters import Interpreter
from matrix.cache.layout import Cache
from matrix.cache.lock import Indexes
from matrix.errors import InfrastructureError, Unresolvable
from matrix.sandbox.launch import Launch, Sandbox

if TYPE_CHECKING:
    from matrix.cache.shelf import Shelf

BUILD_SECONDS = 4 * 3600
BUILD_MEMORY = 64 << 30
NETWORK_VARIABLES = re.compile(
    r"(?i:(http|https|all|no)_proxy)|SSL_CERT_(FILE|DIR)|SSL_CLIENT_CERT"
    r"|UV_(HTTP_\w+|NATIVE_TLS|SYSTEM_CERTS|INSECURE_HOST|KEYRING_PROVIDER)"
)
# uv says "No solution found" for a refused login too, and "Failed to build" for a dead index.
OUTAGE = re.compile(
    r"\b(401 Unauthorized|403 Forbidden)|Failed to fetch|Request failed|error sending request"
    r"|HTTP status|network was disabled|No space left on device|Disk quota exceeded"
)
DATELESS = re.compile(r"^warning: `?(\w[\w.-]*?)-\d\S* is missing an upload date.*\n?", re.M)
VERDICT = re.compile(
    r"No solution found|Failed to (download and )?build|build backend returned an error"
    r"|[Tt]he wheel is invalid|does not appear to be a Python project"
)


@dataclass(frozen=True)
class Uv:
    cache: Cache
    sandbox: Sandbox
    indexes: Indexes
    dateless: set[str] = field(default_factory=set, compare=False)
    """The packages of which uv has passed over a file, for want of its upload time."""

    @property
    def platform(self) -> list[str]:
        """Wheels must suit the image's C library, which may be older than the host's."""
        return ["--python-platform=x86_64-manylinux_2_36"] if self.sandbox.kind == "docker" else []

    @property
    def refresh(self) -> list[str]:
        """uv remembers a folder's wheels by name, and a user's rebuild keeps its name."""
        names = set(self.indexes.local_files.values())
        return [f"--refresh-package={name}" for name in sorted(names)]

    @cached_property
    def shelf(self) -> "Shelf | None":
        if not self.indexes.registries:
            return None
        from matrix.cache.shelf import Shelf

        return Shelf(self.cache, self.indexes)

    def on_host(self, *arguments: str | Path) -> None:
        self.cache.lease()
        inherited = {k: v for k, v in host.VARIABLES.items() if not k.startswith("UV_")}
        done = host.call(
            [*host.TIED, find_uv_bin(), *arguments],
            variables=inherited | self._variables(self.cache.folder("uv")),
        )
        self._check(done.returncode, done.stderr)

    def in_sandbox(
        self,
        *arguments: str | Path,
        scratch: Path,
        python: Interpreter,
        image: str,
        readable: Sequence[Path] = (),
    ) -> None:
        """Run uv where it may build. It has a cache of its own, since a `setup.py` can write it."""
        self.sandbox.provide(image)
        builds = self.cache.folder("uv-builds") / re.sub(r"\W", "-", self.sandbox.identify(image))
        builds.mkdir(exist_ok=True)
        variables = self._variables(builds)
        certificates = [Path(v) for k, v in variables.items() if k.startswith("SSL_")]
        links = [*self.indexes.folders, *([self.shelf.folder] if self.shelf else [])]
        uv = Path(find_uv_bin()).resolve()
        shown = (uv, python.prefix, self.cache.folder("wheels"), *certificates, *links, *readable)
        launch = Launch(
            command=tuple(map(str, (uv, *arguments))),
            scratch=scratch,
            python=python.executable,
            image=image,
            variables=variables | {"UV_LINK_MODE": "copy"},
            readable=tuple(path for path in shown if path.exists()),
            writable=(builds,),
            network=True,
            timeout=BUILD_SECONDS,
            memory=BUILD_MEMORY,
        )
        ending = self.sandbox.run(launch)
        if ending.disk_full:
            raise InfrastructureError("the disk is full.")
        self._check(ending.exit_code, ending.log)

    def _variables(self, cache: Path) -> dict[str, str]:
        """Indexes go by variable, so that their credentials are in no process list."""
        urls = [registry.url_with_login for registry in self.indexes.general]
        if self.shelf:
            urls.insert(0, self.shelf.folder.as_uri())
        chosen = {
            **(self.shelf.variables if self.shelf else {}),
            "UV_CACHE_DIR": str(cache),
            "UV_NO_CONFIG": "1",
            "UV_NO_PROGRESS": "1",
            "UV_NO_WRAP": "1",
            "NO_COLOR": "1",
            "UV_PYTHON_DOWNLOADS": "never",
            "UV_DEFAULT_INDEX": urls[-1],
            "UV_INDEX": " ".join(urls[:-1]),
            "UV_FIND_LINKS": ",".join(
                link if "://" in link else Path(link).as_uri() for link in self.indexes.find_links
            ),
        }
        network = {k: v for k, v in host.VARIABLES.items() if NETWORK_VARIABLES.fullmatch(k)}
        return {name: value for name, value in (network | chosen).items() if value}

    def _check(self, exit_code: int | None, output: str) -> None:
        self.dateless.update(map(canonicalize_name, DATELESS.findall(output)))
        if exit_code != 0:
            _explain(exit_code, self.indexes.without_secrets(DATELESS.sub("", output).strip()))


def _explain(exit_code: int | None, output: str) -> NoReturn:
    said = output[-6000:]
    if exit_code in (1, 2) and VERDICT.search(output) and not OUTAGE.search(output):
        conflict = "No solution found" in output and "not found in the package reg" not in output
        raise Unresolvable(said, lasting=conflict)
    raise InfrastructureError(f"uv failed: {said or f'exit code {exit_code}'}")
