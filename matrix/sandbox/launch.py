"""The `Sandbox` protocol, with the `Launch` that it takes and the `Ending` that it returns."""

import json
import os
import re
import stat
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import ClassVar, Protocol

from matrix import host, liveness
from matrix.sandbox import filesystems, images
from matrix.steps.switches._switch import RECORD

HostCommand = tuple[list[str], Mapping[str, str]]
"""A command line and its variables."""
SUPERVISOR = Path(__file__).with_name("supervisor.py")
LOG_LIMIT = 32 << 20
REPORT_LIMIT = 4096
PROCESS_LIMIT = 1024
DISK_LIMIT = 64 << 30
HEARTBEAT_SECONDS = 1
MAX_MISSED_HEARTBEATS = 20
VULKAN_DRIVER_VARIABLES = {"VK_DRIVER_FILES", "VK_ADD_DRIVER_FILES", "VK_ICD_FILENAMES"}
PYTEST_FOUND_NOTHING = "[matrix: pytest's exit code 5 means that it collected no test]"
ENDS_IN_PYTEST = re.compile(
    r"(^|[;&\n] *|-c |-m |exec )(\w+=\S* )*(\S*/)?py\.?test( [^;&|\n]*)?\s*$"
)


@dataclass(frozen=True, kw_only=True)
class GrantedDevices:
    """The devices that a command may use: NVIDIA's ids, device files, and names to tell it."""

    gpus: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    has_vulkan_hardware: bool = False

    def variables(self, *, contained: bool) -> dict[str, str]:
        """The variables that name these devices, and that hide all others from a plain process."""
        variables = {"MATRIX_DEVICES": " ".join(self.names)}
        if self.has_vulkan_hardware:
            variables["MATRIX_VULKAN"] = "hardware"
            found_by = () if contained else host.VARIABLES.keys() & VULKAN_DRIVER_VARIABLES
            variables |= {name: host.VARIABLES[name] for name in found_by}
        elif not contained:
            variables["VK_LOADER_DRIVERS_SELECT"] = "*lvp*"
        return variables if contained else variables | {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)}


@dataclass(frozen=True, kw_only=True)
class Ending:
    """How a command ended: its log, its exit, the limit that it met, and what it used."""

    log: str
    exit_code: int | None = None
    signal: int | None = None
    timed_out: bool = False
    out_of_memory: bool = False
    disk_full: bool = False
    disk_was_low: bool = False
    """Whether, at some moment, a disk that it could write to was nearly out of space or inodes."""
    disk_has_quota: bool = False
    seconds: float = 0
    cpu_seconds: float = 0
    peak_mb: float = 0
    switch_record: str = ""
    """What the start-up hook of `matrix workaround` or `explain` wrote, if the command had it."""
    cpu_model: str = ""
    """The model of the node's processor."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    """A command and all that it may touch. Each path is the same inside and outside."""

    command: tuple[str, ...]
    scratch: Path
    """A private, writable folder. The command starts in its `work` subfolder."""
    python: Path
    """An interpreter among `readable`, for the supervisor."""
    image: str
    timeout: float
    memory: int
    disk: int = DISK_LIMIT
    wrapper: tuple[str, ...] = ()
    """A program that is given the command, sets up its variables, and becomes it."""
    variables: Mapping[str, str] = field(default_factory=dict)
    path: tuple[Path, ...] = ()
    libraries: tuple[Path, ...] = ()
    readable: tuple[Path, ...] = ()
    writable: tuple[Path, ...] = ()
    network: bool = False
    devices: GrantedDevices = GrantedDevices()

    def write_config(
        self, *, liveness_file: Path, contained: bool, has_cgroup: bool = False
    ) -> Path:
        """Lay out the scratch folder, and write the file that the supervisor takes.

        Unless `has_cgroup` says that the kernel limits its memory, the supervisor does.
        """
        for name in ("work", "home", "tmp", "control"):
            (self.scratch / name).mkdir(exist_ok=True)
        variables = {
            "HOME": str(self.scratch / "home"),
            "TMPDIR": "/tmp" if contained else str(self.scratch / "tmp"),
            "LANG": "C.UTF-8",
            "USER": "matrix",
            **self.variables,
            **self.devices.variables(contained=contained),
        }
        config = {
            "command": self.command,
            "started": (*self.wrapper, *self.command),
            "folder": str(self.scratch / "work"),
            "variables": variables,
            "path": [str(folder) for folder in self.path],
            "libraries": [str(folder) for folder in self.libraries],
            "disk": self.disk,
            "processes": PROCESS_LIMIT,
            "timeout": self.timeout,
            "memory": self.memory,
            "log_limit": LOG_LIMIT,
            "liveness_files": [str(liveness_file), str(self.scratch / "lifeline")],
            "heartbeat": {"seconds": HEARTBEAT_SECONDS, "max_missed": MAX_MISSED_HEARTBEATS},
            "contained": contained,
            "has_cgroup": has_cgroup,
            "is_users_image": contained and not images.is_ours(self.image),
        }
        # Room for the report is taken now, since the stage may leave no block or inode for it.
        (self.scratch / "control" / "report.json").write_text(" " * REPORT_LIMIT)
        path = self.scratch / "control" / "config.json"
        path.write_text(json.dumps(config))
        return path

    @contextmanager
    def hold_liveness_file(self) -> Iterator[None]:
        """Make the command end with this block, even if the engine has lost sight of it."""
        descriptor = liveness.hold(self.scratch / "lifeline")
        try:
            yield
        finally:
            os.close(descriptor)

    @contextmanager
    def heartbeat(self, liveness_file: Path) -> Iterator[None]:
        """Keep changing a file while the run lives, for a container that cannot see our locks."""
        done = threading.Event()

        def beat() -> None:
            for number in count():
                with suppress(OSError):  # On a full disk.
                    os.pwrite(file.fileno(), b"%20d" % number, 0)
                if done.wait(HEARTBEAT_SECONDS) or not liveness.is_held(liveness_file):
                    return

        with (self.scratch / "heartbeat").open("wb") as file:
            thread = threading.Thread(target=beat, daemon=True)
            thread.start()
            try:
                yield
            finally:
                done.set()
                thread.join()

    def log(self) -> str:
        """What the command has printed, as the supervisor kept it."""
        return read_untrusted(self.scratch / "control" / "log", 2 * LOG_LIMIT)

    def ending(self) -> Ending | None:
        """The supervisor's report, or None if it did not live to write one."""
        text = read_untrusted(self.scratch / "control" / "report.json", REPORT_LIMIT)
        if not text.strip():
            return None
        log, report = self.log(), json.loads(text)
        # With -qq it prints nothing that would tell its exit code from another program's.
        if report.get("exit_code") == 5 and ENDS_IN_PYTEST.search(" ".join(self.command)):
            log += "" if re.search(r" in [\d.]+ ?s", log) else f"\n{PYTEST_FOUND_NOTHING}\n"
        has_quota = report.get("exit_code") != 0 and filesystems.may_have_quota(self.scratch)
        record = read_untrusted(self.scratch / RECORD, LOG_LIMIT)
        return Ending(log=log, disk_has_quota=has_quota, switch_record=record, **report)


class Sandbox(Protocol):
    """Runs commands under limits. Each kind has a line in `kinds.SANDBOXES`."""

    kind: ClassVar[str]
    is_container: ClassVar[bool]
    """Whether a command sees an image and its own files, and not the host's."""

    def __init__(self, liveness_file: Path) -> None:
        """Every command ends once nobody holds this file."""

    @staticmethod
    def why_unusable() -> str | None:
        """What this node lacks for it, if anything."""

    def identify(self, image: str) -> str:
        """What the image contributes to a key, without building it."""

    def provide(self, image: str) -> None:
        """Build the image if it is missing."""

    def run(self, launch: Launch) -> Ending:
        """Run the command to its end."""

    def interactive(self, launch: Launch, *, tty: bool) -> AbstractContextManager[HostCommand]:
        """What to call on the host so that the command has our terminal, and no time limit."""

    def clean_up(self, liveness_file: Path) -> bool:
        """Remove whatever the run with this liveness file left behind. Returns whether it could."""


def read_untrusted(path: Path, limit: int) -> str:
    """The text of a file that a stage could have replaced; empty unless it is a plain file."""
    if not os.path.lexists(path) or not stat.S_ISREG(path.lstat().st_mode):
        return ""
    with path.open("rb") as file:
        return file.read(limit).decode(errors="replace")
