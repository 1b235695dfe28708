import os

import pytest


@pytest.fixture
def docker(matrix, engine):
    matrix.flags += ["--sandbox", "docker"]
    return matrix


def test_a_container_has_no_network_no_capabilities_and_no_way_to_write_outside(docker, index):
    docker.write(
        "check.py",
        f"""
        import os, socket, sys
        assert os.getuid() == {os.getuid()}
        assert "CapEff:\\t0000000000000000" in open("/proc/self/status").read()
        assert not os.path.exists({str(docker.folder)!r})
        for folder in ("/", "/etc", sys.prefix, sys.base_prefix):
            assert os.statvfs(folder).f_flag & os.ST_RDONLY, folder
        reached = socket.socket().connect_ex(("127.0.0.1", {index.server.server_port})) == 0
        assert reached == (sys.argv[1] == "open")
        if sys.argv[1] == "closed":
            own = socket.create_server(("localhost", 0))
            socket.create_connection(("localhost", own.getsockname()[1]))
            assert [line.split()[-1] for line in open("/proc/net/route")] == ["IRTT"]
        """,
    )
    docker.write(
        "job.toml",
        """
        stages = [
            { name = "closed", run = "python check.py closed" },
            { name = "open", run = "python check.py open", network = true },
            { name = "elsewhere", run = "true", image = "no-such-image:1", needs = [] },
        ]
        """,
    )
    cells = {cell["target"]: cell for cell in docker("run", "job.toml").cells}
    assert cells["open"]["status"] == "pass", cells["open"]
    assert cells["elsewhere"]["status"] == "unplaceable"
    assert "docker pull" in cells["elsewhere"]["message"]


def test_with_no_engine_auto_means_plain_processes_and_docker_is_a_fault(matrix):
    nowhere = {"DOCKER_HOST": f"unix://{matrix.folder}/none.sock"}
    result = matrix("run", "--sandbox", "auto", "--", "true", **nowhere)
    assert result.cell()["status"] == "pass"
    assert "cannot be cut off from the network" in result.stderr
    refused = matrix("run", "--sandbox", "docker", "--", "true", **nowhere)
    assert refused.code == 3
    assert "--sandbox process" in refused.stderr


def test_an_axis_of_images_runs_each_cell_in_its_own(docker):
    docker.write(
        "job.toml",
        """
        axes.system = { images = { plain = "cpu", missing = "no-such-image:1" } }
        stages = [{ name = "look", run = "git --version" }]
        """,
    )
    assert docker("run", "job.toml").statuses("system") == {
        "plain": "pass",
        "missing": "unplaceable",
    }
    assert "cpu: matrix-cpu:" in docker.plain("images", "build", "cpu").stdout
