"""Resolves a recipe into a lock, as it would have resolved when its pins were released.

Pins are resolved in layers, oldest first, each as of a week after its upload and with the layer
before it as preferences. That is what a user who upgraded one thing at a time would have got.
"""

import re
import zipfile
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import starmap
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from pypi_simple import DistributionPackage

from matrix.cache.files import snapshot
from matrix.digest import digest
from matrix.envs import cuda, sources
from matrix.envs.conda_specs import is_conda
from matrix.envs.installer import Installer
from matrix.envs.interpreters import Interpreter, interpreter
from matrix.envs.lock import Lock, Recipe, applies, is_url, pin, pinned_version
from matrix.envs.proxy import ProxySession
from matrix.envs.releases import Release, ReleaseIndex, may_suit
from matrix.errors import InfrastructureError, Unresolvable

SETTLING = timedelta(days=7)
RETRY_DELAYS = [timedelta(days=days) for days in (30, 90, 180, 365, 730)]
FEW_PINS = 8
"""With up to this many pins every layer is resolved. With more, layers may be skipped."""
Packages = dict[str, str]


def resolve(recipe: Recipe, installer: Installer, index: ReleaseIndex, now: datetime) -> Lock:
    """The lock of a recipe, with the hash of each file."""
    python = interpreter(installer.cache, recipe.python, installer.indexes)
    return Resolution(recipe, installer, index, now, python).lock()


@dataclass
class Resolution:
    """Resolves one recipe, and holds what is learned on the way."""

    recipe: Recipe
    installer: Installer
    index: ReleaseIndex
    now: datetime
    python: Interpreter
    from_source: set[str] = field(default_factory=set)
    undated: set[str] = field(default_factory=set)
    urls: dict[str, str] = field(default_factory=dict)
    """The source that each built wheel stands for."""
    overrides: list[str] = field(default_factory=list)
    """Requirements that win over what any package asks for."""
    asked: set[str] = field(default_factory=set)
    """The packages on whose pages the answer rests."""

    def lock(self) -> Lock:
        """Resolve the recipe."""
        wanted = map(Requirement, self.recipe.requirements)
        dates = {self._line(r): self._date(r) for r in wanted if applies(r, self.python.version)}
        if as_of := self.recipe.as_of:
            when = self.now if as_of == "now" else min(datetime.fromisoformat(as_of), self.now)
            packages = self._at_one_date(list(dates), when)
        else:
            packages, when = self._in_layers(dates)
        without = set(self.recipe.without)
        if self.recipe.cuda:
            packages = self._with_cuda(list(dates), packages, when)
            # A tool that lost a library might pass on the CPU, and the library take the blame.
            without = {name for name in without if not cuda.is_library(name)}
        packages = {
            name: self.urls.get(name, version)
            for name, version in sorted(packages.items())
            if name not in without
        }
        return Lock(
            python=self.recipe.python,
            interpreter=self.python.identity,
            packages=packages,
            origins=[*self.installer.indexes.identity, *self._local_contents(packages)],
            from_source=sorted(self.from_source & set(packages)),
            as_of=when.isoformat(),
            hashes=self.hashes(packages, self.from_source),
        )

    def pin_dates(self) -> list[datetime]:
        """The dates as of which the recipe's pins resolve."""
        wanted = map(Requirement, self.recipe.requirements)
        return [d for r in wanted if applies(r, self.python.version) and (d := self._date(r))]

    def hashes(self, packages: Packages, from_source: Collection[str]) -> dict[str, dict[str, str]]:
        """The names and hashes of the files that may be installed, for each downloaded package."""
        self.index.read(name for name, version in packages.items() if not is_url(version))
        sha256 = partial(self.installer.pages.sha256, cache=self.installer.cache)
        return {
            name: {"": sha256(version)}
            if is_url(version)
            else {
                file.filename: sha256(file.url, digests=file.digests)
                for file in self._files(name, version, name in from_source)
            }
            for name, version in packages.items()
            if not sources.is_source(version)
        }

    def _files(self, name: str, version: str, is_built: bool) -> list[DistributionPackage]:
        """The files that uv may choose from."""
        if not (release := self.index.releases(name).get(Version(version))):
            raise InfrastructureError(f"the index no longer has {name} {version}. Run again.")
        files = [file for file in release.files if (file.package_type == "sdist") == is_built]
        return [file for file in files if may_suit(file, self.python.minor)] or files

    def _in_layers(self, dates: Mapping[str, datetime | None]) -> tuple[Packages, datetime]:
        pins = sorted((when, line) for line, when in dates.items() if when)
        given = [datetime.fromisoformat(day) for day in [self.recipe.not_before] if day]
        when = max([*(day for day, _ in pins), *given], default=self.now)
        is_last_whole = len(pins) == len(dates) and all(when == day for day, _ in pins[-1:])
        packages = self._preferences(pins, len(pins) - is_last_whole, list(dates))
        try:
            return self._solve_whole(dates, when, packages), when
        except Unresolvable:
            if when == self.now:
                raise
        latest = self._solve_whole(dates, self.now, packages, lasting=True)
        for later in (when + step for step in RETRY_DELAYS if when + step < self.now):
            with suppress(Unresolvable):
                return self._solve_whole(dates, later, packages), later
        return latest, self.now

    def _preferences(
        self, pins: list[tuple[datetime, str]], layers: int, lines: list[str]
    ) -> Packages:
        """The versions after so many layers, to prefer for the packages that have no pin."""
        names = [canonicalize_name(Requirement(line).name) for _, line in pins]

        def layer(count: int, prefer: Packages) -> Packages | None:
            with suppress(Unresolvable):
                return self._solve([line for _, line in pins[:count]], pins[count - 1][0], prefer)
            return None

        def unpinned(packages: Packages, count: int) -> Packages:
            pinned = set(names[:count])
            return {name: version for name, version in packages.items() if name not in pinned}

        has_many = len(pins) > FEW_PINS
        if has_many:
            pinned = filter(pinned_version, map(Requirement, lines))
            exact = {canonicalize_name(requirement.name) for requirement in pinned}
            with suppress(Unresolvable):
                if self._solve(lines, pins[-1][0], {}).keys() <= exact.union(names):
                    return {}
        packages: Packages = {}
        done, step = 0, 1
        while done < layers:
            # Several layers are taken at once if together they change nothing but their pins.
            count = min(done + step, layers)
            found = layer(count, packages)
            is_unchanged = found is not None and unpinned(found, count) == unpinned(packages, count)
            if is_unchanged or count == done + 1:
                step = (count - done) * 2 if is_unchanged and has_many else 1
                packages, done = found or packages, count
            else:
                step = (count - done) // 2
        return packages

    def _at_one_date(self, lines: list[str], when: datetime) -> Packages:
        keep, otherwise = dict(self.recipe.keep), dict(self.recipe.otherwise)
        packages = self._solve_whole(lines, when, otherwise | keep)
        # What had to move should move to the other side's version, not to a third.
        moved = [n for n in otherwise if packages.get(n) not in (None, keep.get(n), otherwise[n])]
        if moved:
            with suppress(Unresolvable):
                pins = [pin(name, otherwise[name]) for name in moved if name not in self.urls]
                return self._solve_whole([*lines, *pins], when, otherwise | keep)
        return packages

    def _with_cuda(self, lines: list[str], packages: Packages, when: datetime) -> Packages:
        """Add each tool's CUDA as a layer of the tool's own date. The user's pins win."""
        needs = cuda.libraries({n: v for n, v in packages.items() if n not in self.recipe.without})
        if not needs:
            return packages
        self.undated.update(cuda.UNDATED_WHEELS)
        own = (r for r in map(Requirement, lines) if cuda.is_library(r.name))
        self.overrides = [str(r) for r in own if r.specifier or r.url]
        prefer = dict(self.recipe.otherwise) | dict(self.recipe.keep)
        for tool, libraries in needs.items():
            released = Requirement(pin(tool, packages[tool]))
            lines = [*lines, str(released), *libraries]
            if not self.recipe.as_of:
                with suppress(Unresolvable):
                    prefer |= self._solve(list(libraries), self._date(released) or when, {})
        found = self._solve_whole(lines, when, prefer | packages)
        cuda.refuse_overwriting(packages, found)
        if self.recipe.image != "cuda":  # Only for a step is the GPU's build our own choice.
            return found
        replaced = cuda.replaced_builds(found, [Requirement(line).name for line in lines])
        return {name: version for name, version in found.items() if name not in replaced}

    def _solve_whole(
        self, lines: Iterable[str], when: datetime, prefer: Packages, *, lasting: bool = False
    ) -> Packages:
        """Like `_solve`, but add setuptools, which old packages import without asking for it."""
        lines = list(lines)
        if Version(self.python.minor) < Version("3.12"):
            self.asked.add("setuptools")
            if any(r.file_for(self.python.version) for r in self._released("setuptools", when)):
                lines.append("setuptools")
        try:
            return self._solve(lines, when, prefer)
        except Unresolvable as error:
            error.lasting &= lasting or when < self.now
            raise

    def _released(self, package: str, when: datetime) -> list[Release]:
        return [r for r in self.index.releases(package).values() if (r.uploaded or when) <= when]

    def _solve(self, lines: list[str], when: datetime, prefer: Packages) -> Packages:
        while True:
            try:
                return self._compiled_once(lines, when, prefer) if lines else {}
            except Unresolvable as error:
                if not self._allow_builds(str(error), when):
                    raise

    def _allow_builds(self, reason: str, when: datetime) -> bool:
        """Allow the source builds that uv's error calls for. Returns whether any is new."""
        before = len(self.from_source)
        for name in re.findall(r"Wheels are required for `(\S+)`", reason):
            past = self._released(name, when)
            named = re.findall(rf"(?<![\w-]){re.escape(name)}[=<>]=([\w.!+]*\w)", reason)
            asked = [*past[-1:], *(r for r in past if str(r.version) in named)]
            if any(release.is_source_only for release in asked):
                self.from_source.add(name)
        return len(self.from_source) > before

    def _compiled_once(self, lines: list[str], when: datetime, prefer: Packages) -> Packages:
        """A memoised `_compile`: a sweep's recipes share each layer older than the varied pin."""

        def compiled() -> tuple[Packages, set[str]]:
            session = ProxySession(self.installer.pages, yanked=self.recipe.yanked)
            try:
                return self._compile(lines, when, prefer, session), session.asked
            finally:
                self.asked |= session.asked

        given = (lines, prefer, sorted(self.from_source), sorted(self.undated), self.overrides)
        key = (replace(self.recipe, requirements=()), when, digest(given))
        packages, asked = self.installer.pages.once(key, compiled)
        self.asked |= asked
        return packages

    def _compile(
        self, lines: list[str], when: datetime, prefer: Packages, session: ProxySession
    ) -> Packages:
        uv = self.installer.uv
        with self.installer.cache.scratch() as scratch:
            wanted, locked = scratch / "wanted.in", scratch / "locked.txt"
            wanted.write_text("\n".join(lines))
            preferred = (
                item for item in prefer.items() if not (is_url(item[1]) or is_conda(item[0]))
            )
            locked.write_text("\n".join(starmap(pin, preferred)))
            pins = [line for line in lines if "==" in line.partition(";")[0] or " @ " in line]
            overrides = [*pins * self.recipe.exact, *self.overrides]
            (scratch / "overrides.txt").write_text("\n".join(overrides))
            provided = dict(self.recipe.provided)
            constraints = [*self.recipe.constraints, *_stand_ins(provided, scratch)]
            (scratch / "constraints.txt").write_text("\n".join(constraints))
            command = [
                *("pip", "compile", str(wanted), f"--output-file={locked}", "--no-header"),
                *("--no-annotate", f"--python={self.python.executable}", *self.installer.platform),
                *(f"--exclude-newer={when.isoformat()}", "--only-binary=:all:"),
                *(f"--no-binary={name}" for name in self.from_source),
                *(f"--exclude-newer-package={name}=false" for name in self.undated),
                *[f"--overrides={scratch / 'overrides.txt'}"] * bool(overrides),
                *[f"--constraints={scratch / 'constraints.txt'}"] * bool(constraints),
                *uv.refresh_flags,
                *(f"--refresh-package={name}" for name in self._url_packages(lines)),
            ]
            if self.from_source:
                python, image = self.python, self.recipe.image
                uv.in_sandbox(
                    *command, scratch=scratch, python=python, image=image, session=session
                )
            else:
                uv.on_host(*command, session=session)
            found = map(Requirement, filter(None, locked.read_text().splitlines()))
            return {
                r.name: r.url or pinned_version(r) or "" for r in found if r.name not in provided
            }

    def _url_packages(self, lines: list[str]) -> list[str]:
        """The packages that are required by a URL, behind which another file may be by now."""
        direct = [Requirement(line) for line in lines if "@ http" in line]
        for requirement in direct:
            self.installer.pages.sha256(requirement.url or "", self.installer.cache)
        return [requirement.name for requirement in direct]

    def _line(self, requirement: Requirement) -> str:
        """The requirement as uv is given it: a source is replaced by the wheel built from it."""
        if (url := requirement.url) and (copy := self.installer.reachable(url)) != url:
            self.urls[canonicalize_name(requirement.name)] = url
            return str(requirement).replace(url, copy)
        if not (requirement.url and sources.is_source(requirement.url)):
            return str(requirement)
        wheel = sources.wheel(self.installer, requirement.url, self.python, self.recipe.image)
        name = canonicalize_name(wheel.name.partition("-")[0])
        self.urls[name] = requirement.url
        return f"{name}[{','.join(sorted(requirement.extras))}] @ {wheel.as_uri()}"

    def _date(self, requirement: Requirement) -> datetime | None:
        """The date as of which a pin resolves. Raises if it has no file for this Python."""
        uploaded = None
        if requirement.url:
            uploaded = sources.date(self.installer.cache, requirement.url)
        elif version := pinned_version(requirement):
            self.asked.add(name := canonicalize_name(requirement.name))
            if release := self.index.releases(name).get(Version(version)):
                if not (file := release.file_for(self.python.version)):
                    minor = self.python.minor
                    raise Unresolvable(f"{name} {version} has no wheel for Python {minor}.")
                if release.is_source_only:
                    self.from_source.add(name)
                if not (uploaded := file.upload_time):
                    self.undated.add(name)
        return min(uploaded.astimezone(UTC) + SETTLING, self.now) if uploaded else None

    def _local_contents(self, packages: Packages) -> list[str]:
        indexed = ((name, version) for name, version in packages.items() if not is_url(version))
        paths = {path.name: path for pair in indexed for path in self.index.local_files(*pair)}
        return [file.content for file in snapshot(self.installer.cache, paths)]


def _stand_ins(provided: Mapping[str, str], folder: Path) -> list[str]:
    """Constraints that tie each of conda's distributions to a wheel of its metadata alone."""
    lines = []
    for name, metadata in provided.items():
        version = re.findall(r"(?m)^Version: (.*)", metadata)[0]
        stem = f"{name.replace('-', '_')}-{version}"
        with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
        lines.append(f"{name} @ {path.as_uri()}")
    return lines
