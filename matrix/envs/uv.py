"""Calls uv: on the host while only wheels are involved, in the sandbox once code may run."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from uv import find_uv_bin

from matrix import host
from matrix.cache.directory import Cache
from matrix.envs.index_settings import IndexSettings
from matrix.envs.interpreters import Interpreter
from matrix.errors import BuildTimeout, InfrastructureError, Unresolvable
from matrix.sandbox.launch import Launch, Sandbox

if TYPE_CHECKING:
    from matrix.envs.pages import IndexPages
    from matrix.envs.proxy import ProxySession

BUILD_SECONDS = 4 * 3600
BUILD_MEMORY = 64 << 30
NETWORK_VARIABLES = re.compile(
    r"(?i:(http|https|all|no)_proxy)|SSL_CERT_(FILE|DIR)"
    r"|UV_(HTTP_\w+|NATIVE_TLS|SYSTEM_CERTS|INSECURE_HOST)"
)
# uv says "No solution found" for a refused login too, and "Failed to build" for a dead index.
OUTAGE = re.compile(
    r"\b(401 Unauthorized|403 Forbidden)|Failed to fetch|Request failed|error sending request"
    r"|HTTP status|network was disabled|No space left on device|Disk quota exceeded"
)
DATELESS = re.compile(r"^warning: \S+ is missing an upload date.*\n?", re.M)
UNRESOLVABLE = re.compile(
    r"No solution found|Failed to (download and )?build|build backend returned an error"
    r"|[Tt]he wheel is invalid|does not appear to be a Python project"
)


@dataclass(frozen=True)
class Uv:
    """Runs uv's commands, on the host or in the sandbox, with the proxy as its only index."""

    cache: Cache
    sandbox: Sandbox
    indexes: IndexSettings
    pages: "IndexPages"

    @property
    def refresh_flags(self) -> list[str]:
        """Flags to read local wheels again: uv caches them by name, and a rebuild keeps it."""
        names = set(self.indexes.local_files.values())
        return [f"--refresh-package={name}" for name in sorted(names)]

    def proxy_session(self, only: Mapping[str, Mapping[str, str]] | None = None) -> "ProxySession":
        """A view of the indexes for one call. The packages in `only` have just those files."""
        from matrix.envs.proxy import ProxySession

        return ProxySession(self.pages, only=only or {})

    def on_host(self, *arguments: str | Path, session: "ProxySession | None" = None) -> None:
        """Run uv on the host, where no package's code may run. It sees the indexes of `session`."""
        self.cache.lease()
        inherited = {k: v for k, v in host.VARIABLES.items() if not k.startswith("UV_")}
        with self.cache.scratch() as scratch, self._served(session, scratch) as served:
            done = host.call(
                [*host.DIE_WITH_PARENT, find_uv_bin(), *arguments],
                variables=inherited | self._variables(self.cache.folder("uv")) | served,
            )
        self._check(done.returncode, done.stderr)

    def in_sandbox(
        self,
        *arguments: str | Path,
        scratch: Path,
        python: Interpreter,
        image: str,
        readable: Sequence[Path] = (),
        session: "ProxySession | None" = None,
        seconds: float = BUILD_SECONDS,
    ) -> None:
        """Run uv where it may build. It has a cache of its own, since a `setup.py` can write it."""
        self.sandbox.provide(image)
        builds = self.cache.folder("uv-builds") / re.sub(r"\W", "-", self.sandbox.identify(image))
        builds.mkdir(exist_ok=True)
        variables = self._variables(builds)
        certificates = [Path(v) for k, v in variables.items() if k.startswith("SSL_")]
        links = self.indexes.folders
        uv = Path(find_uv_bin()).resolve()
        shown = (uv, python.prefix, self.cache.folder("wheels"), *certificates, *links, *readable)
        with self._served(session, scratch) as served:
            launch = Launch(
                command=tuple(map(str, (uv, *arguments))),
                scratch=scratch,
                python=python.executable,
                image=image,
                variables=variables | served | {"UV_LINK_MODE": "copy"},
                readable=tuple(path for path in shown if path.exists()),
                writable=(builds,),
                network=True,
                timeout=seconds,
                memory=BUILD_MEMORY,
            )
            ending = self.sandbox.run(launch)
        if ending.disk_full:
            raise InfrastructureError("the disk is full.")
        if ending.timed_out:
            raise BuildTimeout(f"the build took longer than {seconds:g} s.")
        self._check(ending.exit_code, ending.log)

    @contextmanager
    def _served(self, session: "ProxySession | None", scratch: Path) -> Iterator[dict[str, str]]:
        """Yield the variables that lead uv to the proxy. An error there overrides uv's result."""
        from matrix.envs.proxy import ADDRESS

        session = session or self.proxy_session()
        given = {name.lower(): value for name, value in sorted(host.VARIABLES.items())}
        direct = given.get("no_proxy", "").replace(",", " ").split()
        with session.served() as proxy:
            # In a file, since a build would take a variable for its own downloads. With one proxy
            # set there, uv reads the variables of none.
            https = "*" not in direct and given.get("https_proxy", given.get("all_proxy"))
            exempt = [name for name in direct if name != "*"]
            settings = {"http-proxy": proxy, "https-proxy": https, "no-proxy": exempt}
            lines = (f"{name} = {json.dumps(value)}" for name, value in settings.items() if value)
            (config := scratch / "proxy.toml").write_text("\n".join(lines))
            yield {"UV_CONFIG_FILE": str(config), "UV_DEFAULT_INDEX": f"{ADDRESS}/simple"}
        for fault in list(session.faults.values()):
            raise fault

    def _variables(self, cache: Path) -> dict[str, str]:
        chosen = {
            "UV_CACHE_DIR": str(cache),
            "UV_NO_CONFIG": "1",
            "UV_NO_PROGRESS": "1",
            "UV_NO_WRAP": "1",
            "NO_COLOR": "1",
            "UV_PYTHON_DOWNLOADS": "never",
            "UV_FIND_LINKS": ",".join(folder.as_uri() for folder in self.indexes.folders),
        }
        network = {k: v for k, v in host.VARIABLES.items() if NETWORK_VARIABLES.fullmatch(k)}
        return {name: value for name, value in (network | chosen).items() if value}

    def _check(self, exit_code: int | None, output: str) -> None:
        if exit_code == 0:
            return
        output = self.indexes.without_secrets(DATELESS.sub("", output).strip())
        said = output[-6000:]
        if exit_code in (1, 2) and UNRESOLVABLE.search(output) and not OUTAGE.search(output):
            raise Unresolvable(said, lasting="No solution found" in output)
        raise InfrastructureError(f"uv failed: {said or f'exit code {exit_code}'}")
