"""Indexes whose files change, that fail in odd ways, or that need the user's settings."""

import json
import shutil
import sqlite3
import subprocess
from contextlib import ExitStack, closing
from datetime import UTC, date, datetime, timedelta

import pytest

from matrix import host
from matrix.config.load import load
from matrix.config.options import Options
from matrix.digest import digest
from matrix.envs.index_settings import IndexEntry, Token
from matrix.envs.lock import Lock
from matrix.errors import InfrastructureError
from tests.envs.servers import MAINTENANCE, Machine, Server

IMPORT = ("--no-bisect", "--", "python", "-c", "import lib")
JSON = "application/vnd.pypi.simple.v1+json"


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda **kind: stack.enter_context(closing(Server(**kind)))


@pytest.fixture
def index(serve):
    return serve()


@pytest.fixture
def machine(tmp_path, index):
    return Machine(tmp_path, index)


@pytest.fixture
def settings(monkeypatch, tmp_path):
    """Sets variables, for a user who has no others for pip and uv, and an empty home."""
    for name in [name for name in host.VARIABLES if name.startswith(("PIP_", "UV_", "XDG_"))]:
        monkeypatch.delitem(host.VARIABLES, name)
    monkeypatch.setitem(host.VARIABLES, "HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return lambda name, value: monkeypatch.setitem(host.VARIABLES, name, str(value))


def test_a_result_follows_the_files_and_not_the_address(matrix, index, serve):
    index.upload("lib", "1.0", "import dep", ["dep"])
    index.upload("dep", "1.0")
    words = ("run", "--axis", "lib=1.0", *IMPORT)
    assert matrix(*words).cell()["status"] == "pass"
    mirror = serve()
    mirror.pages, mirror.contents = index.pages, index.contents
    assert matrix(*words[:3], "--index-url", mirror.url, *IMPORT).executed == 0
    assert not [path for path in mirror.requests if path.startswith("/files/")]

    index.upload("dep", "1.0", "import extra", ["extra"])
    index.upload("extra", "1.0", "raise ValueError('came with the new upload')")
    assert "came with the new upload" in matrix(*words).cell()["message"]
    index.upload("dep", "1.0")
    assert matrix(*words).cell()["status"] == "pass"


def test_a_wheel_for_another_system_or_python_runs_nothing_again(matrix, index):
    index.upload("lib", "1.0")
    words = ("run", "--axis", "lib=1.0", *IMPORT)
    assert matrix(*words).executed == 1
    for tag in ("py3-none-win_amd64", "py3-none-manylinux2014_aarch64", "cp39-cp39-linux_x86_64"):
        index.upload("lib", "1.0", tag=tag)
    assert matrix(*words).executed == 0
    index.upload("lib", "1.0", "raise ValueError", tag="cp39-abi3-manylinux2014_x86_64")
    assert matrix(*words).cell()["status"] == "fail"


@pytest.mark.parametrize("kind", ["hashes", "none", "link", "url", "sdist", "build", "tag"])
def test_other_bytes_make_another_lock_and_are_the_ones_installed(machine, index, kind):
    def publish(code, number):
        if kind == "sdist":
            index.pages.clear()
            index.add_sdist("lib", "1.0", code)
            index.pages["lib"][0]["url"] = "/files/lib-1.0.tar.gz"
        elif kind == "build":
            index.upload("lib", "1.0", code, tag=f"{number}-py3-none-any")
        elif kind == "tag":
            index.upload("lib", "1.0", code, tag=f"py3-none-{['any', 'linux_x86_64'][number]}")
        else:
            url = index.upload("lib", "1.0", code, hashes=kind == "hashes")
            if kind == "link":
                index.pages.clear()
                index.instead["/links"] = (200, "text/html", f"<a href='{url}'>it</a>".encode())
            return f"lib @ {url}" if kind == "url" else "lib==1.0"
        return "lib==1.0"

    links = {"find_links": (index.url.replace("/simple", "/links"),)} if kind == "link" else {}
    digests = set()
    for number, code in enumerate(["FIRST = 1", "SECOND = 2"]):
        lock = machine.lock(publish(code, number), **links)
        digests.add(lock.digest)
        assert code in machine.source(lock, "lib", **links)
    assert len(digests) == 2


def test_a_stored_lock_is_never_installed_from_other_files(machine, index):
    index.upload("lib", "1.0", "FIRST = 1")
    lock = machine.lock("lib==1.0")
    index.upload("lib", "1.0", "SECOND = 2")
    with pytest.raises(InfrastructureError, match="deleted or uploaded again"):
        machine.source(lock, "lib")
    fields = ("python", "interpreter", "packages", "origins", "from_source", "as_of")
    without_hashes = Lock.loads(json.dumps({name: getattr(lock, name) for name in fields}))
    assert "SECOND" in machine.source(without_hashes, "lib")


def test_the_attempts_of_a_database_from_before_hashes_are_reused(matrix, index, serve):
    """Its rows are made by giving new locks their old digests, which a second run must find."""
    for version in ("1.0", "1.1"):
        index.upload("lib", version)
    words = ("run", "--axis", "lib=all", *IMPORT)
    matrix(*words)
    with closing(sqlite3.connect(matrix.folder / "results/matrix.db", isolation_level=None)) as db:
        locks = [Lock.loads(text) for (text,) in db.execute("SELECT lock FROM resolutions")]
        for lock in locks:
            old = digest(lock.interpreter, lock.packages, [index.url])
            db.execute("UPDATE locks SET digest = ? WHERE digest = ?", [old, lock.digest])
            db.execute("INSERT INTO lock_contents VALUES (?, ?)", [old, lock.digest])
        db.executescript("DELETE FROM attempts; DELETE FROM resolutions")
        assert matrix(*words).executed == 2
        used = {lock for (lock,) in db.execute("SELECT lock FROM attempts")}
        assert used == {digest(lock.interpreter, lock.packages, [index.url]) for lock in locks}
        db.executescript("DELETE FROM lock_contents; DELETE FROM resolution_pages")
    index.upload("lib", "1.1", "raise ValueError('again')")
    index.pages["lib"][-1]["upload-time"] = f"{datetime.now(UTC):%FT%T.%fZ}"
    after = matrix(*words)
    assert (after.statuses("lib"), after.executed) == ({"1.0": "pass", "1.1": "fail"}, 1)
    mirror = serve()
    mirror.pages, mirror.contents = index.pages, index.contents
    assert matrix(*words[:3], "--index-url", mirror.url, *IMPORT).executed == 0
    index.upload("lib", "1.0", "raise ValueError('under its old date')")
    assert matrix(*words).statuses("lib")["1.0"] == "fail"


@pytest.mark.parametrize(
    ("ending", "kind", "body"),
    [
        ("/dep/", "text/html", MAINTENANCE),
        ("/dep/", "text/html", b""),
        ("/dep/", JSON, b'{"meta": {"api-version": "1.0"}, "name": "dep", "files": [{"file'),
        ("/dep/", "application/json", b'{"error": "maintenance"}'),
        ("dep-2.0-py3-none-any.whl", "text/html", MAINTENANCE),
    ],
    ids=["maintenance", "empty", "truncated", "message", "wheel"],
)
def test_an_outage_is_a_fault_even_where_uv_could_step_around_it(
    machine, index, ending, kind, body
):
    index.upload("lib", "1.0")
    index.upload("lib", "2.0", requires=["dep"])
    for version in ("1.0", "2.0"):
        index.upload("dep", version)
    index.instead[ending] = (200, kind, body)
    with pytest.raises(InfrastructureError, match="Try again later"):
        machine.lock("lib")
    index.instead.clear()
    assert machine.lock("lib").packages == {"dep": "2.0", "lib": "2.0"}


def test_what_a_lagging_mirror_lacked_is_found_by_the_next_run(matrix, index):
    index.upload("lib", "1.0", requires=["dep>=2"])
    index.upload("lib", "1.1", "import dep; assert dep.VERSION == '2.0'", ["dep"])
    index.upload("dep", "1.0")
    words = ("run", "--axis", "lib=all", *IMPORT)
    assert matrix(*words).statuses("lib") == {"1.0": "unresolvable", "1.1": "fail"}
    index.upload("dep", "2.0")
    assert matrix(*words).statuses("lib") == {"1.0": "pass", "1.1": "pass"}


def publish_pins(index, count, needs):
    for n in range(count):
        index.upload(f"p{n}", "1.0", requires=needs(n), day=date(2020, 1, 1) + timedelta(10 * n))
    return [f"p{n}==1.0" for n in range(count)]


def test_many_pins_cost_few_requests_and_are_still_dated_in_layers(machine, index):
    for year in (2019, 2020, 2021):
        for name in ("early", "late"):
            index.upload(name, f"{year}.0", day=f"{year}-06-01" if year < 2021 else "2021-01-01")
    pins = publish_pins(index, 40, lambda n: {3: ["early"], 20: ["late"], 39: ["late"]}.get(n, []))
    packages = machine.lock(*pins).packages
    assert (packages["early"], packages["late"], len(packages)) == ("2019.0", "2020.0", 42)
    assert len(index.requests) < 5 * len(packages)


def test_a_complete_freeze_asks_for_each_page_once(machine, index):
    pins = publish_pins(index, 100, lambda n: [f"p{n + 1}"] * (n < 99))
    assert len(machine.lock(*pins).packages) == 100
    pages = [path for path in index.requests if path.startswith("/simple/")]
    assert len(pages) == len(set(pages))
    assert len(index.requests) < 4 * len(pins)


@pytest.mark.parametrize("login", [None, "me:right"])
def test_an_index_may_refuse_what_it_lacks(machine, index, serve, login, capsys):
    other = serve(missing=403, login=login)
    other.upload("torch", "1.0", requires=["dep"])
    index.upload("dep", "1.0")
    first = IndexEntry(other.url, token_env="TOKEN" * bool(login), token=Token(login or ""))
    lock = machine.lock("torch", entries=(first,))
    assert "VERSION" in machine.source(lock, "dep", entries=(first,))
    assert "answers 403 for" in capsys.readouterr().out


@pytest.mark.parametrize(("login", "way_out"), [("me:wrong", r"\$TOKEN"), ("", "netrc")])
def test_a_refused_login_never_leads_to_a_public_namesake(machine, index, serve, login, way_out):
    private = serve(login="me:right")
    for server in (private, index):
        server.upload("acme", "1.0")
    first = IndexEntry(private.url, token_env="TOKEN" * bool(login), token=Token(login))
    with pytest.raises(InfrastructureError, match=way_out):
        machine.lock("acme", entries=(first,))


def test_upload_times_in_html_date_a_dependency(tmp_path, serve, capsys):
    index = serve(html=True)
    index.upload("lib", "1.0", requires=["dep"])
    index.upload("dep", "1.0")
    index.upload("dep", "2.0", day="2022-01-01")
    assert Machine(tmp_path, index).lock("lib==1.0").packages["dep"] == "1.0"
    assert "no upload times" not in capsys.readouterr().out


@pytest.fixture(scope="session")
def pem(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("no openssl to make a certificate with")
    path = tmp_path_factory.mktemp("certificates") / "own.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=own -keyout - -addext"
    made = subprocess.check_output([*command.split(), "subjectAltName=IP:127.0.0.1"])
    path.write_bytes(made)
    return path


@pytest.mark.parametrize(
    "name", ["SSL_CERT_FILE", "SSL_CERT_DIR", "PIP_CERT", "UV_INSECURE_HOST", "PIP_TRUSTED_HOST"]
)
def test_an_index_is_trusted_as_uv_or_pip_would(machine, index, settings, pem, name):
    index.secure(pem, client=pem)
    index.upload("lib", "1.0")
    settings("PIP_CLIENT_CERT" if name.startswith("PIP") else "SSL_CLIENT_CERT", pem)
    settings(name, "127.0.0.1" if "HOST" in name else pem.parent if "DIR" in name else pem)
    assert "VERSION" in machine.source(machine.lock("lib==1.0"), "lib")


def test_a_certificate_that_nobody_vouches_for_is_refused(machine, index, pem):
    index.secure(pem)
    with pytest.raises(InfrastructureError, match=r"not trusted\. Set SSL_CERT_FILE"):
        machine.lock("lib==1.0")


A, B = "https://a.test/simple", "https://b.test/simple"


@pytest.mark.parametrize(
    "given",
    [
        {"PIP_INDEX_URL": A, "PIP_EXTRA_INDEX_URL": B},
        {"PIP_INDEX_URL": A, "UV_INDEX": f"named={B}"},
        {".config/pip/pip.conf": f"[global]\nindex-url = {A}\n[install]\nextra-index-url =\n {B}"},
        {"uv.toml": f"index = [{{ url = '{B}' }}, {{ url = '{A}', default = true }}]"},
        {"pyproject.toml": f"tool.uv.pip.index-url = '{A}'", "UV_EXTRA_INDEX_URL": B},
    ],
)
def test_the_indexes_are_those_that_uv_or_pip_is_set_to_use(tmp_path, settings, given):
    for name, value in given.items():
        if name.isupper():
            settings(name, value)
        else:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(value)
    (tmp_path / "job.toml").write_text("stages = [{ name = 'a', run = 'true' }]")
    indexes = load(Options(job="job.toml")).indexes
    assert (indexes.default, indexes.extra) == (A, (B,))
    assert load(Options(job="job.toml", index_url=B)).indexes.default == B


@pytest.mark.both_sandboxes
def test_a_build_gets_its_tools_from_a_private_index_and_never_the_login(
    matrix, serve, tmp_path_factory
):
    private = serve(login="me:s3cretword")
    private.upload("tool", "1.0", day="2019-01-01")
    private.add_built("lib", "1.0", tool="tool", hook=REPORT)
    netrc = tmp_path_factory.mktemp("home") / ".netrc"
    netrc.write_text("machine 127.0.0.1 login me password s3cretword")
    netrc.chmod(0o600)
    words = ("run", "--index-url", private.url, "--axis", "lib=1.0", *IMPORT)
    run = matrix(*words, NETRC=str(netrc))
    assert run.cell()["status"] == "pass", run.cell()["message"]
    url = private.url.replace("://", "://me:s3cretword@")
    private.add_built("lib", "2.0", tool="tool", hook=REPORT)
    run = matrix("run", "--index-url", url, "--axis", "lib=2.0", *IMPORT)
    assert run.cell()["status"] == "pass", run.cell()["message"]


REPORT = (
    "import tool; seen = [*os.environ.values(), open(os.environ['UV_CONFIG_FILE']).read(), "
    "open(f'/proc/{os.getppid()}/environ').read(), open(f'/proc/{os.getppid()}/cmdline').read()]; "
    "assert 's3cret' + 'word' not in str(seen), 'the build saw the login'"
)


def test_an_unreachable_index_is_named_once_and_plainly(matrix, index):
    index.close()
    run = matrix.plain("run", *matrix.flags, "--axis", "lib=all", "--", "true")
    said = run.stdout + run.stderr
    assert (run.code, said.count(index.url)) == (3, 1), said
    assert "it refuses connections" in said
    assert "HTTPConnection" not in said
