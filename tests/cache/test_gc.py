import os
import subprocess
import sys
from pathlib import Path

from matrix.cache.directory import Cache
from matrix.cache.gc import collect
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
    plant(cache, "environments", "oldest", 30)
    (cache.folder("uv") / "wheel").hardlink_to(tmp_path / "environments/oldest/content")
    (tmp_path / "mine.txt").write_text("not matrix's")
    done = collect(int(2.5 * MEGABYTE), cache)
    assert (done.before // MEGABYTE, done.after // MEGABYTE) == (3, 2)
    assert [cache.has("artefacts", name) for name in ("old", "new")] == [False, True]
    assert cache.has("environments", "oldest")
    assert collect(0, cache).after < MEGABYTE // 8
    assert (tmp_path / "mine.txt").exists()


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
