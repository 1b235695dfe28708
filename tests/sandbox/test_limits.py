"""Memory is counted as a cgroup counts it, and a disk is full only if it is."""

import os
import subprocess
import sys

import pytest

from matrix.executor import resources
from matrix.failures.judge import is_disk_full
from matrix.repro import script
from tests.sandbox.launching import Stage, program
from tests.watching import require

POOL = """
import mmap, multiprocessing, sys, time
def work(_):
    own = b"x" * (int(sys.argv[2]) << 20)
    time.sleep(1)
if sys.argv[1] == "heap":
    held = b"x" * (100 << 20)
elif sys.argv[1] == "shared":
    held = mmap.mmap(-1, 300 << 20)
    for _ in range(300):
        held.write(b"x" * (1 << 20))
else:
    with open("model", "w+b") as file:
        file.truncate(300 << 20)
        held = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    held[::4096]
with multiprocessing.get_context("fork").Pool(6) as pool:
    pool.map(work, range(6), 1)
"""
USES = [("heap", 0, "pass"), ("file", 0, "pass"), ("heap", 40, "oom"), ("shared", 0, "oom")]
ON_A_SMALL_DISK = """
import pathlib, sys
from matrix.failures.judge import is_disk_full
from tests.sandbox.launching import Stage
print(is_disk_full(Stage(pathlib.Path(sys.argv[1])).run("sh", "-c", sys.argv[2])))
"""


@pytest.mark.both_sandboxes
@pytest.mark.parametrize(("held", "each", "status"), USES)
def test_a_page_counts_once_and_a_mapped_file_not_at_all(tmp_path, sandbox, held, each, status):
    command = ("python", "-c", POOL, held, str(each))
    limits = {"memory": 256 << 20, "timeout": 10 if status == "oom" else 120}
    if sandbox == "docker" and each:  # A pool waits for ever for a worker that the kernel killed.
        command = ("sh", "-c", 'python -c "$0" heap 0 & python -c "$0" shared 0', POOL)
    assert Stage(tmp_path, sandbox).verdict(*command, **limits)[0] == status


@pytest.mark.parametrize(("held", "each", "status"), USES)
def test_a_repros_script_counts_memory_alike(tmp_path, held, each, status):
    (tmp_path / "work").mkdir()
    command = [sys.executable, "-c", POOL, held, str(each)]
    stage = {"command": command, "masked": [], "timeout": 120, "memory": 256 << 20}
    ending, _ = script.execute(stage, tmp_path, {"MATRIX_IN": "in", "MATRIX_OUT": "out"})
    assert ending == {"pass": script.PASS, "oom": script.OUT_OF_MEMORY}[status]


@pytest.mark.both_sandboxes
def test_words_about_a_full_disk_are_a_plain_failure_where_there_is_room(tmp_path, sandbox):
    stage = Stage(tmp_path, sandbox)
    ending = stage.run("python", "-c", "open('/dev/full', 'wb', 0).write(b'x')")
    assert "No space left on device" in ending.log
    assert not is_disk_full(ending)
    ending = stage.run("sh", "-c", "echo server: Disk quota exceeded; exit 1")
    assert is_disk_full(ending) == ending.disk_has_quota


@pytest.mark.parametrize("then", ["rm a*; exit 1", "exit 1"], ids=["cleaned", "left"])
@pytest.mark.parametrize(
    ("options", "fill"),
    [
        ("size=16m", "head -c 40M /dev/zero >a"),
        ("size=2g,nr_inodes=300", "touch $(seq -f a%g 400)"),
    ],
)
def test_a_disk_was_full_whether_or_not_the_stage_cleaned_up(tmp_path, options, fill, then):
    namespace = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else [])]
    require(not subprocess.run([*namespace, "true"]).returncode, "a mount namespace")
    mount = f'mount -t tmpfs -o {options} tmpfs "$0" && exec "$@"'
    judge = [sys.executable, "-c", ON_A_SMALL_DISK, tmp_path, f"{fill}; {then}"]
    said = subprocess.check_output([*namespace, "sh", "-c", mount, tmp_path, *judge], text=True)
    assert said.endswith("True\n")


@pytest.mark.parametrize(
    "files",
    [
        {"cgroup": "0::/", "cpu.max": "150000 100000", "memory.max": "1048576"},
        {
            "cgroup": "0::/pod/box",
            "pod/box/cpu.max": "max 100000",
            "pod/box/memory.max": "max",
            "pod/cpu.max": "20000 100000",
            "pod/memory.max": "1048576",
        },
        {
            "cgroup": "4:memory:/docker/a1\n2:cpu,cpuacct:/docker/a1\n1:cpuset:/\n0::/",
            "cpu/cpu.cfs_quota_us": "100000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1048576",
        },
    ],
)
def test_a_machine_offers_only_what_its_own_container_may_use(tmp_path, files):
    assert resources.usable_cores(tmp_path) == len(os.sched_getaffinity(0))
    for name, text in files.items():
        program(tmp_path / ("proc/self" if name == "cgroup" else "sys/fs/cgroup") / name, text)
    assert (resources.usable_cores(tmp_path), resources.usable_memory(tmp_path)) == (1, 1 << 20)
