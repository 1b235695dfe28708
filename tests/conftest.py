"""Runs the real command in a folder of its own, against a loopback index or the real one."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from matrix.cache.directory import Cache
from matrix.sandbox.docker import engine_answers
from tests.channel import Channel
from tests.index import Index

EXECUTABLE = Path(sys.executable).with_name("matrix")


def pytest_addoption(parser):
    parser.addoption("--sandbox", choices=["docker", "process"], help="Run every test in this one.")


def pytest_generate_tests(metafunc):
    """Tests that are marked run in both sandboxes. The others take the quicker."""
    if "sandbox" in metafunc.fixturenames:
        both = metafunc.definition.get_closest_marker("both_sandboxes")
        chosen = metafunc.config.getoption("sandbox")
        kinds = [chosen] if chosen else ["docker", "process"] if both else ["process"]
        if both and not chosen and (slow := both.kwargs.get("slow")):
            kinds[kinds.index(slow)] = pytest.param(slow, marks=pytest.mark.slow)
        metafunc.parametrize("sandbox", kinds, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture go to one worker, in order. The others spread freely."""
    for item in items:
        used = (fixture for *_, fixture in item._fixtureinfo.name2fixturedefs.values())
        if owners := [f.baseid for f in used if f.scope != "function" and "/" in f.baseid]:
            item.add_marker(pytest.mark.xdist_group(min(owners)))


@pytest.fixture(autouse=True)
def renewed_lease():
    """A worker outlives its tests, so its lease would protect all that the suite uses from `gc`."""
    usual = Cache.default()
    (usual.folder("leases") / usual.lease()).touch()


@pytest.fixture
def engine():
    if not cache(engine_answers)():
        reason = "no Docker engine answers"
        pytest.fail(f"{reason}, and CI must test it") if os.getenv("CI") else pytest.skip(reason)


@pytest.fixture
def sandbox(request):
    if request.param == "docker":
        request.getfixturevalue("engine")
    return request.param


@dataclass
class Finished:
    code: int
    stdout: str
    stderr: str

    def __getattr__(self, field):
        assert self.stdout, self.stderr
        return json.loads(self.stdout)[field]

    @property
    def swept(self):
        return [cell for cell in self.cells if cell["origin"] == "sweep"]

    @property
    def boundaries(self):
        return [(f["kind"], f["axis"], f["before"], f["after"]) for f in self.findings]

    def cell(self, **axes):
        wanted = {name.replace("_", "-"): value for name, value in axes.items()}
        (found,) = [
            cell
            for cell in self.swept
            if wanted.items() <= {n.replace("_", "-"): v for n, v in cell["axes"].items()}.items()
        ]
        return found

    def statuses(self, axis):
        return {cell["axes"][axis]: cell["status"] for cell in self.swept}


def finish(process):
    stdout, stderr = process.communicate(timeout=1500)
    assert "matrix/cli/" not in stderr and "a bug in matrix" not in stderr, stderr
    return Finished(process.returncode, stdout, stderr)


@dataclass
class Command:
    folder: Path
    flags: list
    variables: dict

    def __call__(self, verb, *arguments, **variables):
        return self.plain(*self.words(verb, *arguments), **variables)

    def words(self, verb, *arguments):
        return [verb, "--json", *self.flags, *arguments]

    def plain(self, *arguments, **variables):
        """Without the flags that the other calls are given."""
        return finish(self.start(*arguments, **variables))

    def start(self, *arguments, **options):
        return self.spawn(EXECUTABLE, *arguments, **options)

    def spawn(self, *command, stdout=subprocess.PIPE, **variables):
        """Start any program in the folder, with the variables that `matrix` gets."""
        return subprocess.Popen(
            list(map(str, command)),
            cwd=self.folder,
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | self.variables | variables,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
        )

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path


@pytest.fixture
def index():
    served = Index()
    yield served
    served.close()


@pytest.fixture
def channel(tmp_path_factory):
    return Channel(tmp_path_factory.mktemp("channel"))


@pytest.fixture
def matrix(tmp_path, tmp_path_factory, index, sandbox):
    """The command with a cache of its own, the loopback index and the tests' own Python."""
    flags = ["--index-url", index.url, "--sandbox", sandbox, "--python", sys.executable]
    variables = {"MATRIX_CACHE": str(tmp_path_factory.mktemp("cache")), "MATRIX_DB": ""}
    return Command(tmp_path, flags, variables)


@pytest.fixture
def real(tmp_path, engine):
    """The command as a user has it: PyPI, conda-forge, Docker and the usual cache."""
    return Command(tmp_path, [], {"MATRIX_DB": ""})
