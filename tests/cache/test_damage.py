"""What is in the cache can be changed by a stage or a power cut. No result may rest on that."""

import fcntl
import hashlib
import io
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from matrix import liveness
from matrix.cache import artefacts
from matrix.cache.directory import Cache
from matrix.cache.files import LARGE, lay_out, snapshot
from matrix.envs.environments import environment
from matrix.envs.index_settings import IndexSettings
from matrix.envs.installer import Installer
from matrix.envs.interpreters import interpreter
from matrix.envs.lock import Lock
from matrix.errors import InfrastructureError
from matrix.executor import transfer
from matrix.sandbox.process import ProcessSandbox
from tests.watching import rows

WRITER = """
    import os, sys, lib
    folder, how = os.path.dirname(lib.__file__), sys.argv[1]
    assert lib.VERSION == "1.0" and not os.path.exists(folder + "/extra.pth")
    if how == "append":
        os.chmod(lib.__file__, 0o644)
        open(lib.__file__, "a").write("raise ValueError('left behind')")
    if how == "add":
        open(folder + "/extra.pth", "w").write("import os; os._exit(7)")
    if how == "delete":
        os.remove(lib.__file__)
    if how == "bytecode":
        os.truncate(lib.__cached__, 20)
"""


def overwrite(path, data):
    """As a failing disk would: in place, and with the file's time as it was."""
    about = path.stat()
    path.chmod(0o644)
    path.write_bytes(data)
    path.chmod(about.st_mode)
    os.utime(path, ns=(about.st_atime_ns, about.st_mtime_ns))


def test_a_stage_that_writes_to_its_environment_harms_no_other_attempt(matrix, index):
    index.add("lib", "1.0")
    index.add("other", "1.0")
    matrix.write("write.py", WRITER)
    ways = ["append", "add", "delete", "bytecode", "nothing"]
    words = ("--with", "lib", "--param", f"how={','.join(ways)}", "--no-bisect")
    run = matrix("run", *words, "--", "python", "write.py", "{how}")
    assert run.statuses("how") == dict.fromkeys(ways, "pass")
    logs = rows(matrix.folder, "SELECT text FROM logs")
    assert sum("its own copy of the environment" in log["text"] for log in logs) >= 4
    words = ("--with", "lib", "--axis", "other=1.0", "--", "python", "write.py", "nothing")
    assert matrix("run", *words).cell()["status"] == "pass"


@pytest.mark.both_sandboxes
def test_an_environment_and_the_wheels_behind_it_heal(matrix, index):
    index.add("lib", "1.0", "WORKS = 1")
    words = ("run", "--axis", "lib=1.0", "--rerun", "--", "python", "-c", "from lib import WORKS")
    assert matrix(*words).cell()["status"] == "pass"
    (module,) = Path(matrix.variables["MATRIX_CACHE"]).glob("environments/*/lib/*/*/lib.py")
    overwrite(module, module.read_bytes().replace(b"WORKS", b"FAILS"))
    assert matrix(*words).cell()["status"] == "pass"
    assert not rows(matrix.folder, "SELECT * FROM attempts WHERE status != 'pass'")


def test_a_new_environment_takes_no_damage_from_a_cache_without_records(tmp_path, index):
    index.add("lib", "1.0")
    index.add("other", "1.0")
    (tmp_path / "alive").touch()
    installer = Installer(
        Cache(tmp_path / "cache"), ProcessSandbox(tmp_path / "alive"), IndexSettings(index.url)
    )

    def module(**packages):
        lock = Lock(
            python=sys.executable,
            interpreter=interpreter(installer.cache, sys.executable).identity,
            packages=packages,
            origins=[],
            from_source=[],
            as_of="",
        )
        return next(environment(installer, lock, "cpu").glob("lib/*/site-packages/lib.py"))

    first = module(lib="1.0")
    sound = first.read_text()
    first.write_text("damaged")
    shutil.rmtree(installer.cache.root / "manifests", ignore_errors=True)
    assert module(lib="1.0", other="1.0").read_text() == sound


def test_a_script_whose_copy_was_left_empty_does_not_pass(matrix):
    script = matrix.write("check.py", "raise ValueError('planted')")
    stored = Path(matrix.variables["MATRIX_CACHE"], "files")
    stored.mkdir()
    (stored / hashlib.sha256(script.read_bytes()).hexdigest()).touch()
    assert "planted" in matrix("run", "--", "python", "check.py").cell()["message"]


def test_a_stage_that_writes_to_large_files_and_inputs_harms_no_other_attempt(matrix):
    (matrix.folder / "weights").write_bytes(bytes(LARGE))
    matrix.write(
        "use.py",
        """
        import os
        for path in ("weights", os.environ["MATRIX_IN"] + "/make/model"):
            os.chmod(path, 0o644)
            with open(path, "r+b") as file:
                assert file.read(1) == bytes(1), path
                file.seek(0)
                file.write(b"x")
        """,
    )
    matrix.write(
        "job.toml",
        """
        axes.n = { values = [1, 2] }
        stages = [
          { name = "make", run = "sh -c 'cp weights $MATRIX_OUT/model'" },
          { name = "use", run = "python use.py {n}" },
        ]
        """,
    )
    assert matrix("run", "job.toml", "--no-bisect").statuses("n") == {"1": "pass", "2": "pass"}


@pytest.mark.parametrize("size", [10, LARGE])
def test_a_damaged_copy_is_never_laid_out_and_is_stored_again(tmp_path, size):
    cache, source = Cache(tmp_path / "cache"), tmp_path / "model"
    source.write_bytes(b"a" * size)
    files = snapshot(cache, {"model": source})
    stored = cache.root / "files" / files[0].content
    stored.chmod(0o644)
    stored.write_bytes(b"b" * size)
    with pytest.raises(InfrastructureError, match="copy of model is damaged"):
        lay_out(cache, files, tmp_path / "first")
    lay_out(cache, snapshot(cache, {"model": source}), tmp_path / "second")
    assert (tmp_path / "second/model").read_bytes() == source.read_bytes()


@pytest.mark.parametrize("damage", [b"", b"WEIGHTS"])
def test_a_damaged_artefact_is_not_kept_here_or_where_it_was_sent(tmp_path, damage):
    here, there, stream = Cache(tmp_path / "here"), Cache(tmp_path / "there"), io.BytesIO()
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model").write_bytes(b"weights")
    artefacts.keep(here, "one", tmp_path / "out")
    transfer.pack(here, entries := [transfer.CacheEntry("artefacts", "one")], stream)
    transfer.unpack(there, entries, io.BytesIO(stream.getvalue()))
    for cache in (here, there):
        assert artefacts.is_kept(cache, "one")
        overwrite(cache.root / "artefacts/one/model", damage)
        assert not artefacts.is_kept(cache, "one")


def test_the_shared_lock_is_on_a_file_that_nfs_can_lock_both_ways(tmp_path):
    with Cache(tmp_path).gc_lock(fcntl.LOCK_SH):
        lock = tmp_path / "leases/turnstile.lock"
        (opened,) = [fd for fd in Path("/proc/self/fd").iterdir() if fd.resolve() == lock]
        assert fcntl.fcntl(int(opened.name), fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR


def test_measured_metrics_win_and_unusable_names_are_left_out_with_a_remark(matrix):
    bad = dict.fromkeys(["\ud800", "a\0b", "\x1b[2J", "", "x" * 5000], 1)
    given = {"seconds": 9999, "peak_mb": -1, "größe": 2, "\udfff": "word", **bad}
    matrix.write("metrics.json", json.dumps(given))
    metrics = matrix("run", "--", "sh", "-c", "cp metrics.json $MATRIX_METRICS").cell()["metrics"]
    metrics = {name.removeprefix("command."): value for name, value in metrics.items()}
    assert metrics.pop("seconds") != 9999
    assert min(metrics.pop("peak_mb"), metrics.pop("cpu_seconds")) >= 0
    assert metrics == {"reported_seconds": 9999, "reported_peak_mb": -1, "größe": 2}
    (log,) = rows(matrix.folder, "SELECT text FROM logs")
    assert "as reported_seconds" in log["text"]
    assert r"'\ud800'" in log["text"]


def test_an_entry_is_checked_again_unless_only_containers_can_have_used_it(tmp_path):
    cache = Cache(tmp_path)

    def begin_run(name):
        descriptor = liveness.hold(cache.folder("runs") / name)
        os.utime(tmp_path / "runs", ns=(0, descriptor))  # The disk's clock may be too coarse.
        return descriptor

    def damaged(name):
        folder = cache.once("environments", name, Path.mkdir)
        (folder / "extra.pth").touch()
        return name

    descriptors = [begin_run("docker-1")]
    assert cache.changes("environments", damaged("one")) == []
    descriptors.append(begin_run("process-1"))
    assert cache.changes("environments", damaged("two")) == ["extra.pth"]
    os.close(descriptors.pop())
    assert cache.changes("environments", "one") == ["extra.pth"]
    os.close(descriptors.pop())
