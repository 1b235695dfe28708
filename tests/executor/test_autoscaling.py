"""Against Ray's own autoscaler, on a host whose network has nothing but loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from matrix.executor.ray_process import ray_variables
from tests.conftest import EXECUTABLE, finish
from tests.hosts import Host
from tests.watching import require, rows, wait_until

HERE = Path(__file__).parent
STAND_INS = f"{HERE / 'devices'}:{os.environ['PATH']}"
T4 = {"PATH": STAND_INS, "CARDS": "0, GPU-t0, Tesla T4, 15360, 580.65.06, 7.5"}
A100 = {"PATH": STAND_INS, "CARDS": "0, GPU-a0, NVIDIA A100, 40960, 535.104.05, 8.0"}
GROUPS = {
    "head": ({}, {}, 0),
    "cpu": ({"CPU": 1, "memory": 1 << 30}, {}, 2),
    "t4": ({"CPU": 1, "GPU": 1, "memory": 1 << 29}, T4, 3),
    "a100": ({"CPU": 1, "GPU": 1, "accelerator_type:A100": 1}, A100, 1),
    "coral": ({"CPU": 1, "edgetpu": 1, "memory": 1 << 29}, {"MATRIX_RESOURCES": "edgetpu=1"}, 1),
}
"""Each group's resources, its nodes' variables, and the most nodes that it may have."""
pytestmark = pytest.mark.slow


@pytest.fixture
def head(tmp_path):
    require(not subprocess.run(["unshare", "--net", "ip", "link"]).returncode, "namespaces and ip")
    variables = ray_variables(None) | {"RAY_enable_autoscaler_v2": "1", "VK_DRIVER_FILES": "/none"}
    host = Host("head", tmp_path / "head", variables | {"no_proxy": "*", "NO_PROXY": "*"})
    host.flags = ["--index-url", "http://127.0.0.1:8000", "--sandbox", "process"]
    host.flags += ["--python", sys.executable, "--address", "127.0.0.1"]
    yield host
    host.kill()


def autoscale(host, *groups, idle_seconds):
    """Start a head without cores, and an autoscaler that may add nodes of these groups."""

    def background(*words, **variables):
        logged = ("sh", "-c", '"$@" >>/tmp/log 2>&1', "sh")
        return host.spawn(*logged, sys.executable, *words, **variables)

    types = {
        name: {"resources": resources, "node_config": variables, "max_workers": most}
        for name, (resources, variables, most) in GROUPS.items()
        if name in ("head", *groups)
    }
    provider = {"type": "external", "module": "node_provider.LoopbackProvider"}
    config = {
        "cluster_name": "test",
        "provider": provider | {"disable_node_updaters": True, "disable_launch_config_check": True},
        "available_node_types": types,
        "head_node_type": "head",
        "max_workers": 9,
        **{f"{role}setup_commands": [] for role in ("", "head_", "worker_")},
        **{
            "worker_start_ray_commands": [],
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
        },
        "idle_timeout_minutes": idle_seconds / 60,
    }
    (host.disk / "cluster.yaml").write_text(json.dumps(config))
    background("-m", "http.server", 8000, "--bind", "127.0.0.1", "--directory", "/tmp/work")
    own = {"RAY_CLOUD_INSTANCE_ID": "head", "RAY_NODE_TYPE_NAME": "head"}
    node = background(HERE / "node_provider.py", "{}", **own)
    wait_until((host.disk / "started").exists, node)
    monitor = background(
        *("-m", "ray.autoscaler.v2.monitor", "--gcs-address=127.0.0.1:6379"),
        *("--autoscaling-config=/tmp/cluster.yaml", "--logs-dir=/tmp"),
        PYTHONPATH=str(HERE),
        AUTOSCALER_UPDATE_INTERVAL_S="1",
    )
    wait_until((host.disk / "history").exists, monitor)


def groups(host, event):
    """The group of each node that the autoscaler has had `start` or `end`, sorted."""
    lines = map(str.split, (host.disk / "history").read_text().splitlines())
    return sorted(name.partition("-")[0] for what, name in lines if what == event)


def test_a_cluster_without_workers_grows_by_kind_of_device_finishes_and_shrinks(head):
    autoscale(head, "cpu", "t4", "coral", idle_seconds=15)
    head.write(
        "stage.py",
        """
        import os, pathlib, sys, time
        pathlib.Path("/tmp/began-" + sys.argv[1]).touch()
        while not os.path.exists("/tmp/end-" + sys.argv[1][:3]):
            time.sleep(0.1)
        """,
    )
    head.write(
        "job.toml",
        """
        axes.n = { values = [1, 2] }
        stages = [
          { name = "convert", run = "python stage.py cpu{n}", resources.memory = "1GB" },
          { name = "infer", run = "true", resources.gpu = 1 },
          { name = "tpu", run = "python stage.py tpu", needs = [], resources.edgetpu = 1 },
        ]
        """,
    )
    driver = head.start(*head.words("run", "job.toml"))
    # Both at once need a second node, which only the waiting attempt can have asked for.
    wait_until(lambda: len(list(head.disk.glob("began-*"))) == 3, driver)
    (head.disk / "end-cpu").touch()
    passed = "SELECT * FROM attempts WHERE stage = 'infer' AND status = 'pass'"
    wait_until(lambda: len(rows(head.folder, passed)) == 2, driver)
    assert groups(head, "start").count("cpu") == 2

    def left():
        return len(groups(head, "start")) - len(groups(head, "end"))

    wait_until(lambda: left() == 1, driver)
    assert "coral" not in groups(head, "end")
    (head.disk / "end-tpu").touch()
    run = finish(driver)
    assert (run.code, {cell["status"] for cell in run.swept}) == (0, {"pass"}), run
    assert "no workers yet" in run.stderr and "was idle, and has left" in run.stderr
    assert len(rows(head.folder, "SELECT * FROM attempts WHERE stage = 'convert'")) == 2
    wait_until(lambda: not left())


def test_a_model_gets_its_group_and_a_request_that_cannot_be_met_ends(head):
    """The GPU's node stays, and is idle while `make` runs, so it is released and used again."""
    autoscale(head, "cpu", "t4", "a100", idle_seconds=3600)
    head.write(
        "job.toml",
        """
        axes.card = { values = ["A100", "H100"] }
        stages = [
          { name = "make", run = "sh -c 'sleep 20; touch {out}/model'" },
          { name = "read", run = "ls {in}/make/model", resources = { gpu = 1, device = "{card}" } },
          { name = "tpu", run = "true", needs = [], resources.edgetpu = 1 },
        ]
        """,
    )
    # It sees no node's processes, as from another machine, and joins through a node of its own.
    apart = ("unshare", "--pid", "--fork", "--mount-proc", EXECUTABLE)
    run = finish(head.spawn(*apart, *head.words("run", "job.toml", "--no-bisect")))
    assert [cell["status"] for cell in run.swept].count("unplaceable") == 2, run
    assert run.cell(card="A100")["status"] == "pass"
    agents = ["NodeAgent" in log.read_text() for log in head.disk.glob("ray/*_2*/logs/worker*.out")]
    assert sum(agents) > len(groups(head, "start"))
    # One GPU node may be started to see its model. No more follow when that is the wrong one.
    assert groups(head, "start") in (["a100", "cpu"], ["a100", "cpu", "t4"])
