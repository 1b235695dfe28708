"""A fault of the engine, the index or the disk is an error: tried again, and never evidence."""

import os
import re
import socket
import subprocess
from contextlib import suppress
from threading import Event, Thread

import pytest

from tests.conftest import EXECUTABLE, finish
from tests.watching import require, rows, wait_until

ERRORS = "SELECT * FROM attempts WHERE status = 'error'"


class Relay:
    """Stands between matrix and the real engine, and can fail as an engine does."""

    def __init__(self, path, hangs):
        self.engine = os.environ.get("DOCKER_HOST", "/var/run/docker.sock").removeprefix("unix://")
        self.is_down, self.hangs, self.open = Event(), hangs, []
        self.listener = socket.create_server(str(path), family=socket.AF_UNIX)
        Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while client := self.listener.accept()[0]:
                (engine := socket.socket(socket.AF_UNIX)).connect(self.engine)
                for ends in ((client, engine), (engine, client)):
                    Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if not self.is_down.is_set():
                    target.sendall(data)
                elif not self.hangs:
                    break
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
        source.close()


@pytest.mark.parametrize("hangs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_engine_that_stops_answering_is_waited_for(matrix, engine, tmp_path_factory, hangs):
    path = tmp_path_factory.mktemp("relay") / "socket"
    relay, scratch = Relay(path, hangs), tmp_path_factory.mktemp("cache")
    script = "touch started; sleep 2"
    words = matrix.words("run", "--sandbox", "docker", "--", "sh", "-c", script)
    driver = matrix.start(*words, DOCKER_HOST=f"unix://{path}", MATRIX_CACHE=str(scratch))
    wait_until(lambda: any(scratch.glob("scratch/*/work/started")), driver)
    relay.is_down.set()
    wait_until(lambda: rows(matrix.folder, ERRORS), driver)
    relay.is_down.clear()
    run = finish(driver)
    relay.listener.close()
    assert (run.code, run.cell()["status"], run.executed) == (0, "pass", 1)
    assert "Docker engine" in rows(matrix.folder, ERRORS)[0]["message"]


@pytest.mark.parametrize(
    "status", [503, *(pytest.param(n, marks=pytest.mark.slow) for n in (401, 429))]
)
def test_an_index_that_fails_a_download_for_a_while_takes_no_release_down(matrix, index, status):
    index.history("lib", ["", "raise ValueError('planted')"])
    words = ("run", "--axis", "lib=all", "--no-bisect", "--", "python", "-c", "import lib")
    # The first run stores the locks. The second has a new cache, and so must download.
    matrix(*words[:-3], "true")
    index.refusal = ("/files/", status)
    driver = matrix.start(*matrix.words(*words), MATRIX_CACHE=str(matrix.folder / ".cache"))
    wait_until(lambda: rows(matrix.folder, ERRORS), driver)
    index.refusal = None
    assert finish(driver).statuses("lib") == {"1.0": "pass", "1.1": "fail"}
    assert str(status) in rows(matrix.folder, ERRORS)[0]["message"]


def test_a_full_disk_is_an_error_whatever_the_stage_makes_of_it(matrix, index):
    """It swallows the error and exits 0. The next run, with room, must not reuse anything."""
    namespace = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else [])]
    require(not subprocess.run([*namespace, "true"]).returncode, "a mount namespace")
    script = 'head -c "$0" /dev/zero >"$MATRIX_OUT/model" 2>/dev/null; true'
    words = matrix.words("run", "--param", "size=1K,40M", "--", "sh", "-c", script, "{size}")
    small = 'mount -t tmpfs -o size=16m tmpfs "$MATRIX_CACHE" && exec "$@"'
    full = finish(
        subprocess.Popen(
            [*namespace, "sh", "-c", small, "sh", EXECUTABLE, *words],
            cwd=matrix.folder,
            env=os.environ | matrix.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
    )
    assert (full.code, full.findings) == (3, [])
    assert full.statuses("size") == {"1K": "pass", "40M": "error"}
    assert re.search("is full|No space left", full.cell(size="40M")["message"])
    assert len(rows(matrix.folder, ERRORS)) >= 4
    roomy = matrix.plain(*words)
    assert (roomy.code, roomy.executed, roomy.cell(size="40M")["status"]) == (0, 1, "pass")


@pytest.mark.slow
def test_a_rerun_that_meets_a_fault_does_not_show_the_old_verdict(matrix, tmp_path_factory):
    flag = tmp_path_factory.mktemp("disk") / "full"
    script = f"test ! -e {flag} || kill -9 $PPID"  # Its supervisor.
    assert matrix("run", "--", "sh", "-c", script).cell()["status"] == "pass"
    flag.touch()
    again = matrix("run", "--rerun", "--", "sh", "-c", script)
    assert (again.code, again.cell()["status"]) == (3, "error")
