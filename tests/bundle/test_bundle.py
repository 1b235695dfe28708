"""Bundles of a planted index. A run from one has an empty cache, and no index to ask."""

import io
import os
import re
import shlex
import sqlite3
import subprocess
import sys
import tarfile
import threading
import uuid
from contextlib import closing
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from uv import find_uv_bin

from matrix.bundle.contents import size_on_disk
from matrix.cache.directory import remove
from matrix.envs import stored_images
from matrix.envs.index_copy import IndexCopy
from matrix.envs.index_settings import IndexSettings
from matrix.errors import NotStored
from matrix.sandbox import docker
from tests.channel import BROKEN
from tests.conftest import EXECUTABLE, finish
from tests.index import PYPROJECT, project, wheel
from tests.watching import require

COMMAND = ("--", "python", "-c", "import tool")
ENDS = ("--good", "tool==1.0", "--bad", "tool==1.4", *COMMAND)
NAMESPACE = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]


@pytest.fixture
def requests_to(index):
    asked, answer = [], index.answer
    index.answer = lambda path: (asked.append(path), answer(path))[1]
    return asked


@pytest.fixture
def elsewhere(tmp_path_factory):
    """The variables of another machine: an empty cache, and a database of its own."""
    folder = tmp_path_factory.mktemp("elsewhere")
    yield {"MATRIX_CACHE": str(folder / "cache"), "MATRIX_DB": str(folder / "there.db")}
    remove(folder / "cache")


def plant(index):
    """tool 1.3 is the first to be dated after lib 2.0, which is what breaks it."""
    index.add("lib", "1.0", day="2019-01-01")
    index.add("lib", "2.0", "raise ValueError('planted')", day="2020-03-20")
    for minor in range(5):
        index.add("tool", f"1.{minor}", "import lib", ["lib"])


def column(db, query):
    with closing(sqlite3.connect(db)) as connection:
        return [value for (value,) in connection.execute(query)]


def swept_keys(db):
    """Those of the first two attempts, which are the ends. Later ones depend on idle cores."""
    return set(column(db, "SELECT key FROM attempts ORDER BY started_at LIMIT 2"))


def without_network(command, *arguments, program=EXECUTABLE, **variables):
    """Run it in a network namespace that has only loopback."""
    tried = subprocess.run([*NAMESPACE, "ip", "link"], capture_output=True)
    require(not tried.returncode, "ip and a network namespace")
    script = 'ip link set lo up && exec "$@"'
    return finish(
        subprocess.Popen(
            [*NAMESPACE, "sh", "-c", script, "sh", program, *arguments],
            cwd=command.folder,
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
    )


def carried(command, elsewhere):
    """The command on the other machine, to which the bundle and the scripts have been moved."""
    folder = Path(elsewhere["MATRIX_DB"]).with_name("job")
    folder.mkdir()
    for path in [command.folder / "kit", *command.folder.glob("*.py")]:
        path.rename(folder / path.name)
    return replace(command, folder=folder)


def check_merged(command, connected, bundled, there):
    """The two runs agree in their finding and their keys, and come together in one database."""
    assert (bundled.code, bundled.boundaries) == (0, connected.boundaries), bundled.notes
    assert bundled.findings[0]["cause"] == connected.findings[0]["cause"]
    home = command.folder / "results/matrix.db"
    assert swept_keys(there) == swept_keys(home)
    assert command.plain("merge", there).code == 0
    runs = column(home, "SELECT DISTINCT run FROM findings")
    assert len(runs) == len(column(home, "SELECT id FROM runs")) > 1


def test_a_bundled_bisection_gives_the_connected_finding_and_merges_back(
    matrix, index, sandbox, requests_to, elsewhere
):
    plant(index)
    connected = matrix("bisect", *ENDS)
    assert connected.boundaries == [("break", "tool", "1.2", "1.3")]
    assert [cause["package"] for cause in connected.findings[0]["cause"]] == ["lib"]

    requests_to.clear()
    again = matrix("bisect", *ENDS, UV_OFFLINE="1")
    assert (again.code, again.executed, again.boundaries) == (0, 0, connected.boundaries)
    assert requests_to == []

    # The cache and the database are warm, and must hide nothing from the bundle.
    made = matrix("bundle", "--output", "kit", *ENDS)
    assert (made.files, made.new_files) == (7, 7)
    assert "To add: 7 files" in made.stderr

    # That machine is not told the index's address.
    flags = ("--json", "--bundle", "kit", "--sandbox", sandbox, "--python", sys.executable)
    bundled = without_network(carried(matrix, elsewhere), "bisect", *flags, *ENDS, **elsewhere)
    check_merged(matrix, connected, bundled, elsewhere["MATRIX_DB"])

    requests_to.clear()
    # Its switches run in new environments, which it builds from the bundle too.
    found = matrix.plain("workaround", "--json", "1", **elsewhere)
    assert (found.code in (0, 1), requests_to) == (True, []), found.stderr
    assert "lacks" not in found.stderr


@pytest.mark.slow
def test_what_a_bundle_lacks_is_untested_until_the_printed_command_adds_it(
    matrix, index, requests_to, elsewhere
):
    index.history(
        "tool", ["", "", "", "raise ValueError('planted')", "raise ValueError('planted')"]
    )
    matrix("bundle", "--output", "kit", "--no-bisect", "--axis", "tool=1.0,1.1,1.4", *COMMAND)
    (matrix.folder / "kit/files/tool-1.1-py3-none-any.whl").write_bytes(b"PK cut short")

    requests_to.clear()
    partial = matrix("bisect", "--bundle", "kit", "--env", "TOKEN=hunter22", *ENDS, **elsewhere)
    assert (partial.code, requests_to) == (3, [])
    assert partial.boundaries == [("break", "tool", "1.0", "1.4")]
    assert partial.findings[0]["skipped"] == ["1.1", "1.2", "1.3"]
    statuses = {cell["axes"]["tool"]: cell["status"] for cell in partial.cells}
    assert statuses == {"1.0": "pass", "1.4": "fail"} | {f"1.{n}": "error" for n in (1, 2, 3)}
    assert column(elsewhere["MATRIX_DB"], "SELECT conflict FROM resolutions WHERE conflict") == []
    (note,) = [note for note in partial.notes if "untested" in note]
    assert "tool=1.2 (tool-1.2-py3-none-any.whl)" in note and "hunter22" not in note

    added = matrix.plain(*shlex.split(note.partition("this adds it: matrix ")[2]))
    assert "To add: 3 files" in added.stderr
    assert not [path for path in requests_to if re.search(r"tool-1\.[04]", path)]
    whole = matrix("bisect", "--bundle", "kit", "--env", "TOKEN=hunter22", *ENDS, **elsewhere)
    assert (whole.code, whole.boundaries) == (0, [("break", "tool", "1.2", "1.3")])


@pytest.mark.slow
def test_a_bundle_holds_conda_packages_with_their_rebuilds(matrix, channel, elsewhere):
    channel.history("prog", ["", ""])
    channel.add("prog", "1.1", BROKEN, build="h0_1")
    channel.add("prog", "1.2", BROKEN)
    channel.add("gpu", "1.0", build="cpu_0")
    channel.add("gpu", "1.0", build="cuda_1", needs=["__cuda >=12"], day="2023-01-02")
    with channel.served(token="s3cret-token") as served:
        flags = ("--channel", served.url, "--channel", "nodefaults")
        ends = (*flags, "--good", "conda:prog==1.0", "--bad", "conda:prog==1.2", "--", "prog")
        assert matrix("bundle", "--output", "kit", *ends).files == 4
        for driver, build in (("470.82", "cpu_0"), ("550.54", "cuda_1")):
            on_gpu = ("--gpu", "1", "--driver", driver, "--with", "conda:gpu", "--", "gpu")
            assert matrix("bundle", "--output", "kit", *flags, *on_gpu).new_files == 1
            assert (matrix.folder / f"kit/files/gpu-1.0-{build}.tar.bz2").exists()
        served.requests.clear()
        bundled = matrix("bisect", "--bundle", "kit", *ends, **elsewhere)
        assert served.requests == []
    assert bundled.boundaries == [("break", "conda:prog", "1.1=h0_0", "1.1=h0_1")], bundled.notes
    stored = (path for path in (matrix.folder / "kit").rglob("*") if path.is_file())
    assert not [path for path in stored if b"s3cret-token" in path.read_bytes()]


def test_a_bundle_has_what_freezes_and_dates_can_need_and_states_its_size_first(matrix, index):
    plant(index)
    matrix.write("good.txt", "tool==1.1\nlib==1.0\n")
    matrix.write("bad.txt", "tool==1.3\nlib==2.0\n")
    files = ("--output", "kit", "--dry-run", "--good", "good.txt", "--bad", "bad.txt", *COMMAND)
    planned = matrix("bundle", *files)
    sizes = [
        len(data) for name, data in index.contents.items() if not re.match("tool-1.[04]", name)
    ]
    assert (planned.new_files, planned.new_bytes) == (5, sum(sizes))
    assert not (matrix.folder / "kit").exists()

    days = ("--good", "date==2020-02-02", "--bad", "date==2020-04-05", "--with", "tool", *COMMAND)
    matrix("bundle", "--output", "kit", "--add", "tool==1.0", *days)
    held = {path.name.partition("-py3")[0] for path in (matrix.folder / "kit/files").iterdir()}
    assert held == {"lib-1.0", "lib-2.0", "tool-1.0", "tool-1.1", "tool-1.2", "tool-1.3"}


def test_bad_input_is_refused_with_its_cause(matrix, index):
    plant(index)
    matrix.write("mine/notes.txt", "kept")
    for words, code, said in [
        (("bundle", "--output", "mine", *ENDS), 2, "exists, and is no bundle"),
        (("bundle", "--output", "kit", "--driver", "12.4", *ENDS), 2, "no driver version"),
        (("bisect", "--bundle", "mine", *ENDS), 2, "mine is no bundle"),
        (("bisect", "--offline", *ENDS), 3, "the cache lacks the list of tool's releases"),
    ]:
        done = matrix(*words)
        assert (done.code, said in done.stderr) == (code, True), done.stderr


@pytest.mark.slow
def test_local_packages_and_the_machines_python_need_no_network(matrix, tmp_path_factory):
    simple, links = (tmp_path_factory.mktemp(name) for name in ("simple", "links"))
    (simple / "tool").mkdir()
    for folder, name in ((simple / "tool", "tool"), (links, "lib")):
        file, content = wheel(name, "1.0", requires=["lib"] * (name == "tool"))
        (folder / file).write_bytes(content)
    minor = "{}.{}".format(*sys.version_info)
    flags = ("run", "--json", "--sandbox", "process", "--find-links", links, "--python", minor)
    indexed = ("--index-url", simple.as_uri(), "--with", "tool", *COMMAND)
    done = without_network(matrix, *flags, *indexed, **matrix.variables)
    assert [cell["status"] for cell in done.cells] == ["pass"], done.stderr
    assert f"Python {minor} is this machine's /" in done.stderr

    alone = ("--offline", "--no-index", "--find-links", simple / "tool", *indexed[2:])
    again = without_network(matrix, *flags, *alone, **matrix.variables)
    assert (again.code, again.executed, again.reused) == (0, 0, 1), again.stderr


def test_an_image_comes_back_from_a_bundle_that_has_each_layer_once(engine, tmp_path):
    name, root = f"matrix-test-{uuid.uuid4().hex}", io.BytesIO()
    with tarfile.open(fileobj=root, mode="w") as archive:
        member = tarfile.TarInfo(name)
        member.size = 1 << 20
        archive.addfile(member, io.BytesIO(os.urandom(member.size)))
    images, bundle = [f"{name}:1", f"{name}:2"], IndexCopy(tmp_path, is_bundle=True)
    offline = IndexSettings(offline=True, bundle=str(tmp_path))
    with docker.engine() as client:
        for image in images:
            client.api.import_image_from_data(root.getvalue(), *image.split(":"))
            stored_images.keep_image(bundle, image)
        layers = docker.image_layers(images[0])
        for image in images:
            client.images.remove(image)
        assert size_on_disk(tmp_path) < 1.5 * member.size
        stored_images.restore_image(offline, images[0])
        assert docker.image_layers(images[0]) == layers
        client.images.remove(images[0])
    with pytest.raises(NotStored, match=f"the bundle lacks the image {name}:3"):
        stored_images.restore_image(offline, f"{name}:3")


@pytest.mark.slow
def test_a_bundle_builds_sdists_and_commits_and_has_files_by_url(
    matrix, index, requests_to, elsewhere, monkeypatch, tmp_path_factory
):
    monkeypatch.setattr("tests.index.PYPROJECT", PYPROJECT.replace("[]", '["builder"]'))
    index.add("builder", "1.0", day="2019-01-01")
    index.add_sdist("built", "1.0", hook="import builder")
    index.add("direct", "1.0")
    url = index.url.removesuffix("/simple") + index.pages["direct"][0]["url"]
    folder = tmp_path_factory.mktemp("repository")
    for name, content in project("tool", "1.0", hook="import builder").items():
        (folder / name).write_bytes(content)
    author = "-c user.name=test -c user.email=test@example.com"
    script = f"git init -q && git add . && git {author} commit -qm one && git update-server-info"
    subprocess.run(script, shell=True, cwd=folder, check=True)
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        repository = f"git+http://127.0.0.1:{server.server_port}/.git"
        job = (
            "--with",
            "built==1.0",
            "--with",
            f"direct @ {url}",
            "--with",
            f"tool @ {repository}",
        )
        job += ("--", "python", "-c", "import built, direct, tool")
        assert matrix("run", *job).code == 0
        assert matrix("bundle", "--output", "kit", *job).files == 3
        server.shutdown()
    requests_to.clear()
    again = matrix("run", "--offline", *job)
    assert (again.code, again.executed, again.reused) == (0, 0, 1), again.notes
    bundled = matrix("run", "--bundle", "kit", *job, **elsewhere)
    assert [cell["status"] for cell in bundled.cells] == ["pass"], bundled.notes
    assert requests_to == []


@pytest.mark.slow
def test_a_models_outputs_are_judged_from_a_bundle(real, elsewhere):
    real.write("model.py", MODEL)
    job = ("model.onnx", "--python", "3.12", "--sandbox", "process")
    job += ("--axis", "onnxruntime=1.19.0,1.19.2")
    subprocess.run(
        [find_uv_bin(), "run", "--no-project", "--with", "onnx", "model.py"],
        cwd=real.folder,
        check=True,
    )
    assert real("bundle", "--output", "kit", *job).code == 0
    bundled = without_network(real, "run", "--json", "--bundle", "kit", *job, **elsewhere)
    assert set(bundled.statuses("onnxruntime").values()) == {"pass"}, bundled.notes
    assert bundled.cell(onnxruntime="1.19.2")["metrics"]["infer.max_error"] == 0


MODEL = """
    import onnx, onnx.parser

    text = '<ir_version: 7, opset_import: ["" : 13]> f (float[2] x) => (float[2] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
"""
CHECK = """
    import numpy as np, onnx.parser, onnxruntime

    model = onnx.parser.parse_model('''
        <ir_version: 7, opset_import: ["" : 13]>
        twice (float[2] x) => (float[2] y) { y = Add(x, x) }
    ''')
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert session.run(None, {"x": np.float32([1, 5])})[0].tolist() == [2, 10]
"""


@pytest.mark.slow
def test_onnxruntime_is_bisected_from_a_bundle_by_the_matrix_in_it(
    real, elsewhere, tmp_path_factory
):
    """Up to 1.18, ONNX Runtime cannot be imported beside NumPy 2."""
    real.write("check.py", CHECK)
    job = ("--python", "3.12", "--with", "numpy==2.0.0", "--with", "onnx==1.16.1")
    job += (
        "--good",
        "onnxruntime==1.19.2",
        "--bad",
        "onnxruntime==1.17.3",
        "--",
        "python",
        "check.py",
    )
    made = real("bundle", "--output", "kit", "--with-matrix", *job)
    connected = real("bisect", *job)
    assert connected.boundaries == [("fix", "onnxruntime", "1.18.0", "1.19.0")]
    assert [cause["package"] for cause in connected.findings[0]["cause"]] == ["onnxruntime"]

    venv = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip = without_network(
        real, *shlex.split(made.install)[1:], "--no-compile", program=venv / "bin/pip"
    )
    assert pip.code == 0, pip.stderr
    there = {"program": venv / "bin/matrix", **elsewhere}
    other = carried(real, elsewhere)
    bundled = without_network(other, "bisect", "--json", "--bundle", "kit", *job, **there)
    check_merged(real, connected, bundled, elsewhere["MATRIX_DB"])
