"""One run of a job of three stages, which all the tests here hand on."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.conftest import Command, Finished
from tests.index import Index

JOB = """
[axes]
lib = ["1.0", "1.1"]

[[stages]]
name = "make"
run = "python make.py weights.bin --api-key=typed-key --eos-token '<|endoftext|>' {model}"
with = { model = "net.py" }
packages = []
pass_env = ["SESAME"]

[[stages]]
name = "convert"
run = ["sh", "-c", "cp $MATRIX_IN/make/reference $MATRIX_OUT/model"]
packages = []
files = []

[[stages]]
name = "use"
run = "python use.py"
files = ["use.py"]
env = { MODE = "strict" }
"""
MAKE = """
import os, pathlib, secrets, sys
weights = pathlib.Path(sys.argv[1]).read_text()
pathlib.Path(os.environ["MATRIX_OUT"], "reference").write_text(weights + secrets.token_hex())
"""
USE = """
import os, pathlib, lib
inputs = pathlib.Path(os.environ["MATRIX_IN"])
assert (inputs / "make/reference").read_text() == (inputs / "convert/model").read_text()
lib.load()
"""
BROKEN = "def load(): raise ValueError(f'``` | <b>no</b> rank 4 in {object()}, see {__file__}')"


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    index = Index()
    index.history("lib", ["def load(): pass", BROKEN])
    url = index.url.replace("://", "://me:index-password@")
    flags = ["--index-url", url, "--sandbox", "process", "--python", sys.executable]
    cache = str(tmp_path_factory.mktemp("cache"))
    variables = {"MATRIX_CACHE": cache, "MATRIX_DB": "", "SESAME": "open-sesame"}
    command = Command(tmp_path_factory.mktemp("project"), flags, variables)
    files = {"job.toml": JOB, "make.py": MAKE, "use.py": USE, "weights.bin": "w:"}
    files |= {"net.py": "LAYERS = 3", "resnet-50.tar.gz": "weights"}
    for name, text in (files | {".env": "A=1", "login.py": "KEY = 'open-sesame'"}).items():
        command.write(name, text)
    result = command("run", "job.toml")
    assert result.boundaries == [("break", "lib", "1.0", "1.1")]
    yield command, result, index
    index.close()


@pytest.fixture
def project(planted):
    return planted[0]


@pytest.fixture
def elsewhere(project, tmp_path):
    """The same database on a machine whose cache is empty."""
    return replace(project, variables=project.variables | {"MATRIX_CACHE": str(tmp_path / "cache")})


@pytest.fixture(scope="session")
def maintainer(tmp_path_factory):
    """Runs a repro's script with a bare Python and no variables; with uv, unless told otherwise."""
    tools = tmp_path_factory.mktemp("tools")
    shutil.copy(find_uv_bin(), tools)
    python = Path(sys.base_prefix, "bin", "python3")

    def run(folder, *arguments, uv=True, **given):
        variables = {"PATH": f"{tools}:" * uv + os.defpath, "HOME": str(tools)}
        certificates = {n: v for n, v in os.environ.items() if n.startswith("SSL_CERT")}
        done = subprocess.run(
            [python, "-I", folder / "repro.py", *arguments],
            env=variables | certificates | given,
            cwd="/",
            capture_output=True,
            text=True,
        )
        assert "repro.py" not in done.stderr, done.stderr
        return Finished(done.returncode, done.stdout, done.stderr)

    return run
