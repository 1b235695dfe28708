"""What the benchmarks of speed share: a folder to work in, a stopwatch, and a row of the table."""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from statistics import median

from matrix.cache.directory import Cache, remove

BIN = Path(sys.executable).parent
CORES = len(os.sched_getaffinity(0))
REPEATS = int(os.environ.get("REPEATS", "3"))
DOWNLOADS = Path(os.environ.get("BENCH_CACHE") or Path(__file__).parents[1] / ".bench").resolve()
"""A cache that stays between benchmarks, so that TensorFlow is downloaded once."""
PROCESS = ("--sandbox", "process", "--python", sys.executable)
DOCKER = ("--sandbox", "docker", "--python", sys.executable)


@dataclass(frozen=True)
class Row:
    measure: str
    goal: str
    measured: str
    is_met: bool

    def __str__(self):
        return (
            f"| {self.measure} | {self.goal} | {self.measured} | {'yes' if self.is_met else 'no'} |"
        )


@dataclass(frozen=True)
class Timed:
    started: float
    seconds: float
    peak_mb: float
    stdout: str

    @property
    def json(self):
        return json.loads(self.stdout)


@dataclass(frozen=True)
class Desk:
    """A folder of files, with a database of its own beside it, and a cache."""

    root: Path
    cache: Path

    @property
    def folder(self):
        return self.root / "work"

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text))

    def matrix(self, *words):
        return self.time(BIN / "matrix", *words)

    def time(self, *command, **variables):
        """The peak is that of the largest process that was waited for, itself included."""
        own = {"MATRIX_CACHE": str(self.cache), "MATRIX_DB": str(self.root / "matrix.db")}
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | own | variables
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            started = time.time()
            process = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=stdout, stderr=stderr
            )
            _, process.returncode, usage = os.wait4(process.pid, 0)
            seconds = time.time() - started
            stdout.seek(0), stderr.seek(0)
            assert not process.returncode, stdout.read()[-2000:] + stderr.read()[-2000:]
            print(f"{seconds:7.1f} s ", *map(str, command[:3]), file=sys.stderr)
            return Timed(started, seconds, usage.ru_maxrss / 1024, stdout.read())

    def start_nodes(self, name, action):
        """Do this unless the cache has seen it done."""
        if not (marker := self.cache / f"{name}.warm").exists():
            action()
            marker.touch()

    def attempts(self):
        """The start and end of each attempt, in order."""
        with closing(sqlite3.connect(self.root / "matrix.db")) as db:
            spans = db.execute("SELECT started_at, finished_at FROM attempts ORDER BY 1").fetchall()
        return [[datetime.fromisoformat(moment).timestamp() for moment in span] for span in spans]

    def forget(self, *kinds):
        """Remove the results, and these parts of the cache."""
        for file in self.root.glob("matrix.db*"):
            file.unlink()
        for kind in ("artefacts", *kinds):
            remove(self.cache / kind)


@contextmanager
def open_desk(cache=None):
    """With this cache, or else an empty one."""
    # On a cache's disk, since /tmp may be memory, and links cannot leave a file system.
    with (Cache(cache) if cache else Cache.default()).scratch() as root:
        (root / "work").mkdir()
        yield Desk(root, cache or root / "cache")


def medians(*measures, repeats=REPEATS):
    """Each measure's median. They take turns, so that a noisy spell falls on all alike."""
    rounds = [[measure() for measure in measures] for _ in range(repeats)]
    return _median(rounds)


def _median(samples):
    """Of numbers, or of each place in sequences of them."""
    if isinstance(samples[0], int | float):
        return median(samples)
    return [_median(column) for column in zip(*samples, strict=True)]


def values(count):
    return ",".join(map(str, range(count)))
