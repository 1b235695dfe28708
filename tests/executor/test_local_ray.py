import os
import re
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from matrix.executor import ray_internals
from matrix.sandbox.docker import OWNER_LABEL
from matrix.sandbox.docker import engine as docker_client
from tests.conftest import EXECUTABLE
from tests.watching import require, wait_until


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_only_one_module_uses_rays_private_names():
    allowed = Path(ray_internals.__file__)
    private = re.compile(r"\bray(\.\w+)*(\.| import (\w+, )*)_")
    modules = allowed.parents[1].rglob("*.py")
    assert [path for path in modules if private.search(path.read_text())] == [allowed]


def test_ray_talks_and_listens_on_loopback_only(matrix, tmp_path_factory):
    """In a namespace with no way out, but with an outer address for Ray to be tempted by."""
    namespace = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]
    is_possible = (
        shutil.which("strace") and not subprocess.run([*namespace, "ip", "link"]).returncode
    )
    require(is_possible, "strace, ip and a network namespace")
    trace, wheels = tmp_path_factory.mktemp("trace") / "calls", tmp_path_factory.mktemp("simple")
    script = f"""
        ip link set lo up && ip address add 192.0.2.7/24 dev lo
        {sys.executable} -m http.server 8000 --bind 127.0.0.1 --directory {wheels} 2>/dev/null &
        strace -f --seccomp-bpf -o {trace} -e trace=connect,sendto,sendmsg,bind "$@"
        code=$?; kill $!; exit $code
    """
    words = matrix.words("run", "--index-url", "http://127.0.0.1:8000", "--sandbox", "process")
    done = subprocess.run(
        [*namespace, "sh", "-c", script, "sh", EXECUTABLE, *words, "--", "true"],
        cwd=matrix.folder,
        env=os.environ | matrix.variables,
        capture_output=True,
        text=True,
    )
    assert '"executed": 1' in done.stdout, done.stderr
    calls = [line for line in trace.read_text().splitlines() if "htons(0)" not in line]
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', "\n".join(calls)))
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@pytest.mark.both_sandboxes
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_stage_or_container_outlives_the_driver(matrix, sandbox, ending):
    name = f"stage-{uuid.uuid4().hex}"
    matrix.write(
        "stubborn.py",
        """
        import os, signal, time
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        if os.fork() == 0:
            os.setsid()
        time.sleep(900)
        """,
    )

    def stages():
        words = ["stubborn.py", name]
        return [
            p for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [])[1:] == words
        ]

    driver = matrix.start(*matrix.words("run", "--", "python", "stubborn.py", name))
    wait_until(lambda: len(stages()) == 2 or driver.poll() is not None)
    family = [*psutil.Process(driver.pid).children(recursive=True), *stages()]
    (run,) = (
        p for p in os.scandir(f"{matrix.variables['MATRIX_CACHE']}/runs") if "." not in p.name
    )
    driver.send_signal(ending)
    assert driver.wait() == (130 if ending == signal.SIGINT else -9)
    if ending == signal.SIGKILL:
        wait_until(lambda: not any(map(is_alive, family)))
        matrix("run", "--", "true")
    else:
        assert not [process for process in family if is_alive(process)]
    assert not list(Path(matrix.variables["MATRIX_CACHE"], "scratch").iterdir())
    if sandbox == "docker":
        with docker_client() as client:
            assert not client.containers.list(
                all=True, filters={"label": f"{OWNER_LABEL}={run.name}"}
            )
    driver.stdout.close()
    driver.stderr.close()


def test_a_stage_that_no_node_can_hold_is_unplaceable_and_hides_no_other(matrix, index):
    index.history("lib", ["", "", "raise ValueError('broken')"])
    matrix.write(
        "job.toml",
        """
        axes.lib = ["1.0", "1.2"]
        [[stages]]
        name = "compile"
        run = "python -c 'import lib'"
        [[stages]]
        name = "infer"
        run = "true"
        resources = { edgetpu = 1 }
        """,
    )
    declared = matrix("run", "job.toml", "--no-bisect", MATRIX_RESOURCES="edgetpu=1")
    assert (declared.code, declared.statuses("lib")) == (0, {"1.0": "pass", "1.2": "fail"})
    gone = matrix("run", "job.toml", MATRIX_RESOURCES="edgetpu=0")
    assert gone.statuses("lib") == {"1.0": "unplaceable", "1.2": "fail"}
    assert gone.boundaries == [("break", "lib", "1.1", "1.2")]
    assert gone.code == 3


def test_a_stopped_node_leaves_no_process_for_another_to_reap():
    program = """
import ctypes, psutil
from matrix.executor.ray_daemon import PR_SET_CHILD_SUBREAPER
from matrix.executor.ray_process import RayProcess, private_token

ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
node = RayProcess(ip="127.0.0.1", cpu=1, token=private_token())
node.address()
node.stop()
print([child.name() for child in psutil.Process().children()])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
