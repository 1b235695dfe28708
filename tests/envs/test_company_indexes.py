"""Against pypiserver, which asks for a password and serves HTML with no upload times."""

import hashlib
import pickle
import socket
import sqlite3
import subprocess
import sys
import time
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import psutil
import pytest

from matrix import host
from matrix.cache.directory import Cache
from matrix.config.load import load
from matrix.config.options import Options
from matrix.envs.environments import environment
from matrix.envs.index_settings import IndexEntry, IndexSettings, Token
from matrix.envs.installer import Installer
from matrix.envs.lock import Recipe
from matrix.envs.releases import ReleaseIndex
from matrix.envs.resolver import resolve
from matrix.errors import InfrastructureError, InputError, Unresolvable
from matrix.sandbox.process import ProcessSandbox
from tests import index as loopback
from tests.index import wheel

PASSWORD = "s3cret/p@ss:w0rd"
LOGIN = f"ci:{PASSWORD}"
RELEASES = [
    ("acme", "1.0", "import core", ["core", "numpy"]),
    ("acme", "1.1", "import core", ["core", "numpy"]),
    ("acme", "1.2", "raise ValueError('acme broke')", ["core", "numpy"]),
    ("core", "1.0", "", []),
    ("numpy", "0.1", "raise ValueError('a stale copy')", []),
    ("torch", "1.0+cpu", "", []),
    ("torch", "2.0+cpu", "", []),
]


@dataclass
class Company:
    url: str
    public: loopback.Index
    """Where the server sends a client for what it lacks."""

    def registry(self, *packages, login=LOGIN, **more):
        return IndexEntry(self.url, packages, token_env="INDEX_TOKEN", token=Token(login), **more)


@pytest.fixture(scope="module")
def company(tmp_path_factory):
    folder, public = tmp_path_factory.mktemp("company"), loopback.Index()
    for name, content in (wheel(*release) for release in RELEASES):
        (folder / name).write_bytes(content)
    hashed = b64encode(hashlib.sha1(PASSWORD.encode()).digest()).decode()
    (folder / "passwords").write_text(f"ci:{{SHA}}{hashed}\n")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        *(sys.executable, "-m", "pypiserver", "run", "--interface=127.0.0.1", f"--port={port}"),
        *("--authenticate=list,download", f"--passwords={folder / 'passwords'}"),
        *(f"--fallback-url={public.url}", "--log-stream=none", folder),
    ]
    with subprocess.Popen(command) as server:
        try:
            while not answers(port):
                assert server.poll() is None, "pypiserver did not start"
                time.sleep(0.05)
            yield Company(f"http://127.0.0.1:{port}/simple", public)
        finally:
            server.kill()
            public.close()


def answers(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def lock(tmp_path, index):
    """Resolve with the real uv, in a run of its own. The public index has impostors."""
    index.add("numpy", "1.0")
    index.add("core", "9.0", "raise ValueError('an impostor')", day="2020-01-01")

    def lock(registry, *requirements, as_of="2021-01-01T00:00:00+00:00", extra=()):
        indexes = IndexSettings(index.url, extra, entries=(registry,) if registry else ())
        (tmp_path / "alive").touch()
        installer = Installer(
            Cache(tmp_path / "cache"), ProcessSandbox(tmp_path / "alive"), indexes
        )
        recipe = Recipe(python=sys.executable, requirements=requirements, image="cpu", as_of=as_of)
        return resolve(recipe, installer, ReleaseIndex(indexes, print), datetime.now(UTC))

    return lock


def test_a_tied_dependency_comes_from_its_index_and_nothing_else_does(company, lock, capsys):
    packages = lock(company.registry("acme", "core"), "acme==1.0").packages
    assert packages == {"acme": "1.0", "core": "1.0", "numpy": "1.0"}
    assert "core has no upload times, so it resolves undated" in capsys.readouterr().out


def test_a_tied_package_that_its_index_lacks_is_taken_from_no_other(company, lock, index):
    for public in (index, company.public):
        public.add("unreleased", "1.0")
    index.add("app", "1.0", requires=["unreleased"])
    with pytest.raises(Unresolvable, match="unreleased"):
        lock(company.registry("unreleased"), "app")


@pytest.mark.parametrize("tied", [("torch",), ()])
def test_dates_are_borrowed_for_a_dependency_with_a_local_version(company, lock, index, tied):
    index.add("torch", "1.0", day="2020-06-01")
    index.add("torch", "2.0", day="2022-06-01")
    index.add("vision", "1.0", requires=["torch"])
    registry = company.registry(*tied, dates_from=index.url)
    wanted = "vision" if tied else "torch"
    assert lock(registry, wanted).packages["torch"] == "1.0+cpu"
    assert lock(registry, wanted, as_of="now").packages["torch"] == "2.0+cpu"


def test_an_undated_dependency_does_not_send_the_resolver_to_an_older_release(company, lock, index):
    index.add("app", "1.0")
    index.add("app", "2.0", requires=["torch"])
    url = company.registry().url_with_login
    assert lock(None, "app", extra=(url,)).packages == {"app": "2.0", "torch": "2.0+cpu"}


def test_a_wrong_token_is_a_fault_that_names_its_variable_and_not_itself(company, lock):
    with pytest.raises(InfrastructureError, match=r"40[13] .* Check \$INDEX_TOKEN") as caught:
        lock(company.registry("acme", login="ci:mistaken"), "acme")
    assert "mistaken" not in str(caught.value)


def test_a_node_with_an_empty_cache_installs_from_the_indexes_it_is_sent(
    company, lock, index, tmp_path
):
    registry = company.registry("acme", "core")
    sent = replace(IndexSettings(index.url, entries=(registry,)), find_links=())
    assert PASSWORD not in repr(sent)
    node = Installer(
        Cache(tmp_path / "node"), ProcessSandbox(tmp_path), pickle.loads(pickle.dumps(sent))
    )
    folder = environment(node, lock(registry, "acme==1.0"), "cpu")
    assert subprocess.run([folder / "bin/python", "-B", "-c", "import acme"]).returncode == 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("url = 'https://a.test'\ntoken_env = 'UNSET_TOKEN'", "UNSET_TOKEN is not set"),
        ("url = 'a.test/simple'", '"a.test/simple" is no http'),
        ("url = 'https://a.test'\ndates_from = 'pypi'", 'dates_from: the index "pypi"'),
        ("url = 'https://a.test'\ntoken = 'x'", 'no key "token"'),
        (
            "url = 'https://a.test'\npackages = 'A_b'\n"
            "[[indexes]]\nurl = 'https://b.test'\npackages = ['a-b']",
            'two of them have "a-b"',
        ),
    ],
)
def test_a_bad_index_is_refused(tmp_path, keys, message):
    job = tmp_path / "job.toml"
    job.write_text(f"stages = [{{ name = 'a', run = 'true' }}]\n[[indexes]]\n{keys}")
    with pytest.raises(InputError, match=message):
        load(Options(job=str(job)))


def test_the_user_in_a_url_logs_in_with_the_token(tmp_path, monkeypatch):
    monkeypatch.setitem(host.VARIABLES, "TOKEN", "abc")
    job = tmp_path / "job.toml"
    job.write_text(
        """
        stages = [{ name = "a", run = "true" }]
        indexes = [
            { url = "https://aws@a.test", token_env = "TOKEN" },
            { url = "https://b.test", token_env = "TOKEN" },
        ]
        """
    )
    entries = load(Options(job=str(job))).indexes.entries
    assert [registry.login for registry in entries] == [("aws", "abc"), ("__token__", "abc")]


def test_a_company_package_is_bisected_and_its_token_is_left_nowhere(matrix, index, company):
    index.add("numpy", "1.0")
    index.add("core", "9.0", "raise ValueError('an impostor')")
    matrix.write(
        "job.toml",
        f"""
        axes.acme = ["1.0", "1.2"]
        stages = [{{ name = "check", run = "sh -c 'env; python -c \\"import acme, numpy\\"'" }}]

        [[indexes]]
        url = "{company.url}"
        packages = ["acme", "Core"]
        token_env = "INDEX_TOKEN"
        """,
    )
    process = matrix.start(*matrix.words("run", "job.toml"), INDEX_TOKEN=LOGIN)
    commands = set()
    while process.poll() is None:
        commands |= command_lines(process.pid)
        time.sleep(0.05)
    stdout, stderr = process.communicate()
    assert '"before": "1.1", "after": "1.2"' in stdout, stderr
    assert "acme has no upload times" in stderr

    shown = matrix.plain("show", "--cell", "1").stdout
    assert "MATRIX_AXIS_ACME" in shown
    dump = "".join(sqlite3.connect(matrix.folder / "results/matrix.db").iterdump())
    cached = (p for p in Path(matrix.variables["MATRIX_CACHE"]).rglob("*") if p.is_file())
    assert commands
    traces = [*(text.encode() for text in (stdout, stderr, shown, dump)), *commands]
    assert not [t for t in (*traces, *(p.read_bytes() for p in cached)) if b"s3cret" in t]


def command_lines(parent):
    with suppress(psutil.Error):
        children = psutil.Process(parent).children(recursive=True)
        return {"\0".join(child.cmdline()).encode() for child in children}
    return set()
