"""Runs a command, enforces its limits, keeps its log, and reports how it ended.

Both sandboxes start this file, so they judge alike. In a container the stage's own interpreter
runs it: it must work on Python 3.6 and import nothing of matrix.

    supervisor.py                  serve the briefs that standard input names
    supervisor.py BRIEF --init     supervise one, as the only child of a container's init
    supervisor.py BRIEF --enter    become its command, with its folder and variables but no limits
"""

import errno
import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any, Deque, Dict, List

PR_CAPBSET_DROP, PR_SET_CHILD_SUBREAPER, CAP_DAC_OVERRIDE = 24, 36, 1
CHUNK = 1 << 16
DISK_RESERVE = 512 << 20
ABANDONED = threading.Lock()
"""Taken for good before the stage is killed for want of a lifeline, which is no crash to report."""
MACHINE_ERRORS = (errno.EAGAIN, errno.ENOMEM, errno.ENFILE, errno.EMFILE, errno.EIO)
Brief = Dict[str, Any]
Report = Dict[str, Any]


def serve() -> None:
    """Fork a supervisor for each brief that standard input names, and say when it has ended.

    Starting Python takes many times as long as a fork.
    """
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)  # Read-only files then hold for root too.
    for line in sys.stdin:
        if os.fork() == 0:
            try:
                prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # So that no orphan escapes.
                main(json.loads(line))
            except BaseException as error:
                print(repr(error), end=" ", flush=True)
            os._exit(0)
        print("Its wait status was", os.wait()[1], flush=True)


def enter(path: str) -> None:
    brief = json.loads(read(path))
    os.chdir(brief["folder"])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited.
    try:
        os.execvpe(brief["command"][0], brief["command"], variables_of(brief))
    except OSError as error:
        os.write(2, complaint(brief, error))
        sys.exit(127)


def main(path: str) -> None:
    control, brief = os.path.dirname(path), json.loads(read(path))
    report: Report = {}
    reader, writer = os.pipe()
    copier = threading.Thread(
        target=keep_log, args=(reader, f"{control}/log", brief["log_limit"], report)
    )
    copier.start()
    for lifeline in brief["lifelines"]:
        threading.Thread(target=follow, args=(lifeline,), daemon=True).start()
    try:
        supervise(brief, writer, report)
    finally:
        end_descendants()
        if "excess" in report:
            os.write(writer, f"\n[matrix ended the stage: {report.pop('excess')}]\n".encode())
            report.update(exit_code=1, signal=None)
        os.close(writer)
    copier.join()
    with ABANDONED, open(f"{control}/report.json", "w") as file:
        json.dump(report, file)


def variables_of(brief: Brief) -> Dict[str, str]:
    variables = {**os.environ, **brief["variables"]}
    variables["PATH"] = os.pathsep.join([*brief["path"], variables.get("PATH", os.defpath)])
    if brief["libraries"]:
        libraries = [*brief["libraries"], variables.get("LD_LIBRARY_PATH")]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    return variables


def complaint(brief: Brief, error: OSError) -> bytes:
    return os.fsencode(f"error: cannot run {brief['command'][0]}: {error.strerror}\n")


def supervise(brief: Brief, log: int, report: Report) -> None:
    # Before the stage, which may leave no room for another thread.
    limits = Limits(brief, report)
    limits.start()
    start, killed = time.monotonic(), memory_kills(brief["contained"])
    try:
        child = subprocess.Popen(
            brief["command"],
            cwd=brief["folder"],
            env=variables_of(brief),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    except OSError as error:
        if error.errno in MACHINE_ERRORS:
            raise
        os.write(log, complaint(brief, error))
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
    # Outside a container the count is the whole machine's, so it must have been our kill.
    is_suspect = status != 0 if brief["contained"] else report.get("signal") == signal.SIGKILL
    is_over = not brief["contained"] and usage.ru_maxrss * 1024 > brief["memory"]
    if is_over or (is_suspect and memory_kills(brief["contained"]) > killed):
        report["out_of_memory"] = True
    report.update(cpu_seconds=usage.ru_utime + usage.ru_stime, peak_mb=usage.ru_maxrss / 1024)


class Limits(threading.Thread):
    """Ends the stage when it goes over a limit, and says in the report which."""

    def __init__(self, brief: Brief, report: Report) -> None:
        super().__init__(daemon=True)
        self.brief, self.report, self.done = brief, report, threading.Event()
        self.scratch = os.path.dirname(brief["folder"])
        self.free = free_bytes(self.scratch)
        self.deadline = time.monotonic() + brief["timeout"]
        self.group = 0

    def run(self) -> None:
        while not self.done.wait(0.1):
            breach = self.group and self.breach()
            if breach:
                self.report.update(breach)
                with suppress(ProcessLookupError):
                    os.killpg(self.group, signal.SIGKILL)  # All at once, so no storm outruns it.
                end_descendants()
                return

    def finish(self) -> None:
        self.done.set()
        self.join()
        self.report.update(self.disk_breach())

    def breach(self) -> Report:
        brief, family = self.brief, descendants()
        if time.monotonic() > self.deadline:
            return {"timed_out": True}
        if len(family) > brief["processes"]:
            return {"excess": f"it started more than {brief['processes']:,} processes"}
        if not brief["contained"] and sum(map(resident_bytes, family)) > brief["memory"]:
            return {"out_of_memory": True}
        return self.disk_breach()

    def disk_breach(self) -> Report:
        """Its files are added up only once the disk's own count gives cause."""
        free, limit = free_bytes(self.scratch), self.brief["disk"]
        written = written_bytes(self.scratch) if free < max(self.free - limit, DISK_RESERVE) else 0
        if written > limit:
            return {"excess": f"it wrote more than {limit >> 20:,} MB; resources.disk allows more"}
        # The stage that is filling the disk goes before it is full for the others.
        return {"disk_full": True} if free < DISK_RESERVE and free < max(written, CHUNK) else {}


def follow(lifeline: str) -> None:
    """End everything once the run or the worker lets go of its lock, however it dies."""
    with suppress(FileNotFoundError), open(lifeline, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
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
    """Far cheaper than a list of the machine's processes."""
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
    """Inputs, which are read-only links into the cache, do not count."""
    sizes = {}
    for parent, folders, files in os.walk(scratch):
        for name in folders + files:
            with suppress(OSError):
                about = os.lstat(os.path.join(parent, name))
                if about.st_nlink == 1 or about.st_mode & 0o200:
                    sizes[about.st_ino] = about.st_blocks * 512
    return sum(sizes.values())


def resident_bytes(pid: int) -> int:
    with suppress(OSError, IndexError):
        pages = read(f"/proc/{pid}/statm").split()
        return (int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE")
    return 0


def memory_kills(contained: bool) -> int:
    """How many processes the kernel has killed for memory."""
    groups = ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"]
    for counters in groups if contained else ["/proc/vmstat"]:
        with suppress(OSError):
            words = read(counters).split()
            return int(dict(zip(words[::2], words[1::2])).get(b"oom_kill", 0))
    return 0


def read(path: str) -> bytes:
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
