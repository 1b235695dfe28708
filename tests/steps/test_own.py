"""Steps of the user's own, from a file or from a package's entry point."""

import shutil
import subprocess
import sys

import pytest

from matrix.config import steps

STEP = """
    from pathlib import Path

    import lib
    import sizes
    from matrix_step import Option, Package, Step, fail, need, options, output, record

    TIMES = Option(int, 2)
    STEP = Step(packages=[Package(["lib"])], options={"times": TIMES, "extra": Option(Path)})


    def main():
        given = options()
        text = need("word").read_text().strip() * given.times + Path(given.extra).read_text()
        output("words").write_text(text)
        record(size=sizes.of(text))
        if lib.VERSION == "1.1":
            fail("planted")
"""
JOB = """
    axes.lib = "all"

    [[stages]]
    name = "make"
    run = "sh -c 'echo ab > $MATRIX_OUT/word'"
    packages = []
    files = []

    [[stages]]
    name = "repeat"
    uses = "%s"
    with = { times = 3, extra = "extra.txt" }
"""


@pytest.fixture
def job(matrix, index):
    index.history("lib", ["", ""])
    matrix.write("jobs/steps/repeat.py", STEP)
    matrix.write("jobs/steps/sizes.py", "of = len")
    matrix.write("jobs/extra.txt", "!")
    return lambda uses: matrix.write("jobs/job.toml", JOB % uses)


@pytest.mark.both_sandboxes(slow="process")
def test_a_file_is_a_step_whose_key_covers_only_what_it_imports(matrix, job):
    path = job("./steps/repeat.py")
    first = matrix("run", path)
    assert first.boundaries == [("break", "lib", "1.0", "1.1")]
    assert first.cell(lib="1.0")["metrics"]["repeat.size"] == 7
    matrix.write("jobs/steps/unrelated.py", "")
    assert matrix("run", path).executed == 0

    shutil.rmtree(f"{matrix.variables['MATRIX_CACHE']}/files")
    assert matrix.plain("repro", "1", "--with-model").code == 0
    assert list(matrix.folder.glob("repro-1/**/own/sizes.py"))

    matrix.write("jobs/steps/sizes.py", "def of(text): return 0")
    assert matrix("run", path, "--no-bisect").cell(lib="1.0")["metrics"]["repeat.size"] == 0


def test_a_package_adds_a_step_by_its_entry_point(matrix, job):
    info = "jobs/steps/repeating-1.0.dist-info"
    matrix.write(f"{info}/METADATA", "Name: repeating\nVersion: 1.0")
    matrix.write(f"{info}/entry_points.txt", "[matrix.steps]\nsay-again = repeat")
    words = ("run", job("say-again"), "--no-bisect", "--set", "repeat.times=1")
    result = matrix(*words, PYTHONPATH=str(matrix.folder / "jobs/steps"))
    assert result.cell(lib="1.0")["metrics"]["repeat.size"] == 3
    assert 'there is no step "say-again"' in matrix(*words).stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "there is no file"),
        ("def main(): pass", "no STEP"),
        ("def main(:", "line 1"),
        (STEP.replace("def main", "def run"), "no function main()"),
        (STEP.replace("Option(int, 2)", "Option(int, lib.TIMES)"), "'lib' is not defined"),
        (STEP.replace('["lib"]', '"lib"'), 'Package(["name"])'),
    ],
)
def test_a_file_that_is_no_step_is_refused_with_the_reason(matrix, job, text, message):
    if text:
        matrix.write("jobs/bad.py", text)
    refused = matrix("run", job("./bad.py"))
    assert refused.code == 2
    assert message in refused.stderr


@pytest.mark.parametrize("name", steps.names())
def test_a_built_in_step_is_given_the_modules_that_it_imports_and_no_others(name, tmp_path):
    sources = steps.sources(name)
    for place, path in sources.items():
        (tmp_path / place).parent.mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / place)
    modules = ", ".join(place.removesuffix(".py").replace("/", ".") for place in sources)
    if not any(word in modules for word in ("_onnx_graph", "_frozen", "_tensorflow")):
        subprocess.run([sys.executable, "-c", f"import {modules}"], cwd=tmp_path, check=True)
    assert (f"{steps.PACKAGE}/_iree.py" in sources) == name.startswith("iree")
