"""Turns a commit into a probe: the bad side's chain, with the package as built from that commit."""

import asyncio
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from urllib.parse import quote

from matrix import host
from matrix.diagnosis.blame.history import History
from matrix.diagnosis.blame.package import BlamedPackage, InstalledRelease, NoCommit
from matrix.diagnosis.workaround.probes import Probe, ProbeRunner, StoredChain
from matrix.envs import sources
from matrix.envs.interpreters import interpreter_of
from matrix.envs.lock import Lock, Recipe, is_url, pin
from matrix.errors import BuildTimeout, InfrastructureError, Unresolvable
from matrix.executor.task import TaskSpec
from matrix.formatting import clip, format_bytes, short
from matrix.progress import Progress
from matrix.runner.locks import LockResolver

MAX_NATIVE_BYTES = 100 << 20
SLOW_TO_BUILD = re.compile(
    r"(onnxruntime|ort-nightly|tensorflow|tf-nightly|tflite-runtime|ai-edge-litert|torch|jaxlib"
    r"|openvino|apache-tvm|tlcpack|mlc-ai|iree)(-.*)?"
)
"""With compiled code, these take hours, or are not built by pip alone."""
ERROR_LINE = re.compile(r"^[\s│]*(\S*(?:Error|Exception)\b.*|.*\berror\b.*)", re.M)


def check_buildable(package: BlamedPackage, releases: Iterable[InstalledRelease]) -> None:
    """Raise `NoCommit` if it is plain without trying that its commits cannot be built in time."""
    name, native = package.name, max(release.native_bytes for release in releases)
    if name == "python" or name != package.project:
        raise NoCommit(f"{name} is not installed from a wheel, so no commit was built.")
    if native > MAX_NATIVE_BYTES or (native and SLOW_TO_BUILD.fullmatch(name)):
        raise NoCommit(f"{name} takes too long to build ({format_bytes(native)} of compiled code).")


@dataclass(kw_only=True)
class CommitBuilder:
    """Builds each commit once, and remembers why some cannot be tested."""

    history: History
    package: BlamedPackage
    folder: str | None
    """The package's folder in the later release."""
    is_native: bool
    seconds: float
    """For each build."""
    bad: StoredChain
    good: StoredChain
    probes: ProbeRunner
    locks: LockResolver
    progress: Progress
    untestable: dict[str, str] = field(default_factory=dict)
    """What is wrong with each commit that says nothing about the finding."""
    _probes: dict[str, asyncio.Task[Probe | None]] = field(default_factory=dict)

    @property
    def tried(self) -> list[str]:
        """The commits whose builds were asked for."""
        return list(self._probes)

    async def probe(self, sha: str) -> Probe | None:
        """The probe of a commit; None if it cannot be built or installed."""
        if sha not in self._probes:
            self._probes[sha] = asyncio.create_task(self._probe(sha))
        return await self._probes[sha]

    async def _probe(self, sha: str) -> Probe | None:
        name = self.package.name
        tasks = [task for task in self.bad.tasks if task.stage in self.package.stages]
        try:
            with self.progress.doing(f"building {name} {short(sha)}"):
                url = await self.locks.in_thread(partial(self._url, sha))
                specs = {t.stage: await self._spec(t.stage, t.spec, url) for t in tasks}
        except (Unresolvable, BuildTimeout) as error:
            self.untestable[sha] = f"does not build: {_gist(str(error))}"
            self.progress.notice(f"{name} {short(sha)} {self.untestable[sha]}")
            return None
        axes = tuple((axis, sha if axis == name else value) for axis, value in self.bad.axes)
        chain = replace(self.bad.with_specs(specs), name=f"{name} {short(sha)}", axes=axes)
        return await self.probes.probe(chain, changed=specs)

    def _url(self, sha: str) -> str:
        folder = self.history.project_folder(sha, self.package.name, self.folder)
        if folder is None:
            raise Unresolvable("it has no pyproject.toml or setup.py.")
        url = host.redact(self.history.repository.url)
        return f"git+{url}@{sha}" + f"#subdirectory={quote(folder)}" * bool(folder)

    async def _spec(self, stage: str, spec: TaskSpec, url: str) -> TaskSpec:
        await self.locks.in_thread(partial(self._build, spec, url))
        other = next((t.spec.lock for t in self.good.tasks if t.stage == stage), spec.lock)
        try:
            lock = await self.locks.lock(self._recipe(spec, other, url, may_follow=True))
        except Unresolvable:
            lock = await self.locks.lock(self._recipe(spec, other, url, may_follow=False))
        if lock.packages.get(self.package.name) != url:
            raise Unresolvable(f"its wheel is not one of {self.package.name}")
        return replace(spec, lock=lock)

    def _build(self, spec: TaskSpec, url: str) -> None:
        """Put the wheel into the cache, where the resolver and the nodes will find it."""
        installer = self.locks.installer
        python = interpreter_of(installer.cache, spec.lock)
        image = "compilers" if self.is_native and spec.image == "cpu" else None
        try:
            sources.wheel(
                installer, url, python, spec.image, build_image=image, seconds=self.seconds
            )
        except InfrastructureError as error:
            if "submodule" in str(error).lower():  # Those of old commits have often moved.
                raise Unresolvable(str(error)) from error
            raise

    def _recipe(self, spec: TaskSpec, other: Lock, url: str, *, may_follow: bool) -> Recipe:
        """The bad side's lock with the commit, whatever version its wheel claims to be.

        With `may_follow`, a package on which the sides differ moves if the commit requires that.
        """
        lock, name = spec.lock, self.package.name
        bad, good = ({n: v for n, v in x.packages.items() if n != name} for x in (lock, other))
        free = {n for n, v in bad.items() if may_follow and good.get(n) != v and not is_url(v)}
        lines = (n if n in free else pin(n, v) for n, v in bad.items())
        return Recipe(
            python=lock.python,
            requirements=tuple(sorted([*lines, pin(name, url)])),
            image=spec.image,
            as_of=max(lock.as_of, other.as_of, key=datetime.fromisoformat),
            exact=True,
            keep=tuple(item for item in bad.items() if item[0] in free),
            otherwise=tuple(item for item in good.items() if not is_url(item[1])),
        )


def _gist(output: str) -> str:
    """The line of a build's output that is likeliest to say what went wrong."""
    errors = [line for line in ERROR_LINE.findall(output) if "hint:" not in line]
    exceptions = [line for line in errors if re.match(r"\S*(Error|Exception)\b", line)]
    return clip(" ".join((exceptions or errors or [output])[-1].split()), 200)
