"""Runs a command, enforces its limits, keeps its log, and reports how it ended.

Both sandboxes start this file, so they judge alike. In a container the stage's own interpreter
runs it: it must work on Python 3.6 and import nothing of matrix.

    supervisor.py                   serve the configs that standard input names
    supervisor.py CONFIG --init     supervise one, as the only child of a container's init
    supervisor.py CONFIG --enter    become its command, in its folder and variables, with no limits
"""

import errno
import fcntl
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from functools import lru_cache
from typing import Any, Deque, Dict, List, Set

PR_CAPBSET_DROP, PR_SET_CHILD_SUBREAPER, CAP_DAC_OVERRIDE = 24, 36, 1
CHUNK = 1 << 16
DISK_RESERVE, INODE_RESERVE = 512 << 20, 10_000
TICK_SECONDS, TICKS_PER_CHECK = 0.02, 5
ABANDONED = threading.Lock()
"""Taken for good before a dead run's stage is killed, which is no crash to report."""
NODE_ERRORS = (errno.EAGAIN, errno.ENOMEM, errno.ENFILE, errno.EMFILE, errno.EIO)
PYTHON_TOOLS = re.compile(r"(python|pypy|pip)[\d.]*t?|py\.?test(-[\d.]+)?")
PYTHON_SHEBANG = re.compile(
    rb"#!(?: *|/bin/sh\n'''exec' ['\"]?)/(?![^\n]*/env )[^\n]*/(python|pypy)"
)
"""Not `#!/usr/bin/env python`, which finds the environment's. The long form is pip's."""
SYSTEM_TOOLS = ("lsb_release",)
"""These are Python scripts on some systems, and libraries call them to ask about the system."""
REFUSAL = """#!/bin/sh
echo "[matrix did not run ${0##*/}: the system's would use another Python's packages]" |
    tee -a "${0%/*}/../refused" >&2
exit 127
"""
NOT_FOUND = """#!/bin/sh
echo "error: cannot run ${0##*/}: No such file or directory" >&2
exit 127
"""
SHEBANG_GUARD = """
import os, sys
script = os.path.abspath((getattr(sys, "argv", None) or [""])[0])
if script.startswith({folder!r} + "/") and os.path.isfile(script):
    with open(script, "rb") as file:
        words = file.readline(200).replace(b"#!", b"#! ").split()
    if words[:2] == [b"#!", sys.executable.encode()]:
        name = "./" + os.path.relpath(script, {folder!r})
        note = "[matrix did not run %s: its first line names %s]\\n" % (name, sys.executable)
        with open({refused!r}, "a") as file:
            file.write(note)
        os.write(2, note.encode())
        os._exit(127)
"""
LaunchConfig = Dict[str, Any]
Report = Dict[str, Any]


def serve() -> None:
    """Fork a supervisor for each config that standard input names, and say when it has ended.

    Starting Python takes many times as long as a fork.
    """
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)  # Read-only files then hold for root too.
    for line in sys.stdin:
        foreign_programs(os.environ["PATH"], read_scripts=True)  # So that the forks share it.
        if os.fork() == 0:
            try:
                prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # So that no orphan escapes.
                main(json.loads(line))
            except BaseException as error:
                print(repr(error), end=" ", flush=True)
            os._exit(0)
        print("Its wait status was", os.wait()[1], flush=True)


def enter(path: str) -> None:
    """Replace this process with the config's command, for `matrix shell`."""
    config = json.loads(read(path))
    os.chdir(config["folder"])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited.
    try:
        os.execvpe(config["started"][0], config["started"], variables_of(config))
    except OSError as error:
        os.write(2, cannot_run_message(config, error))
        sys.exit(127)


def main(path: str) -> None:
    """Run the config's command, end all that it left running, and write the report."""
    control, config = os.path.dirname(path), json.loads(read(path))
    report: Report = {}
    reader, writer = os.pipe()
    copier = threading.Thread(
        target=keep_log, args=(reader, f"{control}/log", config["log_limit"], report)
    )
    copier.start()
    for liveness_file in config["liveness_files"]:
        threading.Thread(
            target=follow_liveness_file, args=(liveness_file, config["contained"]), daemon=True
        ).start()
    if config["contained"]:
        threading.Thread(target=follow_heartbeat, args=(config,), daemon=True).start()
    try:
        supervise(config, writer, report)
    finally:
        end_descendants()
        # A program that hid the refusal and went on to pass was only looking round.
        if report.get("exit_code") and os.path.isfile(f"{control}/refused"):
            os.write(writer, b"\n" + read(f"{control}/refused").partition(b"\n")[0] + b"\n")
        if "excess" in report:
            os.write(writer, f"\n[matrix ended the stage: {report.pop('excess')}]\n".encode())
            report.update(exit_code=1, signal=None)
        os.close(writer)
    copier.join()
    # Over the blanks that hold its place. To truncate first would give that room to a full disk.
    descriptor = os.open(f"{control}/report.json", os.O_WRONLY | os.O_CREAT, 0o644)
    with ABANDONED, open(descriptor, "w") as file:
        json.dump(report, file)
        file.truncate()


def variables_of(config: LaunchConfig) -> Dict[str, str]:
    """The command's environment variables. It makes the stubs that PATH names."""
    variables = {**os.environ, **config["variables"]}
    system = variables.get("PATH", os.defpath)
    # A build has no environment of ours, and may use whatever the system has.
    stubs = [block_other_pythons(config, system)] if config["path"] else []
    variables["PATH"] = os.pathsep.join([*config["path"], *stubs, system])
    if config["libraries"]:
        libraries = [*config["libraries"], variables.get("LD_LIBRARY_PATH")]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    return variables


def block_other_pythons(config: LaunchConfig, system: str) -> str:
    """Make a folder for PATH, with a stub in place of each program of another Python.

    Such a program would test that Python's packages, the same in every cell.
    """
    control = os.path.join(os.path.dirname(config["folder"]), "control")
    stubs, installed = f"{control}/bin", installed_modules(os.path.dirname(config["path"][0]))
    os.mkdir(stubs)
    programs = foreign_programs(system, read_scripts=not config["contained"])
    if config["is_users_image"]:
        # Its tools are the user's choice. With no packages of ours, so is its Python.
        has_packages = any(re.match(r"(?!setuptools-).*\.dist-info", name) for name in installed)
        programs = programs if has_packages else {}
    elif programs or not config["contained"]:
        programs = foreign_programs(system, read_scripts=True)
        guard_shebangs(config, control)
    for name, text in (("refusal", REFUSAL), ("not-found", NOT_FOUND)):
        with open(f"{control}/{name}", "w") as file:
            file.write(text)
        os.chmod(file.name, 0o755)
    for name, module in programs.items():
        # If its package is here without it, the release has dropped it, which is a true failure.
        owners = [module, name.replace("-", "_"), name.partition("-")[0]] if module else []
        is_dropped = any({owner, f"{owner}.py"} & installed for owner in owners)
        os.symlink("../not-found" if is_dropped else "../refusal", f"{stubs}/{name}")
    return stubs


def guard_shebangs(config: LaunchConfig, control: str) -> None:
    """Stop a user's script whose first line names the system's Python, and so bypasses PATH.

    That Python imports `usercustomize` from HOME. A virtual environment's does not.
    """
    user_lib = os.path.join(os.path.dirname(control), "home", ".local", "lib")
    os.makedirs(f"{control}/site-packages")
    os.makedirs(user_lib, exist_ok=True)
    with open(f"{control}/site-packages/usercustomize.py", "w", encoding="utf-8") as file:
        file.write(SHEBANG_GUARD.format(folder=config["folder"], refused=f"{control}/refused"))
    for minor in range(8, 20):
        os.symlink(control, f"{user_lib}/python3.{minor}")


def refusal_of_script(config: LaunchConfig) -> bytes:
    """The message that refuses a user's script if it names any Python, even one not here."""
    name = config["command"][0]
    if "/" in name and not os.path.isabs(name) and not config["is_users_image"]:
        with suppress(OSError), open(os.path.join(config["folder"], name), "rb") as file:
            if PYTHON_SHEBANG.match(file.read(1024)):
                return os.fsencode(f"[matrix did not run {name}: its first line names a Python]\n")
    return b""


def installed_modules(environment: str) -> Set[str]:
    names: Set[str] = set()
    for python in listing(f"{environment}/lib"):
        names.update(listing(f"{environment}/lib/{python}/site-packages"))
    return names


@lru_cache(maxsize=None)
def foreign_programs(path: str, *, read_scripts: bool) -> Dict[str, str]:
    """The Pythons, pips and pytests on a PATH, and perhaps its other Python scripts.

    Each of those comes with the top module that it runs, or failing that with its own name.
    """
    found: Dict[str, str] = {}
    seen = set(SYSTEM_TOOLS)
    for folder in filter(os.path.isabs, path.split(os.pathsep)):
        for name in set(listing(folder)) - seen:
            seen.add(name)
            if PYTHON_TOOLS.fullmatch(name):
                found[name] = ""
            elif read_scripts and os.path.isfile(f"{folder}/{name}"):
                with suppress(OSError), open(f"{folder}/{name}", "rb", buffering=0) as file:
                    head = file.read(1024)
                    if PYTHON_SHEBANG.match(head):
                        module = re.search(rb"(?m)^from (?!pkg_res|__)(\w+)\S* import", head)
                        found[name] = module.group(1).decode() if module else name
    return found


def listing(folder: str) -> List[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def cannot_run_message(config: LaunchConfig, error: OSError) -> bytes:
    return os.fsencode(f"error: cannot run {config['started'][0]}: {error.strerror}\n")


def supervise(config: LaunchConfig, log: int, report: Report) -> None:
    """Run the command to its end under the limits, and fill in the report."""
    # Before the stage, which may leave no room for another thread.
    limits = LimitWatcher(config, report)
    limits.start()
    variables, refusal = variables_of(config), refusal_of_script(config)
    if refusal:
        os.write(log, refusal)
        report["exit_code"] = 127
        return
    start, killed = time.monotonic(), memory_kills(config["has_cgroup"])
    try:
        child = subprocess.Popen(
            config["started"],
            cwd=config["folder"],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    except OSError as error:
        if error.errno in NODE_ERRORS:
            raise
        os.write(log, cannot_run_message(config, error))
        report["exit_code"] = 127
        return
    limits.group = child.pid
    _, status, usage = os.wait4(child.pid, 0)
    report["seconds"] = time.monotonic() - start
    limits.finish()
    if os.WIFSIGNALED(status):
        report["signal"] = os.WTERMSIG(status)
    else:
        report["exit_code"] = os.WEXITSTATUS(status)
    # Without a cgroup the count is the whole node's, so it must have been our kill.
    is_suspect = status != 0 if config["has_cgroup"] else report.get("signal") == signal.SIGKILL
    # ru_maxrss is no test of the limit: it includes mapped files, which the kernel can drop.
    if is_suspect and memory_kills(config["has_cgroup"]) > killed:
        report["out_of_memory"] = True
    report.update(cpu_seconds=usage.ru_utime + usage.ru_stime, peak_mb=usage.ru_maxrss / 1024)


class LimitWatcher(threading.Thread):
    """Ends the stage when it goes over a limit, and says in the report which."""

    def __init__(self, config: LaunchConfig, report: Report) -> None:
        super().__init__(daemon=True)
        self.config, self.report, self.done = config, report, threading.Event()
        self.scratch = os.path.dirname(config["folder"])
        self.free = free_bytes(self.scratch)
        self.deadline = time.monotonic() + config["timeout"]
        self.group = 0
        self.pids: List[int] = []
        self.next_count = 0.0

    def run(self) -> None:
        ticks = 0
        while not self.done.wait(TICK_SECONDS):
            ticks += 1
            self.note_low_disk()
            check = self.memory_breach if ticks % TICKS_PER_CHECK else self.breach
            breach = self.group and check()
            if breach:
                self.report.update(breach)
                with suppress(ProcessLookupError):
                    os.killpg(self.group, signal.SIGKILL)  # All at once, so no storm outruns it.
                end_descendants()
                return

    def finish(self) -> None:
        self.done.set()
        self.join()
        self.note_low_disk()
        self.report.update(self.disk_breach())

    def breach(self) -> Report:
        config, pids = self.config, descendants()
        if time.monotonic() > self.deadline:
            return {"timed_out": True}
        if len(pids) > config["processes"]:
            return {"excess": f"it started more than {config['processes']:,} processes"}
        self.pids = pids
        return self.memory_breach() or self.disk_breach()

    def memory_breach(self) -> Report:
        """Check memory. The dear, exact count is made only if the cheap upper bound gives cause."""
        limit = self.config["memory"]
        if self.config["has_cgroup"] or time.monotonic() < self.next_count:
            return {}
        if sum(map(resident_bytes, {*self.pids, *first_children(self.group)})) <= limit:
            return {}
        start = time.monotonic()
        # Twice, since a process that forks or exits during a count moves its pages to another.
        if all(charged_bytes(descendants()) > limit for _ in range(2)):
            return {"out_of_memory": True}
        self.next_count = time.monotonic() + min(4 * (time.monotonic() - start), 1)
        return {}

    def note_low_disk(self) -> None:
        """Note a nearly full disk now: a stage may fill one, fail and clean up before it ends."""
        shared = () if self.config["contained"] else ("/tmp", "/dev/shm")
        for folder in (self.scratch, *shared):
            with suppress(OSError):
                disk = os.statvfs(folder)
                space, inodes = DISK_RESERVE, INODE_RESERVE
                if folder in shared:  # These are often small, and seldom used.
                    space = min(space, disk.f_blocks * disk.f_frsize // 4)
                    inodes = min(inodes, disk.f_files // 4)
                if disk.f_bavail * disk.f_frsize < space or (
                    disk.f_files and disk.f_favail < inodes
                ):
                    self.report["disk_was_low"] = True

    def disk_breach(self) -> Report:
        """Check the disk. The stage's files are added up only if the free space gives cause."""
        free, limit = free_bytes(self.scratch), self.config["disk"]
        written = written_bytes(self.scratch) if free < max(self.free - limit, DISK_RESERVE) else 0
        if written > limit:
            return {"excess": f"it wrote more than {limit >> 20:,} MB; resources.disk allows more"}
        # The stage that is filling the disk goes before it is full for the others.
        return {"disk_full": True} if free < DISK_RESERVE and free < max(written, CHUNK) else {}


def follow_liveness_file(liveness_file: str, contained: bool) -> None:
    """End everything once the run or the worker lets go of its lock, however it dies."""
    try:
        with open(liveness_file, "rb") as file:
            if contained and not is_locked(file.fileno()):
                return  # Locks may not cross this mount, so it is left to the heartbeat.
            fcntl.flock(file, fcntl.LOCK_SH)
    except OSError:
        if contained:
            return
    abandon()


def is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def follow_heartbeat(config: LaunchConfig) -> None:
    """End everything once the worker stops changing its file. No clocks need agree."""
    path = os.path.join(os.path.dirname(config["folder"]), "heartbeat")
    last, missed = b"", 0
    while missed < config["heartbeat"]["max_missed"]:
        time.sleep(config["heartbeat"]["seconds"])
        missed += 1
        with suppress(OSError):
            beat = read(path)
            last, missed = beat, missed if beat == last else 0
    abandon()


def abandon() -> None:
    ABANDONED.acquire()
    end_descendants()
    os._exit(1)


def keep_log(source: int, path: str, limit: int, report: Report) -> None:
    try:
        copy_log(source, path, limit)
    except OSError:
        report["disk_full"] = True
        # Or the stage would block on its output, and be taken for one that hangs.
        while os.read(source, CHUNK):
            pass


def copy_log(source: int, path: str, limit: int) -> None:
    """Keep the start and the end of an output that is longer than the limit."""
    tail: Deque[bytes] = deque()
    room, kept, dropped = limit // 2, 0, 0
    with open(path, "wb", buffering=0) as log:
        for chunk in iter(lambda: os.read(source, CHUNK), b""):
            if room > 0:
                room -= log.write(chunk)
                continue
            tail.append(chunk)
            kept += len(chunk)
            while kept > limit // 2:
                size = len(tail.popleft())
                kept, dropped = kept - size, dropped + size
        if dropped:
            log.write(f"\n[matrix left out {dropped} bytes of output here]\n".encode())
        log.write(b"".join(tail))


def descendants() -> List[int]:
    """The living processes below this one. In a container, those that its init adopted too."""
    children: Dict[int, List[int]] = {}
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError):
            state, parent = read(f"/proc/{entry}/stat").rpartition(b")")[2].split()[:2]
            if state != b"Z" and int(entry) != os.getpid():
                children.setdefault(int(parent), []).append(int(entry))
    found = children.get(os.getpid(), []) + (children.get(1, []) if "--init" in sys.argv else [])
    for pid in found:
        found.extend(children.get(pid, []))
    return found


def has_children() -> bool:
    """Whether this process has any child. It is far cheaper than `descendants`."""
    with suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def end_descendants() -> None:
    if "--init" not in sys.argv and not has_children():
        return
    for pids in iter(descendants, []):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


def free_bytes(folder: str) -> int:
    disk = os.statvfs(folder)
    return 0 if disk.f_files and not disk.f_favail else disk.f_bavail * disk.f_frsize


def written_bytes(scratch: str) -> int:
    """The size of the stage's files. Inputs, which are read-only links, do not count."""
    sizes = {}
    for parent, folders, files in os.walk(scratch):
        for name in folders + files:
            with suppress(OSError):
                about = os.lstat(os.path.join(parent, name))
                if about.st_nlink == 1 or about.st_mode & 0o200:
                    sizes[about.st_ino] = about.st_blocks * 512
    return sum(sizes.values())


def first_children(pid: int) -> List[int]:
    """This process and those that main threads started below it: most, at little cost."""
    found = [pid]
    for parent in found:
        with suppress(OSError):
            found.extend(map(int, read(f"/proc/{parent}/task/{parent}/children").split()))
    return found


def resident_bytes(pid: int) -> int:
    with suppress(OSError, IndexError):
        return int(read(f"/proc/{pid}/statm").split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def charged_bytes(pids: List[int]) -> int:
    """What a cgroup could not reclaim: anonymous and shared memory, with each page counted once."""
    shares = {pid: share_of(pid) for pid in pids if not is_vforked(pid)}
    # The share of one that has gone since is counted again in those that were read after it.
    return sum(share for pid, share in shares.items() if resident_bytes(pid))


def is_vforked(pid: int) -> bool:
    """Whether it still runs in its parent's memory, as a subprocess does until its exec."""
    with suppress(OSError, IndexError):
        parent = int(read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[1])
        return read(f"/proc/{parent}/statm") == read(f"/proc/{pid}/statm")
    return False


def share_of(pid: int) -> int:
    """Return a process's proportional share of memory, in bytes."""
    # Old kernels give only the whole Pss, and a process that cannot be traced only its status.
    for name, fields in (
        ("smaps_rollup", b"Pss_Anon|Pss_Shmem"),
        ("smaps", b"Pss"),
        ("status", b"RssAnon|RssShmem"),
    ):
        with suppress(OSError):
            sizes = re.findall(rb"(?m)^(?:%s):\s+(\d+)" % fields, read(f"/proc/{pid}/{name}"))
            if sizes:
                return sum(map(int, sizes)) << 10
    return 0


def memory_kills(has_cgroup: bool) -> int:
    """How many processes the kernel has killed for memory."""
    groups = ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"]
    for counters in groups if has_cgroup else ["/proc/vmstat"]:
        with suppress(OSError):
            words = read(counters).split()
            return int(dict(zip(words[::2], words[1::2])).get(b"oom_kill", 0))
    return 0


def read(path: str) -> bytes:
    """The bytes of a file."""
    with open(path, "rb", buffering=0) as file:
        return file.read()


if __name__ == "__main__":
    if "--enter" in sys.argv:
        enter(sys.argv[1])
    elif "--init" in sys.argv:
        main(sys.argv[1])
        os._exit(0)  # Every attempt would pay for Python's own clean-up.
    else:
        serve()
