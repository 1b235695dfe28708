"""The project in the user's folder: its version, its groups, and its package beside the tests."""

import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from matrix import host
from matrix.cache.directory import Cache
from matrix.config.load import load
from matrix.config.options import Options
from matrix.errors import InputError
from matrix.repro.user_files import UserFiles
from matrix.runner.setup import set_up
from tests.index import PYPROJECT

BACKEND = r"""
import subprocess, zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None):
    version = subprocess.check_output(["git", "describe", "--tags"], text=True).strip()
    info, name = f"my_app-{version}.dist-info", f"my_app-{version}-py3-none-any.whl"
    with zipfile.ZipFile(f"{folder}/{name}", "w") as wheel:
        wheel.write("app/__init__.py")
        wheel.writestr("app/_version.py", f"VERSION = {version!r}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
        fields = ["Metadata-Version: 2.1", "Name: my-app", f"Version: {version}"]
        fields += ["Requires-Dist: lib", "Provides-Extra: test"]
        fields += ["Requires-Dist: helper; extra == 'test'"]
        wheel.writestr(f"{info}/METADATA", "\n".join(fields))
    return name
"""
STATIC = '[project]\nname = "my-app"\nversion = "1"\n'
DYNAMIC = '[project]\nname = "my-app"\ndynamic = ["version"]\n'


def git(folder, *words):
    who = ("-c", "user.name=test", "-c", "user.email=test@example.test")
    subprocess.run(["git", "-C", folder, *who, *words], check=True, capture_output=True)


def commit(folder):
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "--allow-empty", "--message", "work")


@pytest.fixture
def prepare(tmp_path, tmp_path_factory, index, monkeypatch):
    index.add("my-app", "1.0")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(host.VARIABLES, "MATRIX_CACHE", str(tmp_path_factory.mktemp("cache")))

    def prepare(pyproject, *files, command=("pytest",), **flags):
        Path("pyproject.toml").write_text(pyproject)
        for path in map(Path, ("app/__init__.py", "tests/__init__.py", *files)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        job = load(Options(command=command, index_url=index.url, python=sys.executable, **flags))
        return set_up(job, tmp_path / "none.db", print)

    return prepare


@pytest.mark.parametrize(
    ("pyproject", "files", "flags", "is_seen"),
    [
        (STATIC, [], {"further": ["."]}, True),
        (DYNAMIC, [], {}, True),
        (DYNAMIC, [], {"further": ["."]}, False),
        (STATIC, ["app/fast.pyx"], {"further": ["."]}, False),
        (DYNAMIC, ["app/tests/test_it.py"], {"further": ["."]}, True),
        (DYNAMIC, [], {"further": ["."], "command": ["mypy", "app/"]}, True),
        (DYNAMIC, ["src/my_app/__init__.py"], {"further": ["."]}, True),
        (STATIC, ["app/tests/test_it.py"], {"axes": ["My_App=1.0"]}, False),
        (STATIC, [], {"further": ["my-app==1.0"]}, False),
    ],
)
def test_the_package_in_the_folder_is_left_out_only_where_it_would_hide_another(
    prepare, pyproject, files, flags, is_seen
):
    seen = prepare(pyproject, *files, **flags).files["command"]
    assert ("app/__init__.py" in seen, "tests/__init__.py" in seen) == (is_seen, True)


@pytest.mark.parametrize(("pyproject", "builds"), [(STATIC, 1), (DYNAMIC, 2)])
def test_a_new_commit_is_built_again_only_if_git_may_give_the_version(
    prepare, tmp_path, pyproject, builds
):
    requirements = set()
    for _ in range(2):
        prepare(pyproject)
        commit(tmp_path)
        for setup in (prepare(pyproject, further=["."]) for _ in range(2)):
            requirements.add(setup.layouts.requirements(setup.job.stages["command"], {}))
    assert len(requirements) == builds


def test_an_unchanged_project_with_a_version_from_git_is_found_again(prepare, tmp_path_factory):
    prepare(DYNAMIC)
    commit(Path())
    setup = prepare(DYNAMIC, further=["."])
    stage = setup.job.stages["command"]
    (line,) = setup.layouts.requirements(stage, {})
    job = {"folder": str(Path.cwd()), "file": None, "stages": list(stage.requirements)}
    user_files = UserFiles(Cache(tmp_path_factory.mktemp("emptied")), job)
    assert (user_files.source("my-app", Requirement(line).url) / "app").is_dir()


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("tests = []", 'has no such group. Did you mean "tests"'),
        ("test = [{ include-group = 'test' }]", "includes itself"),
        ("test = ['a b']", '--group "test": in .*pyproject.toml'),
        ("test = 3", '--group "test": in .*pyproject.toml'),
        ("test = [", "is not TOML"),
    ],
)
def test_a_bad_group_is_refused(prepare, groups, message):
    with pytest.raises(InputError, match=message):
        prepare(f"[dependency-groups]\n{groups}", groups=["test"])


def test_green_on_friday_and_red_on_monday_names_the_dependency(matrix, index):
    index.add("lib", "1.0", day="2024-01-01")
    index.add("lib", "1.1", "raise ValueError('released on Saturday')", day="2024-06-15")
    index.add("helper", "1.0", day="2024-01-01")
    index.add("helper", "1.1", day="2024-06-15")
    index.add("runner", "1.0")
    top, matrix.folder = matrix.folder, matrix.folder / "python part"
    groups = """
    [dependency-groups]
    dev = ["my-app[test]", { include-group = "Run" }]
    run = ["runner"]
    """
    matrix.write("pyproject.toml", PYPROJECT + DYNAMIC + groups)
    matrix.write("backend.py", BACKEND)
    matrix.write("app/__init__.py", "")
    commit(top)
    git(top, "tag", "2.5")
    git(top, "switch", "--detach")
    matrix.write("app/__init__.py", "import lib\nfrom app._version import VERSION  # Uncommitted.")
    matrix.write("check.py", "import app, helper, runner\nassert app.VERSION == '2.5'")
    ends = ("--good", "date==2024-06-14", "--bad", "date==2024-06-17")
    flags = ("--with", ".", "--group", "dev")
    result = matrix("bisect", *ends, *flags, "--", "python", "check.py")
    assert result.boundaries == [("break", "date", "2024-06-14", "2024-06-15")]
    assert result.findings[0]["cause"] == [
        {"stage": "command", "package": "lib", "before": "1.0", "after": "1.1"}
    ]
