"""Each needs a run of its own."""

import json
import os
import shutil
import subprocess
from contextlib import closing

import pytest

from matrix.sandbox.images import tag
from tests.index import Index, project, wheel

pytestmark = pytest.mark.slow
IMPORT = ("--", "python", "-c", "import lib")
PROVIDERS = """
import onnx.parser, onnxruntime
model = onnx.parser.parse_model('''
    <ir_version: 7, opset_import: ["" : 13]>
    negate (float[3] x) => (float[3] y) { y = Neg(x) }
''')
onnxruntime.InferenceSession(model.SerializeToString())
"""
POOL = """
import onnx.parser
model = onnx.parser.parse_model('''
    <ir_version: 9, opset_import: ["" : 19]>
    pool (float[1, 1, 3, 1] x) => (float[1, 1, 3, 1] y) {
        y = AveragePool <kernel_shape = [2, 1], pads = [0, 0, 1, 0], count_include_pad = 1> (x)
    }
''')
"""


@pytest.fixture
def reproduce(maintainer):
    def run(command, *arguments, **how):
        folder = command.folder / "out"
        shutil.rmtree(folder, ignore_errors=True)
        packed = command.plain("repro", *arguments, "--output", folder)
        assert packed.code == 0, packed.stderr
        for path in folder.glob("*.*"):
            assert str(command.folder) not in path.read_text()
        done = maintainer(folder, **how)
        assert done.code == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_a_fix_a_change_a_crash_a_limit_and_a_log_match(matrix, index, reproduce):
    endings = [
        r"print('\033[1mgave\033[0m up')",
        "import os; os.abort()",
        "import time; time.sleep(600)",
        "",
    ]
    index.history("lib", endings)
    flags = ("--axis", "lib=all", "--fail-if-log", "gave up", "--timeout", "4")
    result = matrix("run", *flags, *IMPORT)
    assert sorted(f["kind"] for f in result.findings) == ["change", "change", "fix"]
    said = "".join(reproduce(matrix, finding["id"]) for finding in result.findings)
    for ending in ("output that counts as a failure", "signal 6", "timeout"):
        assert f"fails with {ending}, as recorded" in said
    assert "passes" in reproduce(matrix, "--cell", result.cell(lib="1.3")["id"], uv=False)


def test_freeze_files_and_dates(matrix, index, reproduce):
    index.history("dep", ["", "raise OSError('no')", "raise OSError('no')"])
    index.add("lib", "1.0", "import dep", ["dep"])
    matrix.write("works.txt", "lib==1.0\ndep==1.0")
    matrix.write("broken.txt", "lib==1.0\ndep==1.2")
    dates = ("--good", "date==2020-01-29", "--bad", "date==2020-02-02", "--with", "lib")
    for ends in (("--good", "works.txt", "--bad", "broken.txt"), dates):
        (finding,) = matrix("bisect", *ends, *IMPORT).findings
        assert "OSError: no" in reproduce(matrix, finding["id"])
        assert "dep==1.1" in (matrix.folder / "out/requirements-bad.txt").read_text()


def test_a_step_in_a_metric_must_be_seen_again(matrix, index, reproduce, maintainer):
    write = "import os; open(os.environ['MATRIX_METRICS'], 'w').write('{\"size\": %d}')"
    index.history("lib", [write % 100, write % 150])
    matrix("bisect", "--good", "lib==1.0", "--bad", "lib==1.1", "--metric", "size", *IMPORT)
    assert "after: size = 150; recorded 150" in reproduce(matrix, "1")
    folder = matrix.folder / "out"
    shutil.copy(folder / "requirements-before.txt", folder / "requirements-after.txt")
    assert maintainer(folder).code == 1


def test_an_intermittent_failure_is_tried_until_it_shows(
    matrix, index, reproduce, tmp_path_factory
):
    counter = tmp_path_factory.mktemp("counter") / "runs"
    count = f"import os; open('{counter}', 'a').write('.'); n = os.path.getsize('{counter}')"
    index.history("lib", ["", f"{count}\nassert n % 2 == 0, 'odd'"])
    matrix("bisect", "--good", "lib==1.0", "--bad", "lib==1.1", "--sandbox", "process", *IMPORT)
    counter.write_text(".")
    assert reproduce(matrix, "1").count("bad: python") == 2


def test_packages_that_only_the_user_has_are_packed(matrix, reproduce, tmp_path_factory):
    links, source, repository = (tmp_path_factory.mktemp(n) for n in ("links", "own", "git"))
    for version, code in (("1.0", ""), ("1.1", "raise OSError('no')")):
        name, content = wheel("lib", version, f"import own, committed\n{code}")
        (links / name).write_bytes(content)
    for folder, package in ((source, "own"), (repository, "committed")):
        for name, content in project(package, "1").items():
            (folder / name).write_bytes(content)
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "first"]):
        subprocess.run(["git", "-C", repository, *words], check=True)
    extras = ("--with", source, "--with", f"committed @ git+{repository.as_uri()}")
    matrix("run", "--axis", "lib=all", "--find-links", links, *extras, *IMPORT)
    shutil.rmtree(matrix.variables["MATRIX_CACHE"])
    assert "OSError: no" in reproduce(matrix, "1")
    for path in (matrix.folder / "out").glob("*.*"):
        assert not any(str(folder) in path.read_text() for folder in (links, source, repository))


def test_a_real_break_is_reproduced_by_the_script_and_by_the_dockerfile(real, reproduce):
    real.write("check.py", PROVIDERS)
    ends = ("--good", "onnxruntime==1.15.1", "--bad", "onnxruntime==1.16.0")
    real("bisect", "--python", "3.10", "--with", "onnx==1.12.0", *ends, "--", "python", "check.py")
    assert "github.com/microsoft/onnxruntime/releases" in real.plain("show", "1").stdout
    assert "ValueError: This ORT build" in reproduce(real, "1", uv=False)

    build = ["docker", "build", "-q", "--network=host", f"--build-arg=BASE={tag('cpu')}", "out"]
    image = subprocess.check_output(build, cwd=real.folder, text=True).strip()
    bundle = "/etc/ssl/certs/ca-certificates.crt"
    trust = f"--volume={os.getenv('SSL_CERT_FILE', bundle)}:{bundle}:ro"
    try:
        said = subprocess.check_output(["docker", "run", "--rm", "--network=host", trust, image])
    finally:
        subprocess.run(["docker", "rmi", image], check=True, capture_output=True)
    assert said.endswith(b"\nREPRODUCED\n")


def test_steps_on_two_pythons_with_an_older_cell_as_the_reference(real, reproduce):
    real.write("pool.py", POOL)
    real.write(
        "job.toml",
        """
        axes = { onnxruntime = ["1.20.1", "1.21.0"] }
        [[stages]]
        name = "export"
        uses = "onnx"
        with = { model = "pool.py" }
        packages = ["onnx==1.16.1"]
        python = "3.10"
        [[stages]]
        name = "infer"
        uses = "onnxruntime"
        python = "3.11"
        """,
    )
    assert real("run", "job.toml").statuses("onnxruntime")["1.21.0"] == "mismatch"
    real.plain("repro", "1")
    plan = json.loads((real.folder / "repro-1/repro.json").read_text())
    assert plan["needed"] == ["files/pool.py"]
    said = reproduce(real, "1", "--with-model")
    assert "for Python 3.10" in said
    assert "mismatch: " in said


@pytest.mark.parametrize("uv", [True, False])
def test_a_tied_package_comes_from_its_index_alone(matrix, index, reproduce, uv):
    with closing(Index()) as own:
        own.add("lib", "1.0", "import dep", ["dep"])
        index.add("lib", "1.0", "raise OSError('an impostor')")
        index.add("dep", "1.0")
        job = f"""
            indexes = [{{ url = "{own.url}", packages = ["lib"] }}]
            axes.lib = "all"
            stages = [{{ name = "check", run = "python -c 'import lib'" }}]
        """
        matrix.write("job.toml", job)
        cell = matrix("run", "job.toml").cell(lib="1.0")["id"]
        preferred = dict.fromkeys(("UV_INDEX", "PIP_EXTRA_INDEX_URL"), index.url)
        assert "passes, as recorded" in reproduce(matrix, "--cell", cell, uv=uv, **preferred)
        shutil.rmtree(matrix.variables["MATRIX_CACHE"])
        assert matrix.plain("shell", "--cell", cell, *IMPORT).code == 0
