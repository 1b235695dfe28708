"""Each trouble of docs/troubleshooting.md, planted in a made-up package."""

import pytest

from tests.docs.following import follow_block
from tests.docs.manual import blocks

LIB = """
def load():
    if VERSION >= "1.4":
        raise ValueError("unknown layer")

def save():
    if VERSION == "1.5":
        with open({counter!r}, "ab", buffering=0) as calls:
            calls.write(b".")
            if calls.tell() % 2 == 0:
                raise TimeoutError("the writer did not finish")
"""
SCRIPTS = {
    "load.py": "import lib; lib.load()",
    "save.py": "import lib; lib.save()",
    "configure.py": "import lib, yaml",
}


@pytest.fixture
def troubled(matrix, index, tmp_path_factory):
    code = LIB.format(counter=str(tmp_path_factory.mktemp("calls") / "count"))
    for version in ("1.1", "1.2", "1.4", "1.5"):
        index.add("lib", version, code)
    index.add("lib", "1.3", tag="cp36-cp36m-manylinux1_x86_64")
    for name, text in SCRIPTS.items():
        matrix.write(name, text)
    return matrix


@pytest.mark.parametrize("block", blocks("sh trouble"), ids=str)
def test_a_trouble_prints_what_the_page_shows(troubled, block):
    follow_block(troubled, block, code=int(block.output.text.startswith("No answer")))


def test_without_docker_a_run_goes_on_unless_docker_was_asked_for(troubled, tmp_path):
    troubled.variables["DOCKER_HOST"] = f"unix://{tmp_path}/absent.sock"
    shown = [block.text for block in blocks("text error") if "Docker engine" in block.text]
    for sandbox, code, message in zip(("auto", "docker"), (0, 3), shown, strict=True):
        done = troubled("run", "--sandbox", sandbox, "--axis", "lib=1.1", "--", "python", "load.py")
        assert done.code == code and message in done.stderr, done.stderr
