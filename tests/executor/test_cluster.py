"""Three nodes and a driver that share no disk. The last test destroys two of the nodes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from matrix.cache.directory import remove
from matrix.sandbox import images
from matrix.steps import _vulkan
from tests.channel import Channel
from tests.conftest import finish
from tests.hosts import Network
from tests.index import project, wheel
from tests.watching import require, rows, wait_until

STAND_INS = f"{Path(__file__).parent / 'devices'}:{os.environ['PATH']}"
A100S = "\n".join(f"{n}, GPU-a{n}, NVIDIA A100, 40960, 535.104.05, 8.0" for n in (0, 1))
T4 = "0, GPU-t0, Tesla T4, 15360, 580.65.06, 7.5"
NO_VULKAN = {"VK_DRIVER_FILES": "/none"}
IMPATIENT = {"RAY_health_check_timeout_ms": "4000", "RAY_health_check_period_ms": "500"}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    require(not subprocess.run(["unshare", "--net", "ip", "link"]).returncode, "namespaces and ip")
    made = Network(disks := tmp_path_factory.mktemp("hosts"))
    yield made
    made.close()
    remove(disks)  # Gigabytes, which pytest would keep after the run.


@pytest.fixture(scope="module")
def hosts(network):
    one = network.add("one", MATRIX_RESOURCES="cpu=1,edgetpu=1", **NO_VULKAN, **IMPATIENT)
    two = network.add("two", MATRIX_RESOURCES="cpu=3", PATH=STAND_INS, CARDS=A100S, **NO_VULKAN)
    three = network.add("three", MATRIX_RESOURCES="cpu=1", PATH=STAND_INS, CARDS=T4)
    desk = network.add("desk")
    started = one.plain("cluster", "start", "--head", "--node-ip-address", one.address)
    assert started.code == 0, started.stderr
    for host in (two, three, desk):
        shutil.copytree(one.disk / "home/.ray", host.disk / "home/.ray")
    for joining in [
        host.start("cluster", "start", "--address", one.address) for host in (two, three)
    ]:
        assert finish(joining).code == 0
    return SimpleNamespace(one=one, two=two, three=three, desk=desk)


@pytest.fixture
def desk(network, hosts, index):
    """A machine that is no node, with an empty folder."""
    shutil.rmtree(hosts.desk.folder)
    hosts.desk.folder.mkdir()
    hosts.desk.flags = ["--index-url", network.serve(index), "--sandbox", "process"]
    hosts.desk.flags += ["--python", sys.executable, "--address", f"{hosts.one.address}:6379"]
    return hosts.desk


def test_the_cluster_lists_its_nodes_and_refuses_a_stranger(hosts):
    nodes = hosts.two.plain("cluster", "status", "--json").nodes
    assert [(node["host"], node["cpu"], node["head"]) for node in nodes] == [
        ("one", 1, True),
        ("three", 1, False),
        ("two", 3, False),
    ]
    assert (hosts.one.disk / "home/.ray/auth_token").stat().st_mode & 0o077 == 0
    for stranger in ({"RAY_AUTH_TOKEN": "guess"}, {"HOME": "/tmp/other"}):
        refused = hosts.desk.plain("cluster", "start", "--address", hosts.one.address, **stranger)
        assert (refused.code, "token" in refused.stderr) == (2, True)


def test_each_device_stage_gets_its_own_share_on_a_node_that_has_one(desk):
    desk.write("vulkan.py", Path(_vulkan.__file__).read_text())
    desk.write(
        "look.py",
        """
        import os, sys, time, vulkan
        time.sleep(0.3)
        print(os.environ["CUDA_VISIBLE_DEVICES"], end="")
        if "vulkan" in sys.argv:
            assert [d.uuid for d in vulkan.devices()] == [os.environ["MATRIX_DEVICES"]]
        """,
    )
    desk.write(
        "job.toml",
        """
        axes.n = { values = [1, 2, 3, 4, 5] }
        axes.card = { values = ["A100", "T4", "A10", "cpu"] }
        stages = [
          { name = "convert", run = "python look.py {n}" },
          { name = "half", run = "python look.py", resources = { gpu = 0.5, device = "{card}" } },
          { name = "pair", run = "python look.py", needs = ["convert"], resources.gpu = 2 },
          { name = "big", run = "python look.py", needs = ["convert"], resources = { gpu = 0.1, device_memory = "30GB" } },
          { name = "tpu", run = "python look.py", needs = ["convert"], resources.edgetpu = 1 },
          { name = "shade", run = "python look.py vulkan", needs = ["convert"], resources.vulkan = 1 },
        ]
        """,  # noqa: E501
    )
    run = desk("run", "job.toml")
    assert {c["axes"].get("card") for c in run.swept if c["status"] != "pass"} == {"A10"}, run
    missing = run.cell(n="1", card="A10")
    assert missing["status"] == "unplaceable"
    assert "two has 3 cpu" in missing["message"] and "2 NVIDIA A100" in missing["message"]

    attempts = rows(desk.folder, "SELECT *, text FROM attempts JOIN logs ON attempt = uid")
    for attempt in attempts:
        attempt["held"] = json.loads(attempt["held"])
    a100 = "NVIDIA A100, driver 535.104.05"
    placed = {(a["stage"], a["node"], a["device"].split(" (")[0]) for a in attempts if a["device"]}
    assert placed == {
        *((stage, "two", a100) for stage in ("half", "pair", "big")),
        ("half", "three", "Tesla T4, driver 580.65.06"),
        ("tpu", "one", "declared edgetpu"),
        ("shade", "three", "llvmpipe"),
    }
    assert len({a["node"] for a in attempts if a["stage"] == "convert"}) > 1
    cores = {"one": 1, "two": 3, "three": 1}
    for attempt in attempts:
        gpus = [name[-1] for name in attempt["held"] if name.startswith("gpu")]
        assert [uuid[-1] for uuid in attempt["text"].split(",") if uuid] == gpus
        assert attempt["device"] or attempt["held"] == {"cpu": 1}
        assert attempt["stage"] != "big" or 0.75 in attempt["held"].values()
        beside = [
            other["held"]
            for other in attempts
            if other["node"] == attempt["node"]
            and other["started_at"] <= attempt["started_at"] < other["finished_at"]
        ]
        for name in attempt["held"]:
            limit = cores[attempt["node"]] if name == "cpu" else 1
            assert sum(held.get(name, 0) for held in beside) <= limit


def test_conda_packages_of_a_folder_reach_nodes_and_suit_their_drivers(desk):
    channel = Channel(desk.folder / "channel")
    channel.add("tool", "1.0", "echo cpu", build="cpu_0")
    for number, cuda in ((100, "12"), (200, "13")):
        channel.add(
            "tool", "1.0", f"echo {cuda}", build=f"cuda_{number}", needs=[f"__cuda >={cuda}"]
        )
    desk.write(
        "job.toml",
        """
        channels = ["channel", "nodefaults"]
        axes.card = { values = ["A100", "T4", "cpu"] }
        [[stages]]
        name = "use"
        run = "tool"
        packages = ["conda:tool"]
        files = []
        resources = { gpu = 1, device = "{card}" }
        """,
    )
    run = desk("run", "job.toml")
    assert {cell["status"] for cell in run.swept} == {"pass"}, run
    attempts = rows(desk.folder, "SELECT device, text FROM attempts JOIN logs ON attempt = uid")
    said = {(a["device"] or "cpu").split(",")[0]: a["text"].strip() for a in attempts}
    assert said == {"NVIDIA A100": "12", "Tesla T4": "13", "cpu": "cpu"}


@pytest.mark.parametrize("megabytes", [40, pytest.param(2200, marks=pytest.mark.slow)])
def test_files_wheels_and_artefacts_reach_nodes_that_lack_them(desk, megabytes):
    for name, content in [wheel("linked", "1.0"), *project("mine", "1.0").items()]:
        desk.write(f"{'links' if 'linked' in name else 'mine'}/{name}", "").write_bytes(content)
    desk.write(
        "pass_on.py",
        f"""
        import hashlib, linked, mine, os, pathlib, sys
        def digest(path):
            return hashlib.file_digest(path.open("rb"), "md5").hexdigest()
        out, given = pathlib.Path(os.environ["MATRIX_OUT"]), pathlib.Path(os.environ["MATRIX_IN"])
        if sys.argv[1] == "make":
            with (out / "model").open("wb") as file:
                file.writelines(os.urandom(1 << 10) * (1 << 10) for _ in range({megabytes}))
            (out / "digest").write_text(digest(out / "model"))
            (out / "alias").symlink_to("model")
        else:
            assert digest(given / "make/alias") == (given / "make/digest").read_text()
            assert not (given / "make/model").stat().st_mode & 0o222
        """,
    )
    desk.write(
        "job.toml",
        """
        stages = [
          { name = "make", run = "python pass_on.py make", resources.cpu = 3 },
          { name = "read", run = "python pass_on.py read", resources.edgetpu = 1 },
        ]
        """,
    )
    run = desk("run", "job.toml", "--find-links", "links", "--with", "linked", "--with", "./mine")
    assert run.cell()["status"] == "pass", run
    assert [row["node"] for row in rows(desk.folder, "SELECT node FROM attempts")] == ["two", "one"]
    assert not list((desk.disk / "cache").glob("artefacts/*"))


@pytest.mark.slow
def test_a_cluster_that_someone_else_started_is_joined_and_its_death_is_a_fault(network, index):
    host = network.add("theirs", PATH=STAND_INS, CARDS=A100S, RAY_AUTH_MODE="disabled")
    (host.disk / "home").mkdir()
    (host.disk / "home/ray_bootstrap_config.yaml").write_text("{}")
    ray = (Path(sys.executable).with_name("ray"), "start", "--head", "--disable-usage-stats")
    limits = (
        "--num-cpus=2",
        "--num-gpus=1",
        '--resources={"TPU": 0}',
        "--object-store-memory=99000000",
    )
    started = host.spawn(*ray, *limits, f"--node-ip-address={host.address}")
    assert started.wait() == 0
    visitor = network.add("visitor")
    visitor.flags = ["--index-url", network.serve(index), "--sandbox", "process"]
    visitor.flags += ["--python", sys.executable, "--address", host.address]
    run = visitor("run", "--gpu", "1", "--", "sh", "-c", 'test "$CUDA_VISIBLE_DEVICES" = 0')
    assert run.cell()["status"] == "pass", run
    assert visitor("run", "--gpu", "2", "--", "true").cell()["status"] == "unplaceable"

    driver = visitor.start(*visitor.words("run", "--", "sh", "-c", "touch /tmp/began; sleep 600"))
    wait_until((host.disk / "began").exists, driver)
    host.kill()
    ended = finish(driver)
    assert (ended.code, ended.cell()["status"]) == (3, "error")


@pytest.mark.slow
def test_a_node_with_an_engine_of_its_own_gets_the_drivers_image(network, index, engine):
    require(shutil.which("dockerd"), "dockerd")
    host = network.add("docked", DOCKER_HOST="unix:///tmp/engine.sock")
    daemon = "dockerd -H $DOCKER_HOST --data-root /tmp/engine -s vfs --bridge none --iptables=false"
    (host.disk / "own").write_text("{}")
    host.spawn("sh", "-c", f"mount -t tmpfs run /run && {daemon} --config-file /tmp/own 2>/tmp/log")
    wait_until((host.disk / "engine.sock").exists)
    assert host.plain("cluster", "start", "--head", "--node-ip-address", host.address).code == 0
    builder = network.add("builder")
    shutil.copytree(host.disk / "home/.ray", builder.disk / "home/.ray")
    builder.flags = ["--index-url", network.serve(index), "--python", sys.executable]
    run = builder("run", "--address", host.address, "--", "test", "-e", "/.dockerenv")
    assert run.cell()["status"] == "pass", run
    about = ("docker", "inspect", "--format={{.Id}}", images.tag("cpu"))
    assert finish(host.spawn(*about)).stdout == finish(builder.spawn(*about)).stdout != ""


def test_a_failure_of_one_node_alone_is_blamed_on_no_release(desk, index):
    index.history("lib", [""] * 6)
    run = desk("run", "--axis", "lib=all", "--", "sh", "-c", 'test "$(uname -n)" != three')
    assert rows(desk.folder, "SELECT * FROM attempts WHERE status = 'fail'")
    assert (run.code, run.findings) == (0, [])


def test_an_attempt_that_runs_alone_holds_its_node_and_no_other(desk, hosts, index):
    """Each stage's search probes 1.1, where the hog's limit has it repeated alone."""
    index.history("lib", ["", "", "import sys; raise ValueError(sys.argv[1])"])
    desk.write(
        "job.toml",
        """
        axes.lib = ["1.0", "1.2"]
        [[stages]]
        name = "hog"
        run = "python stage.py hog"
        resources = { edgetpu = 1, memory = "100MB" }
        [[stages]]
        name = "other"
        run = "python stage.py other"
        resources.cpu = 3
        needs = []
        """,
    )
    desk.write(
        "stage.py",
        """
        import os, pathlib, sys, time, lib
        if lib.VERSION == "1.0":
            sys.exit()
        if sys.argv[1] == "hog" and not os.path.exists("/tmp/hogged"):
            pathlib.Path("/tmp/hogged").touch()
            held = b"x" * (400 << 20)
            time.sleep(60)
        pathlib.Path("/tmp/began").touch()
        while not os.path.exists("/tmp/end"):
            time.sleep(0.05)
        """,
    )
    driver = desk.start(*desk.words("run", "job.toml"))
    wait_until(lambda: all((h.disk / "began").exists() for h in (hosts.one, hosts.two)), driver)
    for host in (hosts.one, hosts.two):
        (host.disk / "end").touch()
    assert finish(driver).code == 0
    alone = rows(desk.folder, "SELECT DISTINCT node, status FROM attempts WHERE alone")
    assert alone == [{"node": "one", "status": "pass"}]


@pytest.mark.slow
def test_a_killed_node_and_a_cut_off_node_change_no_result(desk, hosts, index):
    index.history("lib", ["", "", "", "raise ValueError('planted')", "raise ValueError('planted')"])
    desk.write(
        "stage.py",
        """
        import os, pathlib, secrets, sys, time
        out, given = pathlib.Path(os.environ["MATRIX_OUT"]), pathlib.Path(os.environ["MATRIX_IN"])
        if sys.argv[1] == "export":
            (out / "model").write_text(secrets.token_hex())
        elif sys.argv[1] == "convert":
            (out / "model").write_text((given / "export/model").read_text())
        else:
            while os.path.exists("/tmp/doomed"):
                pathlib.Path("/tmp/stalled").touch()
                time.sleep(0.1)
            assert (given / "export/model").read_text() == (given / "convert/model").read_text()
            import lib
        """,
    )
    desk.write(
        "job.toml",
        """
        axes = { lib = ["1.0", "1.1", "1.4"], size = { values = [1, 2, 3, 4, 5, 6] } }
        stages = [
          { name = "export", run = "python stage.py export {size}", packages = [] },
          { name = "convert", run = "python stage.py convert", packages = [] },
          { name = "infer", run = "python stage.py infer" },
        ]
        """,
    )
    for host in (hosts.two, hosts.three):
        (host.disk / "doomed").touch()
    driver = desk.start(*desk.words("run", "job.toml"))
    wait_until(lambda: all((h.disk / "stalled").exists() for h in (hosts.two, hosts.three)), driver)
    hosts.two.kill()
    hosts.three.cut_off()
    spread = finish(driver)
    assert spread.code == 0, spread.stderr
    errors = rows(desk.folder, "SELECT node FROM attempts WHERE status = 'error'")
    assert {"two", "three"} <= {row["node"] for row in errors}

    desk.flags[-2:] = ["--db", "results/single.db"]
    single = desk("run", "job.toml")

    def grid(run):
        return {json.dumps(cell["axes"]): (cell["status"], cell["signature"]) for cell in run.swept}

    assert grid(spread) == grid(single)
    assert spread.boundaries == single.boundaries == [("break", "lib", "1.2", "1.3")]

    bystander = hosts.one.spawn("sleep", "900")
    assert "Stopped" in hosts.one.plain("cluster", "stop").stdout
    left = finish(hosts.one.spawn("sh", "-c", "cat /proc/[0-9]*/comm")).stdout.split()
    assert "sleep" in left and not {"raylet", "gcs_server"} & set(left)
    assert desk.plain("cluster", "status", "--address", hosts.one.address).code == 3
    bystander.kill()
