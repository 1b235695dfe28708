import asyncio
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import rattler
from typer.testing import CliRunner

from matrix import host
from matrix.cache.directory import Cache
from matrix.cli.app import app
from matrix.errors import InfrastructureError, InputError

JOB = """
axes.lib = "latest:1"
stages = [{ name = "check", run = "python -c 'import lib'", pass_env = ["TOKEN"] }]
"""
CRONTAB = """#!/bin/sh
if [ "$1" = - ]; then cat >"$0.table"
elif [ -e "$0.denied" ]; then echo "Permission denied" >&2; exit 1
elif [ -e "$0.table" ]; then cat "$0.table"
else echo "no crontab for you" >&2; exit 1; fi
"""
AWKWARD = "A=100% 'of' \\\\ \\% $HOME ${{ secrets.TOKEN }} # x: `y`"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A project with an awkward name, for a user whose `crontab` is a private stand-in."""
    project, tools = tmp_path / "it's 100% mine", tmp_path / "bin"
    for path in (project, tools):
        path.mkdir()
    (project / "my job.toml").write_text(JOB)
    (tools / "crontab").write_text(CRONTAB)
    (tools / "crontab").chmod(0o755)
    for name, value in {
        "PATH": f"{tools}:/usr/bin:/bin",
        "XDG_CONFIG_HOME": str(tmp_path / "config"),
        "MATRIX_DB": "",
    }.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setitem(host.VARIABLES, name, value)
    monkeypatch.chdir(project)
    return project


@pytest.fixture(scope="session")
def actionlint():
    async def install(prefix):
        conda = Cache.default().folder("conda")
        records = await rattler.solve(
            ["conda-forge"],
            ["actionlint"],
            gateway=rattler.Gateway(cache_dir=conda / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
            channel_relations="disabled",
        )
        await rattler.install(records, prefix, cache_dir=conda / "pkgs", show_progress=False)

    prefix = Cache.default().once("test-tools", "actionlint", lambda p: asyncio.run(install(p)))
    return prefix / "bin" / "actionlint"


def schedule(*words):
    return CliRunner().invoke(app, ["schedule", *words], obj=[], catch_exceptions=False)


def as_cron_runs(line):
    """The shell's command: up to the first bare `%`, and unescaped as Debian's cron does it."""
    command = re.match(r"(?:\S+ ){5}((?:\\.|[^\\%\n])*)", line)[1]
    return re.sub(r"\\([%\\])", r"\1", command)


def test_the_line_runs_under_crons_bare_environment(folder, matrix, index, hook, monkeypatch):
    index.history("lib", [f"import os; assert os.environ['A'] == {AWKWARD[2:]!r}"])
    monkeypatch.setitem(host.VARIABLES, "MATRIX_CACHE", matrix.variables["MATRIX_CACHE"])
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"):
        monkeypatch.delitem(host.VARIABLES, name, raising=False)
    (folder / "matrix.py").write_text("raise SystemExit('shadowed')")
    flags = (*matrix.flags, "--env", AWKWARD, "--notify", hook.url, "--budget", "1h")
    printed = schedule("my job.toml", "--at", "2:05", *flags)
    assert printed.stdout.startswith("5 2 * * * ")
    assert hook.secret not in printed.output
    assert not list(folder.parent.glob("bin/*.table"))

    secrets = Path(re.search(r"MATRIX_NOTIFY='...', TOKEN='...' into (.*),", printed.stderr)[1])
    secrets.parent.mkdir(parents=True)
    secrets.write_text(f"MATRIX_NOTIFY='{hook.url}'\n")
    bare = {"PATH": "/usr/bin:/bin", "SHELL": "/bin/sh", "HOME": str(folder.parent)}
    done = subprocess.run(["/bin/sh", "-c", as_cron_runs(printed.stdout)], env=bare, cwd="/")
    log = (folder / "results" / "nightly.log").read_text()
    assert done.returncode == 0, log
    assert "Run 1: 1 cell (1 pass); 1 attempt executed" in log
    assert hook.texts[0].startswith("my job: nothing new")


def test_installing_again_replaces_its_own_line_only(folder):
    table = folder.parent / "bin" / "crontab.table"
    (folder / "other.toml").write_text(JOB)
    other = schedule("other.toml", "--install").stdout
    assert table.read_text() == other
    mine = b"MAILTO=\n\n# caf\xe9\n0 1 * * * matrix nightly 'my job.toml'\n"
    table.write_bytes(mine + other.encode())
    schedule("my job.toml", "--install")
    again = schedule("./my job.toml", "--at", "03:30", "--install").stdout
    assert table.read_bytes() == mine + (other + again).encode()

    table.with_suffix(".denied").touch()
    with pytest.raises(InfrastructureError, match="nothing was changed: Permission denied"):
        schedule("my job.toml", "--install")
    assert table.read_bytes() == mine + (other + again).encode()


def test_the_workflow_passes_actionlint_and_hands_its_words_on_unchanged(actionlint, folder, hook):
    subprocess.run(["git", "init", "--quiet", folder.parent], check=True)
    flags = ("--env", AWKWARD, "--notify", hook.url, "--at", "23:59", "--github", "--install")
    printed = schedule(str(folder / "my job.toml"), "tf-onnx", *flags).stdout
    (path,) = folder.parent.glob(".github/workflows/*.yml")
    assert path.read_text() == printed
    lint = subprocess.run([actionlint, path], capture_output=True, text=True)
    assert (lint.returncode, lint.stdout) == (0, "")
    assert 'cron: "59 23 * * *"' in printed
    assert hook.secret not in printed
    assert re.findall(r"\$\{\{ secrets\.(\w+)", printed) == ["MATRIX_NOTIFY", "TOKEN"]
    assert re.search(r"if: always\(\).*\n.*cache/save.*\n.*\n.*results/matrix.db", printed)

    script = json.loads(re.search(r'run: (".*matrix nightly.*")', printed)[1])
    echo = 'matrix() { printf "%s\\n" "$PWD" "$@"; }; '
    words = subprocess.check_output(["bash", "-c", echo + script], cwd=folder.parent, text=True)
    assert words.splitlines() == [
        *(str(folder), "nightly", "my job.toml", "tf-onnx"),
        *("--env", AWKWARD, "--notify", "MATRIX_NOTIFY"),
    ]

    path.write_text("name: my own")
    with pytest.raises(InputError, match="was not written by matrix"):
        schedule("my job.toml", "tf-onnx", "--github", "--install")


@pytest.mark.parametrize("kind", [[], ["--github"]])
def test_a_variable_with_credentials_is_only_named(folder, monkeypatch, kind):
    monkeypatch.setitem(host.VARIABLES, "UV_DEFAULT_INDEX", "http://me:hunter2@127.0.0.1/simple")
    printed = schedule("my job.toml", *kind)
    assert "hunter2" not in printed.output
    assert "UV_DEFAULT_INDEX" in printed.stderr


def test_the_token_of_an_index_is_among_the_secrets(folder, monkeypatch):
    monkeypatch.setitem(host.VARIABLES, "OURS", "hunter2")
    index = 'indexes = [{ url = "http://127.0.0.1/simple", token_env = "OURS" }]'
    (folder / "my job.toml").write_text(JOB + index)
    printed = schedule("my job.toml", "--github")
    assert "${{ secrets.OURS }}" in printed.stdout
    assert "hunter2" not in printed.output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--at", "24:00"], '--at "24:00"'),
        (["--budget", "soon"], '--budget "soon"'),
        (["--env", "HF_TOKEN=value"], r'pass_env = \["HF_TOKEN"\]'),
        (["missing.toml"], "no job file"),
        (["--env", "A=1\n* * * * * true"], "line break"),
        (["--index-url", "http://me:hunter2@127.0.0.1/"], '^"http://127.0.0.1/" holds credentials'),
        ([os.fspath(host.shipped("jobs") / "tf-onnx.toml"), "--github"], "is outside"),
    ],
)
def test_what_could_not_run_tonight_is_refused_now(folder, words, message):
    with pytest.raises(InputError, match=message):
        schedule("my job.toml", "--install", *words)
    assert not list(folder.parent.glob("bin/*.table"))


def test_the_line_carries_the_settings_of_every_tool_and_only_names_secrets(folder, monkeypatch):
    settings = dict.fromkeys(
        [
            "RAY_AUTH_TOKEN_PATH",
            "RAY_AUTH_MODE",
            "DOCKER_CONTEXT",
            "DOCKER_CERT_PATH",
            "DOCKER_TLS_VERIFY",
            "DOCKER_CONFIG",
            "UV_HTTP_TIMEOUT",
            "UV_NATIVE_TLS",
            "SSL_CLIENT_CERT",
            "PIP_CERT",
            "NETRC",
            "all_proxy",
            "GIT_SSH_COMMAND",
            "GIT_CONFIG_KEY_0",
            "VK_ICD_FILENAMES",
            "XDG_RUNTIME_DIR",
        ],
        "a b",
    ) | {"CUDA_VISIBLE_DEVICES": ""}
    secrets = {
        **dict.fromkeys(["RAY_AUTH_TOKEN", "UV_INDEX_OURS_PASSWORD"], "hunter2"),
        **dict.fromkeys(["GIT_CONFIG_VALUE_0", "DOCKER_AUTH_CONFIG"], "Bearer hunter2"),
        "PIP_INDEX_URL": "http://127.0.0.1/simple?key=hunter2",
    }
    for name, value in (settings | secrets | {"GIT_DIR": "here", "UNRELATED": "1"}).items():
        monkeypatch.setitem(host.VARIABLES, name, value)
    printed = schedule("my job.toml")
    words = shlex.split(as_cron_runs(printed.stdout))
    carried = dict(word.split("=", 1) for word in words if "=" in word)
    assert settings.items() <= carried.items()
    assert not {"GIT_DIR", "UNRELATED"} & set(carried)
    assert "hunter2" not in printed.output
    assert all(f"{name}='...'" in printed.stderr for name in secrets)


def test_the_workflow_checks_out_the_whole_project_and_has_a_clusters_token(folder):
    printed = schedule("my job.toml", "--github", "--address", "127.0.0.1:1").stdout
    checkout = printed.partition("actions/checkout")[2].partition("- uses")[0]
    assert all(x in checkout for x in ("fetch-depth: 0", "lfs: true", "submodules: recursive"))
    assert "${{ secrets.RAY_AUTH_TOKEN }}" in printed
