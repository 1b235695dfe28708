"""conda environments, from a planted channel. Only the tests that say so ask conda-forge."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest

from matrix import host, liveness
from matrix.cache import gc
from matrix.cache.directory import Cache
from matrix.envs.conda_resolver import CondaResolution
from matrix.envs.conda_specs import CondaSpec, as_compared
from matrix.envs.cuda import supported_by
from matrix.envs.environments import environment, private_copy
from matrix.envs.index_settings import CondaChannel, IndexSettings
from matrix.envs.installer import Installer
from matrix.envs.lock import Lock, Recipe
from matrix.envs.releases import ReleaseIndex
from matrix.errors import InfrastructureError, Unresolvable
from matrix.sandbox.process import ProcessSandbox
from tests.channel import BROKEN
from tests.watching import rows

TOKEN = "tk-0123456789abcdef0123"


class Machine:
    """Resolves and installs with one cache. Each call is a run of its own."""

    def __init__(self, folder, channel):
        self.cache, self.url = Cache(folder / "cache"), str(channel.folder)
        self.sandbox = ProcessSandbox(folder / "alive")
        liveness.hold(folder / "alive")

    def installer(self):
        channels = (CondaChannel.at(self.url), CondaChannel("nodefaults"))
        return Installer(self.cache, self.sandbox, IndexSettings(channels=channels))

    def lock(self, *names, **fields):
        installer, lines = self.installer(), tuple(f"conda:{name}" for name in names)
        recipe = Recipe(python=sys.executable, requirements=lines, image="cpu", as_of=None)
        index, now = ReleaseIndex(installer.indexes), datetime.now(UTC)
        return CondaResolution(replace(recipe, **fields), installer, index, now).lock()[0]

    def versions(self, *names, **fields):
        packages = self.lock(*names, **fields).packages
        return {name.removeprefix("conda:"): value for name, value in packages.items()}

    def build(self, lock):
        return environment(self.installer(), lock, "cpu")


@pytest.fixture
def machine(tmp_path, channel, monkeypatch):
    monkeypatch.setitem(host.VARIABLES, "MATRIX_CACHE", str(tmp_path / "cache"))
    return Machine(tmp_path, channel)


def causes(finding):
    return [(cause["package"], cause["before"], cause["after"]) for cause in finding["cause"]]


@pytest.mark.parametrize(
    ("typed", "written", "pinned"),
    [
        ("conda:NumPy", "conda:numpy", None),
        ("numpy=1.26", "conda:numpy==1.26.*", None),
        ("numpy=1.26.4", "conda:numpy==1.26.4.*", "1.26.4"),
        ("numpy 1.26.4 py311_0", "conda:numpy==1.26.4=py311_0", "1.26.4"),
        ("conda:_x_y==1!2=h0_1", "conda:_x_y==1!2=h0_1", "1!2"),
        ("libblas=*=*mkl", "conda:libblas=*=*mkl", None),
        ("a >=1,<2 *cpu*", "conda:a>=1,<2 *cpu*", None),
        ("a 1.2|1.3.*", "conda:a==1.2|1.3.*", None),
        ("a 1.2.*|1.3", "conda:a 1.2.*|==1.3", None),
        ("a=1.2.*=b*", "conda:a 1.2.* b*", None),
    ],
)
def test_a_spec_is_written_in_one_way_that_reads_back(typed, written, pinned):
    spec = CondaSpec.parse(typed)
    assert (str(spec), spec.pinned, CondaSpec.parse(written)) == (written, pinned, spec)


def test_builds_are_named_only_where_the_versions_do_not_tell():
    old = "0.3.21=pthreads_h78a6416_3"
    assert as_compared("conda:a", old, "0.3.28=pthreads_h94d23a6_1") == ("0.3.21", "0.3.28")
    assert as_compared("conda:a", None, old) == (None, "0.3.21")
    for new in ("0.3.21=pthreads_h78a6416_4", "0.3.28=openmp_hd680484_0"):
        assert as_compared("conda:a", old, new) == (old, new)


def test_an_environment_is_of_its_own_date_and_in_layers(machine, channel):
    channel.history("dep", ["", "", "", ""])
    channel.add("old", "1.0", needs=["dep"], day="2023-02-01")
    channel.add("old", "1.0", needs=["dep"], day="2023-06-01", build="h1_1")
    channel.add("new", "1.0", day="2023-05-01")
    channel.add("early", "1.0", needs=["dep >=1.2"], day="2023-01-01")
    assert machine.versions("old==1.0") == {"dep": "1.1=h0_0", "old": "1.0=h0_0"}
    assert machine.versions("old==1.0=h1_1")["dep"] == "1.3=h0_0"
    assert machine.versions("old==1.0", "new==1.0")["dep"] == "1.1=h0_0"
    assert machine.versions("old==1.0", as_of="now") == {"dep": "1.3=h0_0", "old": "1.0=h1_1"}
    assert machine.versions("dep", as_of="2023-01-15T00:00:00+00:00") == {"dep": "1.0=h0_0"}
    assert machine.versions("early==1.0")["dep"] == "1.3=h0_0"
    with pytest.raises(Unresolvable, match=r"dep >=1\.2"):
        machine.lock("early", "dep==1.0")


def test_a_pinned_library_is_the_one_in_use_or_there_is_no_environment(machine, channel):
    channel.history("openblas", ["", "", ""])
    channel.add("blas", "3", build="blis_0", track_features="blis", day="2022-01-01")
    channel.add("blas", "3", build="openblas_0", needs=["openblas 1.0"], day="2023-01-01")
    channel.add("blas", "3", build="openblas_1", needs=["openblas 1.1"], day="2023-04-01")
    assert machine.versions("blas", "openblas==1.1")["blas"] == "3=openblas_1"
    assert machine.versions("blas=*=blis*", "openblas==1.2")["blas"] == "3=blis_0"
    with pytest.raises(Unresolvable, match="Nothing would use it"):
        machine.lock("blas", "openblas==1.2")


def test_a_swap_drops_a_listed_dependency_that_is_in_its_way(machine, channel):
    channel.history("lib", ["", ""])
    channel.add("split", "1.0", needs=["lib 1.1"])
    channel.history("kept", ["", ""])
    keep = (("conda:split", "1.0=h0_0"), ("conda:kept", "1.0=h0_0"))
    sides = {"as_of": "now", "keep": keep, "otherwise": (("conda:kept", "1.1=h0_0"),)}
    assert "split" in machine.versions("lib==1.1", "split", "kept", **sides)
    swapped = machine.versions("lib==1.0", "split", "kept", **sides)
    assert swapped == {"kept": "1.0=h0_0", "lib": "1.0=h0_0"}


def test_cuda_packages_solve_against_the_driver(machine, channel):
    channel.add("tool", "1.0", build="cpu_0")
    channel.add("tool", "1.0", build="cuda118_100", needs=["__cuda >=11.8"])
    channel.add("tool", "1.0", build="cuda126_200", needs=["__cuda >=12.6"])
    drivers = ("", "470.82.01", "535.104.05", "999.1")
    found = [machine.versions("tool", cuda_driver=supported_by(d))["tool"] for d in drivers]
    assert found == ["1.0=cpu_0", "1.0=cpu_0", "1.0=cuda118_100", "1.0=cuda126_200"]


def test_a_digest_covers_the_files_and_not_the_channel(machine, channel, tmp_path):
    channel.add("lib", "1.0", "echo first")
    first = machine.lock("lib")
    assert Lock.loads(first.dumps()) == first
    with channel.served() as served:
        machine.url = served.url
        assert machine.lock("lib").digest == first.digest
    machine.url = str(shutil.copytree(channel.folder, tmp_path / "copy"))
    for index in Path(machine.url).glob("*/repodata.json"):
        index.unlink()
    assert machine.lock("lib").digest == first.digest

    # A file is rebuilt under its name, and the folder's index is left as it was.
    machine.url, index = str(channel.folder), channel.folder / "linux-64/repodata.json"
    stale = index.read_text()
    channel.add("lib", "1.0", "echo second")
    index.write_text(stale)
    second = machine.lock("lib")
    texts = [(machine.build(lock) / "bin/lib").read_text().split()[-1] for lock in (first, second)]
    assert texts == ["first", "second"]


def test_a_channel_that_fails_is_no_conflict_and_its_secrets_stay_secret(machine, channel):
    built = channel.add("lib", "1.0")
    with channel.served(token=TOKEN, login="me:a-password") as served:
        machine.url, served.refused = served.url, ("linux-64/repodata.json",)
        with pytest.raises(InfrastructureError, match="the channel at") as outage:
            machine.lock("lib")
        served.refused = ()
        lock = machine.lock("lib")
        content = built.path.read_bytes()
        built.path.write_bytes(b"<html>Back soon</html>")
        with pytest.raises(InfrastructureError, match="expected hash") as replaced:
            machine.build(lock)
        built.path.unlink()
        with pytest.raises(InfrastructureError, match="404") as gone:
            machine.build(lock)
        built.path.write_bytes(content)
        assert (machine.build(lock) / "bin/lib").exists()
    cached = (path.read_bytes() for path in machine.cache.root.rglob("*") if path.is_file())
    said = str([outage.value, replaced.value, gone.value, lock.dumps(), *cached])
    assert TOKEN not in said and "a-password" not in said


def test_damage_is_repaired_a_copy_has_its_own_path_and_gc_frees_all(machine, channel, tmp_path):
    channel.add("lib", "1.0", "echo sound", files={"share/path": "/opt/here"})
    channel.add("other", "1.0")
    shared = machine.build(machine.lock("lib"))
    with (shared / "bin/lib").open("a") as linked:
        linked.write("echo damaged")
    both = machine.lock("lib", "other")
    assert "damaged" not in (machine.build(both) / "bin/lib").read_text()
    assert machine.cache.changes("environments", shared.name) == ["bin/lib"]
    assert "damaged" not in (machine.build(machine.lock("lib")) / "bin/lib").read_text()

    own = private_copy(machine.installer(), both, "cpu", tmp_path / "own")
    assert ((own / "share/path").read_text(), (own / "bin/lib").stat().st_nlink) == (str(own), 1)
    assert gc.collect(0, machine.cache).before > 0
    assert not list(machine.cache.root.glob("*/*/bin/lib"))
    assert (machine.build(both) / "bin/lib").exists()


def test_a_link_script_changes_only_its_own_environment_and_may_fail(machine, channel):
    channel.add("lib", "1.0")
    script = 'echo "# $PKG_NAME $PKG_VERSION" >> "$PREFIX/bin/lib"'
    channel.add("patch", "2.0", needs=["lib"], files={"bin/.patch-post-link.sh": script})
    channel.add("bad", "1.0", files={"bin/.bad-post-link.sh": BROKEN})
    plain, patched = (machine.build(machine.lock(name)) / "bin/lib" for name in ("lib", "patch"))
    assert patched.read_text() == plain.read_text() + "# patch 2.0\n"
    with pytest.raises(Unresolvable, match=r"post-link script of bad-1\.0.*planted"):
        machine.build(machine.lock("bad"))


@pytest.mark.both_sandboxes(slow="process")
def test_a_break_between_two_builds_is_found_and_handed_over(
    matrix, channel, sandbox, tmp_path_factory
):
    outside = tmp_path_factory.mktemp("outside")
    scripts = {
        "bin/.base-post-link.sh": f'touch "$PREFIX/linked"; touch {outside}/link; true',
        "etc/conda/activate.d/base.sh": f"export ON=yes MINE=lost; touch {outside}/activate 2>&-",
        "etc/conda/env_vars.d/base.json": '{"DECLARED": "too"}',
    }
    channel.add("base", "1.0", files=scripts)
    sound = 'test "$ON $MINE $DECLARED" = "yes kept too" -a -e "$CONDA_PREFIX/linked"'
    builds = [("1.0", 0), ("1.1", 0), ("1.1", 1), ("1.1", 2), ("1.2", 0)]
    for at, (version, number) in enumerate(builds):
        script = BROKEN if at > 2 else sound
        channel.add("lib", version, script, build=f"h{number}_{number}", needs=["base"])
    ends = ("--good", "conda:lib==1.0", "--bad", "conda:lib==1.2", "--env", "MINE=kept")
    result = matrix("bisect", *channel.flags, *ends, "--", "lib")
    assert result.boundaries == [("break", "conda:lib", "1.1=h1_1", "1.1=h2_2")]
    assert causes(result.findings[0]) == [("conda:lib", "1.1=h1_1", "1.1=h2_2")]
    assert result.findings[0]["works"] == ["conda:lib==1.1=h1_1"]
    escaped = sorted(path.name for path in outside.iterdir())
    assert escaped == ([] if sandbox == "docker" else ["activate", "link"])
    assert matrix.plain("shell", "1", "--", "printenv", "ON").stdout == "yes\n"
    if sandbox == "docker":
        return

    assert matrix("bisect", *channel.flags, *ends, "--", "lib").executed == 0
    assert "1.1=h2_2 (2023-04-01)" in matrix.plain("show", "1", "--markdown").stdout
    assert matrix.plain("export", "1", "--output", "exported").code == 0
    listed = (matrix.folder / "exported/conda-command.txt").read_text().splitlines()
    files = [matrix.folder / "exported" / line.partition("#")[0] for line in listed[2:]]
    assert [(f.name.split("-")[0], f.exists()) for f in files] == [("base", True), ("lib", True)]


@pytest.mark.slow
def test_a_job_on_a_private_channel_stores_no_token_and_no_outage(matrix, channel, index):
    channel.history("lib", ["", BROKEN])
    index.add("wheel-too", "1.0")
    with channel.served(token=TOKEN) as served:
        job = f"""
            channels = ["{served.url.replace(TOKEN, "${CHANNEL_TOKEN}")}", "nodefaults"]
            axes.tool = {{ conda = "lib", versions = ">=1.0" }}
            [[stages]]
            name = "check"
            run = "sh -c 'python -c \\"import wheel_too\\" && lib'"
            packages = ["conda:lib", "wheel-too"]
        """
        matrix.write("job.toml", job)
        assert "CHANNEL_TOKEN, which is not set" in matrix("run", "job.toml").stderr
        served.refused = ("repodata.json",)
        down = matrix("run", "job.toml", CHANNEL_TOKEN=TOKEN)
        assert (down.code, "503" in down.stderr) == (3, True)
        served.refused = ()
        result = matrix("run", "job.toml", "-vv", CHANNEL_TOKEN=TOKEN)
        assert result.boundaries == [("break", "tool", "1.0", "1.1")]
        assert causes(result.findings[0]) == [("conda:lib", "1.0", "1.1")]
        assert matrix.plain("gc", "--max-size", "0").code == 0
        assert matrix.plain("shell", "1", "--", "lib", CHANNEL_TOKEN=TOKEN).code == 1
    assert rows(matrix.folder, "SELECT * FROM resolutions WHERE conflict NOT NULL") == []
    stored = [path.read_bytes() for path in matrix.folder.glob("results/*")]
    assert TOKEN not in str([down.stderr, result.stderr, result.stdout, *stored])


@pytest.mark.slow
def test_a_night_finds_the_rebuild_of_a_dependency_and_a_workaround_its_fix(matrix, channel):
    channel.add("lib", "1.0", "dep", needs=["dep"])
    channel.add("dep", "1.0")
    words = ("nightly", *channel.flags, "--axis", "conda:lib=latest", "--", "lib")
    assert matrix(*words).code == 0
    script = f'test "$SAFE" || {{ {BROKEN}; }}'
    channel.add("dep", "1.0", script, build="h1_1", day=datetime.now(UTC).isoformat())
    (finding,) = matrix(*words).findings
    assert causes(finding) == [("conda:dep", "1.0=h0_0", "1.0=h1_1")]

    channel.add("lib", "1.1", "dep", needs=["dep"])
    channel.add("lib", "1.2")
    cell = rows(matrix.folder, "SELECT id FROM cells WHERE status = 'fail' AND origin = 'sweep'")
    cured = matrix.plain("workaround", "--json", "--cell", cell[0]["id"], "--try", "SAFE=1")
    assert [(w["switches"][0]["name"], w["fixed_in"]) for w in cured.workarounds] == [
        ("SAFE", "1.2")
    ]


def test_wheels_go_on_top_of_conda_forges_python_and_respect_condas(matrix, channel, index):
    channel.add_module("base", "1.0", extras={"more": "extra"}, day="2025-01-01")
    for name in ("base", "user"):
        index.add(name, "1.0", "FROM = 'pypi'")
    index.add("extra", "1.0")
    index.add("base", "2.0", "FROM = 'pypi'")
    index.add("user", "1.1", requires=["base[more]"])
    index.add("user", "2.0", requires=["base>=2"])
    check = (
        "import base, os, sys; assert sys.prefix == os.environ['CONDA_PREFIX']; print(base.FROM)"
    )
    stages = {"respects": ["conda:base", "user"], "replaces": ["conda:base", "base==2.0"]}
    job = "".join(
        f"[[stages]]\nname = '{name}'\nneeds = []\npackages = {json.dumps(packages)}\n"
        f"run = {json.dumps(['python', '-c', check])}\n"
        for name, packages in stages.items()
    )
    matrix.write("job.toml", job)
    words = ("run", "job.toml", "--channel", channel.folder, "--python", "3.11")
    result = matrix(*words, MATRIX_CACHE=str(Cache.default().root))
    assert [cell["status"] for cell in result.cells] == ["pass", "pass"], result.stdout
    query = "SELECT * FROM attempts JOIN logs ON attempt = uid JOIN locks ON lock = digest"
    seen = {row["stage"]: row for row in rows(matrix.folder, query)}
    assert [seen[name]["text"].strip() for name in stages] == ["conda", "pypi"]
    locked = json.loads(seen["respects"]["packages"]).items()
    assert {n: v for n, v in locked if not n.startswith("conda:")} == {
        "user": "1.1",
        "extra": "1.0",
    }


@pytest.mark.slow
@pytest.mark.parametrize("with_uv", [True, False])
def test_a_repro_installs_condas_packages_and_the_wheels(matrix, channel, index, with_uv):
    activate = {"etc/conda/activate.d/on.sh": "export ON=yes"}
    channel.add_module("lib", "1.0", files=activate, day="2025-01-01")
    channel.add_module("lib", "1.1", "raise ValueError('planted')", day="2025-02-01")
    index.add("user", "1.0", "import lib, os; os.environ['ON']", requires=["lib"])
    flags = ("--channel", channel.folder, "--python", "3.11", "--with", "user")
    ends = ("--good", "conda:lib==1.0", "--bad", "conda:lib==1.1")
    assert matrix("bisect", *flags, *ends, "--", "python", "-c", "import user").code == 0
    assert matrix.plain("repro", "1", "--output", "repro").code == 0
    shutil.rmtree(channel.folder)
    path = f"{Path(sys.executable).parent}:" * with_uv + "/usr/bin:/bin"
    done = subprocess.run(
        [sys.executable, matrix.folder / "repro/repro.py"],
        env=host.VARIABLES | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith("\nREPRODUCED\n"), done.stdout + done.stderr
