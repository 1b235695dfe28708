"""Carries out `matrix bundle`: resolve, state the size, and store."""

import asyncio
import platform
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from matrix import host
from matrix.bisection.run import search_context
from matrix.bundle import itself
from matrix.bundle.contents import BundleContents, size_on_disk
from matrix.bundle.needs import LockSurvey
from matrix.config.ends import FileEnds, PinnedEnds
from matrix.config.job import Job
from matrix.config.offline import MARK, checked_bundle
from matrix.config.options import Options
from matrix.config.requirements import parse, parse_conda
from matrix.db.database import open_database
from matrix.envs import cuda
from matrix.envs.catalog import Catalog
from matrix.envs.conda_specs import is_conda
from matrix.envs.index_copy import IndexCopy, copy_for
from matrix.envs.installer import Installer
from matrix.envs.lock import Lock, Recipe, pin
from matrix.errors import InfrastructureError, InputError, Unplaceable, Unresolvable
from matrix.executor.devices import Device, ResourceDemand
from matrix.executor.executor import Executor
from matrix.executor.nodes import LocalNode, LocalRay
from matrix.formatting import count, format_bytes
from matrix.progress import Progress
from matrix.runner.session import Session
from matrix.runner.setup import Setup, set_up
from matrix.sandbox.kinds import open_sandbox

RESOLVERS = 8


@dataclass(frozen=True, kw_only=True)
class BundleRequest:
    """What `matrix bundle` is asked for, beyond the job."""

    output: Path
    ends: PinnedEnds | FileEnds | None
    frozen: Sequence[str]
    search: bool
    driver: str
    additions: Sequence[str]
    with_matrix: bool


@dataclass(frozen=True, kw_only=True)
class BundleSummary:
    """What a bundle needs, and what of that it did not have. It is the `--json` document."""

    bundle: str
    environments: int
    files: int
    new_files: int
    new_images: list[str]
    new_bytes: int
    total_bytes: int
    install: str | None
    """The command that installs matrix from it."""


class OtherMachine(Executor):
    """Stands for the machine that will run the job: it has every device, and executes nothing."""

    driver_version = ""

    def start_nodes(self) -> None:
        """There are none to start."""

    def provide_image_ahead(self, image: str) -> None:
        """Images are gathered once the size has been stated."""

    def hardware(self, demand: ResourceDemand) -> Device | None:
        """A device with the driver that was given, or else this machine's."""
        if not demand.kind:
            return None
        if not self.driver_version:
            with suppress(Unplaceable):
                return super().hardware(demand)
            if demand.kind == "gpu":
                self._progress.notice(
                    "This machine has no such GPU. --driver VERSION gets the conda packages "
                    "for the other's, and leaves out what that cannot run."
                )
        driver = self.driver_version if demand.kind == "gpu" else ""
        return Device(name=demand.kind, kinds=(demand.kind,), model=demand.model, driver=driver)


def gather(job: Job, options: Options, request: BundleRequest) -> BundleSummary:
    """Add to the bundle all that the job can need. With `--dry-run`, only say how much that is."""
    folder, progress = _checked_output(request.output), Progress()
    if job.indexes.offline:
        raise InputError("a bundle is gathered with a network. Unset UV_OFFLINE, or uv's offline.")
    if not re.fullmatch(r"(\d{3}(\.\d+)*)?", request.driver):
        raise InputError(f'--driver: "{request.driver}" is no driver version such as 550.54.15.')
    copy_for(job.indexes).downloads = {}
    setup = set_up(job, options.db.resolve(), progress.notice, request.frozen)
    with _planning(setup, options, progress, request.driver) as session:
        with progress.live():
            locks = asyncio.run(_locks(session, request))
        bundle, installer = IndexCopy(folder, is_bundle=True), session.planner.locks.installer
        contents = BundleContents(bundle=bundle, installer=installer, index=setup.index)
        _fill(contents, setup, locks, request)
        files, images = contents.missing_files(), contents.missing_images()
        size = sum(file.size or 0 for file in files) + sum(images.values())
        environments = len({lock.content_digest for lock in locks.values()})
        unknown = sum(file.size is None for file in files)
        progress.notice(
            f"{count(environments, 'environment')} of {count(len(contents.files), 'file')}. "
            f"To add: {count(len(files), 'file')} and {count(len(images), 'image')}, "
            f"{format_bytes(size)}" + f" without {unknown:,} of unknown size" * bool(unknown) + "."
        )
        if not options.dry_run:
            _check_room(folder, size)
            contents.store(files, images)
    links = ("--find-links", str(folder / "files"), "-r", str(folder / itself.REQUIREMENTS))
    return BundleSummary(
        bundle=str(folder),
        environments=environments,
        files=len(contents.files),
        new_files=len(files),
        new_images=list(images),
        new_bytes=size,
        total_bytes=size_on_disk(folder),
        install=shlex.join(["pip", "install", "--no-index", *links])
        if request.with_matrix
        else None,
    )


@contextmanager
def _planning(setup: Setup, options: Options, progress: Progress, driver: str) -> Iterator[Session]:
    """A session with an empty database, so that no stored lock hides what resolving needs."""
    cache, threads = setup.cache, ThreadPoolExecutor(RESOLVERS)
    with (
        cache.scratch() as scratch,
        open_database(scratch / "plan.db", create=True) as db,
        open_sandbox(options.sandbox, cache.folder("runs"), lambda _: None) as sandbox,
    ):
        installer = Installer(cache, sandbox, setup.job.indexes)
        node = LocalNode(installer, threads)
        executor = OtherMachine(node, LocalRay(node), progress, is_pinned=False)
        executor.driver_version = driver
        try:
            yield Session(setup, options, db, progress, "bundle", installer, executor)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            host.end_calls()


async def _locks(session: Session, request: BundleRequest) -> dict[Recipe, Lock]:
    """Every lock that the run can need. An outage is raised: it must not leave a silent gap."""
    context, ends = search_context(session), request.ends
    survey = LockSurvey(context=context, references=session.references)
    if isinstance(ends, FileEnds):
        await survey.of_files(ends)
    else:
        await survey.of_axes(
            search=request.search, outwards=ends.bad if ends and not ends.good else ()
        )
    for text in request.additions:
        if line := _requirement(text):
            await survey.of_requirement(line)
    locks = {}
    for recipe in context.locks.begun:
        with suppress(Unresolvable):
            locks[recipe] = await context.locks.lock(recipe)
    return locks


def _requirement(text: str) -> str | None:
    """What `--add` gives, as a line of a recipe. A Python and a file's URL are none."""
    if text.startswith("python==") or re.match(r"\w+://", text):
        return None
    return str(parse_conda(text, "--add") if is_conda(text) else parse(text, "--add"))


def _fill(
    contents: BundleContents, setup: Setup, locks: dict[Recipe, Lock], request: BundleRequest
) -> None:
    for recipe, lock in locks.items():
        # Even one that this driver cannot run is resolved there, to find that out.
        contents.add_python(recipe.python)
        if not (recipe.cuda and cuda.gpu_mismatch(lock.packages, request.driver, "")):
            contents.add_lock(lock, recipe.image)
    for python in setup.layouts.pythons.values():
        contents.add_python(python)
    catalog = Catalog(index=setup.index, cache=setup.cache, pre=setup.job.pre, now=setup.now)
    for text in request.additions:
        contents.add_named(text, catalog)
    if request.with_matrix:
        pins, (name, wheel) = itself.dependencies(), itself.own_wheel()
        for package, version in pins.items():
            contents.add_wheel(package, version, platform.python_version())
        lines = [pin(itself.NAME, name.split("-")[1]), *map(pin, pins, pins.values())]
        contents.entries[f"files/{name}"] = wheel
        contents.entries[itself.REQUIREMENTS] = "\n".join([*lines, ""]).encode()


def _checked_output(given: Path) -> Path:
    folder = given.expanduser().resolve()
    if (folder / MARK).exists():
        return checked_bundle(folder)
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"--output: {given} exists, and is no bundle. Give a new or empty folder.")
    return folder


def _check_room(folder: Path, size: int) -> None:
    free = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
    if free < size:
        raise InfrastructureError(
            f"{folder} has room for {format_bytes(free)}. Narrow the axes, or change --output."
        )
