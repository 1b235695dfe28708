"""Runs a command, enforces its limits, keeps its log, and reports how it ended.

Both sandboxes start this file, so they judge alike. In a container the stage's own interpreter
runs it: it must work on Python 3.6 and import nothing of matrix.
"""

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
from pathlib import Path
from typing import Any, Deque, Dict, List

PR_CAPBSET_DROP, PR_SET_CHILD_SUBREAPER, CAP_DAC_OVERRIDE = 24, 36, 1
CHUNK = 1 << 16


def main() -> None:
    control = Path(sys.argv[1]).parent
    brief = json.loads(Path(sys.argv[1]).read_bytes())
    if not brief["contained"]:
        confine()
    reader, writer = os.pipe()
    copier = threading.Thread(target=copy_log, args=(reader, control / "log", brief["log_limit"]))
    copier.start()
    threading.Thread(target=follow_driver, args=(brief["lifeline"],), daemon=True).start()
    try:
        report = supervise(brief, writer)
    finally:
        end_descendants()
        os.close(writer)
    copier.join()
    (control / "report.json").write_text(json.dumps(report))


def confine() -> None:
    """Adopt orphans, so that none escapes, and make read-only files hold for root too."""
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)


def supervise(brief: Dict[str, Any], log: int) -> Dict[str, Any]:
    variables = {**os.environ, **brief["variables"]}
    variables["PATH"] = os.pathsep.join([*brief["path"], variables.get("PATH", os.defpath)])
    start = time.monotonic()
    try:
        child = subprocess.Popen(
            brief["command"],
            cwd=brief["folder"],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    except OSError as error:
        os.write(log, os.fsencode(f"error: cannot run {brief['command'][0]}: {error.strerror}\n"))
        return {"exit_code": 127}
    report: Dict[str, Any] = {}
    done = threading.Event()
    watcher = threading.Thread(target=watch_limits, args=(brief, done, report))
    watcher.start()
    _, status, usage = os.wait4(child.pid, 0)
    report["seconds"] = time.monotonic() - start
    done.set()
    watcher.join()
    if os.WIFSIGNALED(status):
        report["signal"] = os.WTERMSIG(status)
    else:
        report["exit_code"] = os.WEXITSTATUS(status)
    if brief["contained"]:
        report["out_of_memory"] = status != 0 and kernel_killed_for_memory()
    elif usage.ru_maxrss * 1024 > brief["memory"]:
        report["out_of_memory"] = True
    report.update(cpu_seconds=usage.ru_utime + usage.ru_stime, peak_mb=usage.ru_maxrss / 1024)
    return report


def watch_limits(brief: Dict[str, Any], done: threading.Event, report: Dict[str, Any]) -> None:
    deadline = time.monotonic() + brief["timeout"]
    while not done.wait(0.1):
        if time.monotonic() > deadline:
            report["timed_out"] = True
        elif not brief["contained"] and sum(map(resident_bytes, descendants())) > brief["memory"]:
            report["out_of_memory"] = True
        else:
            continue
        end_descendants()
        return


def follow_driver(lifeline: str) -> None:
    """End everything once the driver lets go of its lock, as it does however it dies."""
    with suppress(FileNotFoundError), Path(lifeline).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
    end_descendants()
    os._exit(1)


def copy_log(source: int, path: Path, limit: int) -> None:
    """Keep the start and the end of an output that is longer than the limit."""
    tail: Deque[bytes] = deque()
    room, kept, dropped = limit // 2, 0, 0
    with path.open("wb", buffering=0) as log:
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
    for entry in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with suppress(OSError, ValueError):
            state, parent = (
                Path("/proc", entry, "stat").read_bytes().rpartition(b")")[2].split()[:2]
            )
            if state != b"Z" and int(entry) != os.getpid():
                children.setdefault(int(parent), []).append(int(entry))
    found = children.get(os.getpid(), []) + (children.get(1, []) if "--init" in sys.argv else [])
    for pid in found:
        found.extend(children.get(pid, []))
    return found


def end_descendants() -> None:
    for pids in iter(descendants, []):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


def resident_bytes(pid: int) -> int:
    with suppress(OSError, IndexError):
        pages = Path("/proc", str(pid), "statm").read_text().split()
        return (int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE")
    return 0


def kernel_killed_for_memory() -> bool:
    for counters in ("memory.events", "memory/memory.oom_control"):
        with suppress(OSError):
            words = Path("/sys/fs/cgroup", counters).read_text().split()
            return dict(zip(words[::2], words[1::2])).get("oom_kill", "0") != "0"
    return False


if __name__ == "__main__":
    main()
