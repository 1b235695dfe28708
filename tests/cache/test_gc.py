import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from matrix import host
from matrix.cache import size_limit
from matrix.cache.directory import Cache
from matrix.cache.gc import collect, enforce_limit
from tests.conftest import finish
from tests.watching import rows, wait_until

MEGABYTE = 1 << 20


def plant(cache, kind, name, age):
    (cache.folder(kind) / name).mkdir()
    (cache.root / kind / name / "content").write_bytes(os.urandom(MEGABYTE))
    cache.marker(kind, name).touch()
    os.utime(cache.marker(kind, name), (1e9 - age, 1e9 - age))


def test_the_least_recently_used_go_until_it_fits_and_links_count_once(tmp_path):
    cache = Cache(tmp_path)
    plant(cache, "artefacts", "old", 20)
    plant(cache, "artefacts", "new", 10)
    plant(cache, "environments", "newest", 5)
    (cache.folder("uv") / "wheel").hardlink_to(tmp_path / "environments/newest/content")
    (tmp_path / "mine.txt").write_text("not matrix's")
    done = collect(int(2.5 * MEGABYTE), cache)
    assert (done.before // MEGABYTE, done.after // MEGABYTE) == (3, 2)
    assert [cache.has("artefacts", name) for name in ("old", "new")] == [False, True]
    assert cache.has("environments", "newest")
    assert collect(0, cache).after < MEGABYTE // 8
    assert (tmp_path / "mine.txt").exists()


def test_the_copy_of_a_script_outlasts_newer_environments(tmp_path):
    cache = Cache(tmp_path)
    (script := cache.folder("files") / "content").write_text("print()")
    os.utime(script, (1, 1))
    plant(cache, "environments", "new", 0)
    collect(MEGABYTE // 2, cache)
    assert script.exists() and not cache.has("environments", "new")


def test_gc_says_what_it_is_doing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("matrix.cache.gc.REPORT_SECONDS", 0)
    plant(cache := Cache(tmp_path), "environments", "one", 0)
    collect(0, cache)
    said = capsys.readouterr().err
    assert "measuring environments" in said and "holds 1 MB; removing environments" in said


def test_a_run_keeps_the_cache_under_its_size_and_what_is_shared_stays_one_file(matrix, index):
    cache = Path(matrix.variables["MATRIX_CACHE"])
    for name in ("common", "first", "second", "third"):
        index.add(name, "1.0", f"{name.upper()} = {os.urandom(MEGABYTE).hex()!r}")

    def run(name):
        """Each package is 2 MB of source and as much bytecode."""
        words = (
            "--rerun",
            "--with=common",
            f"--with={name}",
            "--",
            "python",
            "-c",
            f"import common, {name}",
        )
        done = matrix("run", *words, MATRIX_CACHE_SIZE="14MB")
        assert [cell["status"] for cell in done.cells] == ["pass"]
        return done.stderr

    def copies(name):
        files = [path for path in cache.rglob("*") if path.is_file() and not path.is_symlink()]
        large = (path for path in files if path.stat().st_size > MEGABYTE)
        return len({path.stat().st_ino for path in large if name.encode() in path.read_bytes()})

    assert "MATRIX_CACHE_SIZE" not in run("first") + run("second")
    (cache / "size.json").unlink()  # Tests beside this one free space, which can hide its growth.
    assert "the cache was over MATRIX_CACHE_SIZE (14 MB)" in run("third")
    assert [copies(name) for name in ("COMMON", "FIRST", "THIRD")] == [2, 0, 2]
    run("first")
    assert [copies(name) for name in ("COMMON", "FIRST")] == [2, 2]
    wrong = matrix("run", "--", "true", MATRIX_CACHE_SIZE="lots")
    assert wrong.code == 2 and "MATRIX_CACHE_SIZE: 'lots' is no size" in wrong.stderr


@pytest.fixture
def disk(monkeypatch):
    """The megabytes that the disk holds, beside a cache that may have 5."""
    disk = SimpleNamespace(used=100)
    monkeypatch.setattr(size_limit, "_used", lambda _: disk.used * MEGABYTE)
    monkeypatch.setitem(host.VARIABLES, "MATRIX_CACHE_SIZE", "5MB")
    return disk


def test_what_a_run_writes_counts_towards_the_limit_without_a_measurement(tmp_path, disk):
    for overfull in ([], [cache := Cache(tmp_path)]):
        with size_limit.watch(cache):
            disk.used += 3
        assert list(size_limit.take_overfull()) == overfull
        disk.used -= 50


def test_runs_that_overlap_count_what_they_write_once(tmp_path, disk):
    with size_limit.watch(cache := Cache(tmp_path)):
        disk.used += 3
        size_limit.record(cache, 3 * MEGABYTE)  # As another run does when it ends.
        disk.used += 1
    assert list(size_limit.take_overfull()) == []
    with size_limit.watch(cache):
        disk.used += 2
    assert list(size_limit.take_overfull()) == [cache]


def test_one_run_at_a_time_shrinks_the_cache(tmp_path, disk):
    cache = Cache(tmp_path)
    plant(cache, "environments", "old", 10)
    for is_busy in (True, False):
        with size_limit.watch(cache):
            disk.used += 6
        with FileLock(tmp_path / "size.lock") if is_busy else nullcontext():
            enforce_limit()
        assert size_limit.has_room(cache) != is_busy


def test_an_entry_whose_maker_was_killed_is_never_used(tmp_path):
    dies = f"""
import os, pathlib
from matrix.cache.directory import Cache
make = lambda path: ((path / "half").mkdir(parents=True), os.kill(os.getpid(), 9))
Cache(pathlib.Path({str(tmp_path)!r})).once("environments", "one", make)
"""
    assert subprocess.run([sys.executable, "-c", dies]).returncode == -9
    assert (tmp_path / "environments/one/half").exists()
    made = Cache(tmp_path).once("environments", "one", lambda p: (p / "whole").mkdir(parents=True))
    assert [path.name for path in made.iterdir()] == ["whole"]


def test_two_runs_a_reader_and_gc_share_a_database_and_a_cache(matrix, index, tmp_path_factory):
    index.history("lib", ["", "raise ValueError('planted')"])
    cache, signals = Cache(Path(matrix.variables["MATRIX_CACHE"])), tmp_path_factory.mktemp("go")
    plant(cache, "artefacts", "unused", 0)
    matrix.write(
        "use.py",
        f"""
        import os, time
        while os.environ["MATRIX_AXIS_LIB"] == "1.1" and not os.path.exists("{signals}/go"):
            open("{signals}/" + os.environ["RUN"], "w")
            time.sleep(0.05)
        assert open(os.environ["MATRIX_IN"] + "/make/model").read() == "weights"
        import lib
        """,
    )
    matrix.write(
        "job.toml",
        """
        axes.lib = "all"
        stages = [
          { name = "make", run = "sh -c 'printf weights > $MATRIX_OUT/model'", packages = [] },
          { name = "use", run = "python use.py" },
          { name = "last", run = "cat use.py" },
        ]
        """,
    )
    drivers = [matrix.start(*matrix.words("run", "job.toml", f"--env=RUN={n}")) for n in "ab"]
    wait_until(lambda: len(list(signals.iterdir())) == 2, drivers[0])
    wait_until(lambda: len(rows(matrix.folder, "SELECT * FROM results")) == 2, drivers[1])
    assert "unfinished: 1 cell (1 pass)" in matrix.plain("results").stdout
    assert "A run is using the rest" in matrix.plain("gc", "--max-size", "0").stdout
    assert not cache.has("artefacts", "unused")
    (signals / "go").touch()
    for driver in drivers:
        run = finish(driver)
        assert (run.code, run.boundaries) == (0, [("break", "lib", "1.0", "1.1")])
        assert "planted" in run.findings[0]["signature"]
    assert not rows(matrix.folder, "SELECT * FROM attempts WHERE status = 'error'")
    assert "the cache holds 0 MB" in matrix.plain("gc", "--max-size", "0").stdout
