"""Lists of packages as people have them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from matrix import host
from matrix.config.ends import load_bisection
from matrix.config.formats.read import read_package_list
from matrix.config.load import load
from matrix.config.options import Options
from matrix.config.requirements import RequirementsReader
from matrix.config.translation import translate
from matrix.envs.index_settings import IndexSettings
from matrix.envs.releases import ReleaseIndex
from matrix.errors import InputError

CLEAN = "ml-dtypes==0.2.0\ntensorflow==2.15.0\n"
HASH = "--hash=sha256:" + "0" * 64
PIP_LIST = """\
Package    Version
---------- -------
ml_dtypes  0.2.0
TensorFlow 2.15.0

[notice] A new release of pip is available: 23.2 -> 24.0
"""
CONDA_LIST = """\
# packages in environment at C:\\Users\\me\\envs\\ml:
#
# Name                    Version                   Build  Channel
conda                     24.1.2          py310haa95532_0
ml_dtypes                 0.2.0           py310h4ed8f06_0    conda-forge
python                    3.10.13              he1021f5_0
pytorch                   2.1.0              py3.10_cpu_0    pytorch
tensorflow                2.15.0                   pypi_0    pypi
tk                        8.6.12               h2bbff1b_0
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "my project").mkdir()
    monkeypatch.chdir(tmp_path / "my project")
    monkeypatch.setitem(host.VARIABLES, "MATRIX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "my project"


def read(content):
    Path("a list.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_package_list("a list.txt", RequirementsReader()).requirements)


@pytest.fixture
def translated(index):
    """The job, the good end's requirements and the notes."""
    for name, version in [("ml-dtypes", "0.2.0"), ("tensorflow", "2.15.0"), ("torch", "2.1.0")]:
        index.add(name, version)

    def translated(text):
        Path("good").write_text(text)
        Path("bad").write_text("tensorflow==2.16.1")
        job, ends = load_bisection(Options(command=["true"]), ["good"], ["bad"])
        ends = translate(ends, ReleaseIndex(IndexSettings(index.url)))
        return job, list(ends.good.requirements), "\n".join(ends.notes)

    return translated


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        f"# café\n\n{CLEAN}  # the end".encode("cp1252"),
        "ML_dtypes == 0.2.0  # via tensorflow\n\tTensorFlow==2.15.0",
        f"ml-dtypes==0.2.0 \\\r\n    {HASH} \\\r\n    {HASH}\r\ntensorflow==2.15.0 {HASH}",
        f"--require-hashes\n--prefer-binary\n{CLEAN}{CLEAN}",
        PIP_LIST,
        PIP_LIST.replace("\n", "  \r\n").encode("utf-16"),
    ],
)
def test_another_spelling_reads_as_the_clean_file(content):
    assert read(content) == CLEAN.split()


def test_projects_urls_extras_and_markers_are_kept(folder):
    Path("more pins.txt").write_text("Ray[default]==2.9.0 ; python_version < '3.12'")
    lines = f"""\
        -e {folder}
        -e .[test]
        -e git+https://a.test/b.git@abc#egg=Some_Name&subdirectory=python
        lib @ {folder.as_uri()}/lib-1.0-py3-none-any.whl
        -r more pins.txt
    """
    assert read(lines) == [
        f"local-project @ {folder.as_uri()}",
        f"local-project[test] @ {folder.as_uri()}",
        "some-name @ git+https://a.test/b.git@abc#subdirectory=python",
        f"lib @ {folder.as_uri()}/lib-1.0-py3-none-any.whl",
        'ray[default]==2.9.0; python_version < "3.12"',
    ]
    listed = f"Package Version Editable project location\n------- ---\napp     0.1     {folder}"
    assert read(listed) == [f"local-project @ {folder.as_uri()}"]


def test_the_indexes_that_a_file_names_are_used_as_pip_would(folder):
    Path("sub/wheels").mkdir(parents=True)
    Path("sub/r.txt").write_text("-i https://a.test\n--extra-index-url https://b.test\n-f wheels")
    indexes = load(Options(command=["true"], further_files=["sub/r.txt"])).indexes
    assert indexes == IndexSettings(
        "https://a.test", ("https://b.test",), (f"{folder}/sub/wheels",)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a==1\nb 2", 'a list.txt, line 2: "b 2" is not a requirement'),
        ("# Nothing.", "lists no packages"),
        ("--bogus", "line 1: no such option: --bogus"),
        ("-e 'open", "line 1: No closing quotation"),
        ("-c pins.txt", "pins.txt: No such file"),
        ("-r 'a list.txt'", "includes itself"),
        ("[[package]]\nname = 3", "no uv.lock that uv can read"),
        ("lock-version = '1.0'", "no valid pylock.toml"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_its_line(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(text)


def test_a_file_past_the_limit_is_refused_without_being_read_to_its_end():
    with pytest.raises(InputError, match="larger than the limit of 16 MB"):
        read_package_list("/dev/zero", RequirementsReader())


def test_the_locks_that_uv_writes_give_their_pins_and_their_index(index, folder):
    index.add("lib", "1.0", requires=["winonly; sys_platform == 'win32'"])
    index.add("winonly", "2.0")
    Path("pyproject.toml").write_text(
        'project = { name = "app", version = "1", dependencies = ["lib"] }\ntool.uv.package = true'
    )
    uv = [find_uv_bin(), "export", "--quiet", "--no-cache", "--python", sys.executable]
    subprocess.run([*uv, "--default-index", index.url, "-o", "pylock.toml"], check=True)
    Path("other.txt").write_text("lib==2.0")
    for name in ("uv.lock", "pylock.toml"):
        job, ends = load_bisection(Options(command=["true"]), [name], ["other.txt"])
        assert ends.good.requirements == (
            f"local-project @ {folder.as_uri()}",
            "lib==1.0",
            'winonly==2.0; sys_platform == "win32"',
        )
        assert job.indexes.tied["lib"].url == index.url


def test_a_list_from_linux_is_left_as_it_is(translated, index):
    index.add("torch", "2.1.0+cpu")
    text = f'{CLEAN}torch==2.1.0+cpu\npywin32==306; os_name == "nt"\nprivate==1'
    assert translated(text)[1:] == (text.splitlines(), "")


@pytest.mark.parametrize(
    "text",
    [
        CONDA_LIST,
        re.sub(r"(?m)^(\w+) +(\S+) +(\S+).*", r"\1=\2=\3", CONDA_LIST.partition("Channel\n")[2]),
        "name: ml\ndependencies:\n"
        + re.sub(r"(?m)^(\w+) +(\S+) +(\S+).*", r"  - \1=\2=\3", CONDA_LIST),
    ],
    ids=["list", "export", "yaml"],
)
def test_a_conda_list_is_translated_and_gives_its_python(translated, index, text):
    index.add("tk", "8.6.12")  # Another project than conda's library of that name.
    job, requirements, notes = translated(text)
    assert requirements == ["ml-dtypes==0.2.0", "torch==2.1.0", "tensorflow==2.15.0"]
    assert job.python == "3.10"
    assert notes.splitlines()[1:] == [
        "good: swapped pytorch==2.1.0 -> torch==2.1.0.",
        "good: dropped conda==24.1.2, tk.",
    ]


def test_a_freeze_from_windows_is_translated(translated, index):
    index.add("winlib", "1.0", tag="cp310-cp310-win_amd64")
    lines = """\
        -e c:\\users\\me\\app
        ml-dtypes @ file:///C:/b/abs_123/croot/ml_dtypes_1701/work
        pywin32==306
        tensorflow==2.15.0
        tensorflow-intel==2.15.0
        torch==2.1.0+cpu
        winlib==1.0
    """
    _, requirements, notes = translated(lines)
    assert requirements == ["ml-dtypes", "tensorflow==2.15.0", "torch==2.1.0"]
    assert "approximate" in notes
    assert "torch==2.1.0+cpu -> torch==2.1.0" in notes
    assert "pywin32==306, winlib==1.0." in notes


def test_a_translated_pair_is_bisected_and_called_approximate(matrix, index):
    index.history("lib", ["", "", "raise ValueError('broken')"])
    matrix.write("lib.py", "")
    Path(matrix.folder, "good.txt").write_text("Lib==1.0\r\npywin32==306\r\n", "utf-16")
    matrix.write("bad.txt", "Package Version\n------- -------\nlib     1.2\n")
    ends = ("--good", "good.txt", "--bad", "bad.txt")
    result = matrix("bisect", *ends, "--", "python", "-c", "import lib")
    assert result.boundaries == [("break", "lib", "1.1", "1.2")]
    assert "approximate" in result.notes[0]
    assert result.notes[1] == "good.txt: dropped pywin32==306."

    index.refusal = ("/", 401)
    assert "401" in matrix("bisect", *ends, "--", "true").notes[0]
