"""Engines and mounts other than a local Docker's. Where one cannot be had, its answers stand in."""

import json
import os
import subprocess
import sys
import threading

import pytest

from matrix import liveness
from matrix.sandbox import docker
from matrix.sandbox.launch import SUPERVISOR
from tests.sandbox.launching import Stage


def test_a_container_is_made_to_suit_its_engine():
    def features(*options, **more):
        return docker.EngineFeatures.of({"SecurityOptions": options, "MemoryLimit": True, **more})

    usual = features("name=seccomp,profile=default")
    assert usual.user == f"{os.getuid()}:{os.getgid()}"
    assert usual.host_config(9)["security_opt"] == ["no-new-privileges"]
    assert features("name=rootless").user == features(Rootless=True).user == "0:0"
    assert features("name=rootless", CgroupVersion="2").host_config(9)["mem_limit"] == 9
    assert "mem_limit" not in features("name=rootless", CgroupVersion="1").host_config(9)
    assert "label=disable" in features("name=selinux").host_config(9)["security_opt"]
    assert features("name=userns").host_config(9)["userns_mode"] == "host"


def test_where_locks_do_not_cross_a_stage_lives_as_long_as_its_run(tmp_path):
    """The supervisor is shown files that nobody has locked, as on Docker Desktop."""
    os.mkfifo(pipe := tmp_path / "pipe")
    launch = Stage(tmp_path).launch("sh", "-c", f"sleep 4; exec sleep 600 >{pipe}")
    (unlocked := launch.scratch / "lifeline").touch()
    path = launch.write_config(liveness_file=unlocked, contained=True)
    sooner = {"heartbeat": {"seconds": 0.1, "max_missed": 30}}
    path.write_text(json.dumps(json.loads(path.read_text()) | sooner))
    run = liveness.hold(tmp_path / "run")
    with launch.heartbeat(tmp_path / "run"):
        supervisor = subprocess.Popen([sys.executable, SUPERVISOR], stdin=subprocess.PIPE)
        opened = []
        opening = threading.Thread(target=lambda: opened.append(pipe.open()), daemon=True)
        opening.start()
        supervisor.stdin.write(f"{json.dumps(str(path))}\n".encode())
        supervisor.stdin.close()
        opening.join(60)
        assert opened, "the stage was ended while its run lived"
        os.close(run)
        assert supervisor.wait(60) == 0
    with opened[0] as output:
        assert output.read() == ""
    assert launch.ending() is None


@pytest.mark.usefixtures("engine")
def test_a_run_and_its_shell_use_the_engine_of_dockers_context(matrix, tmp_path_factory):
    """The context's socket is a link to the usual one, and a `docker` of ours notes its use."""
    folder = tmp_path_factory.mktemp("d")
    ask = ["docker", "context", "inspect", "--format={{.Endpoints.docker.Host}}"]
    (folder / "s").symlink_to(subprocess.check_output(ask, text=True).strip().partition("://")[2])
    chosen = {"DOCKER_CONFIG": str(folder), "DOCKER_HOST": "", "DOCKER_CONTEXT": ""}
    for name, socket in (("mine", "s"), ("gone", "none")):
        create = ["docker", "context", "create", name, f"--docker=host=unix://{folder}/{socket}"]
        subprocess.run(create, env=os.environ | chosen, check=True, capture_output=True)
    matrix.flags += ["--sandbox", "docker"]
    for name in ("gone", "unknown"):
        refused = matrix("run", "--", "true", **chosen | {"DOCKER_CONTEXT": name})
        assert (refused.code, "no Docker engine answers" in refused.stderr) == (3, True)
    chosen["DOCKER_CONTEXT"] = "mine"
    cell = matrix("run", "--", "true", **chosen).cell()
    real = subprocess.check_output(["sh", "-c", "command -v docker"], text=True).strip()
    (folder / "docker").write_text(f'#!/bin/sh\n{real} context show >{folder}/used\n{real} "$@"')
    (folder / "docker").chmod(0o755)
    chosen["PATH"] = f"{folder}:{os.environ['PATH']}"
    shell = matrix.plain("shell", "--cell", cell["id"], "--", "echo", "inside", **chosen)
    assert (shell.stdout, (folder / "used").read_text()) == ("inside\n", "mine\n"), shell.stderr


def test_doctor_runs_a_command_in_the_sandbox_and_says_why_it_cannot(matrix, index, engine):
    def attempt(*prefix):
        words = [*prefix, sys.executable, "-m", "matrix", "doctor", "--json"]
        variables = os.environ | {"UV_DEFAULT_INDEX": index.url} | matrix.variables
        done = subprocess.run(words, env=variables, capture_output=True, text=True)
        (check,) = [c for c in json.loads(done.stdout)["checks"] if c["name"] == "attempt"]
        return done.returncode, check["health"], check["detail"]

    assert attempt() == (0, "ok", "a command ran in a container")
    # As when matrix runs in a container: the engine cannot see what is mounted here.
    namespace = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else [])]
    mount = 'mount -t tmpfs tmpfs "$MATRIX_CACHE" && exec "$@"'
    code, health, detail = attempt(*namespace, "sh", "-c", mount, "sh")
    assert (code, health) == (3, "broken")
    assert "The engine does not see this machine's files" in detail
