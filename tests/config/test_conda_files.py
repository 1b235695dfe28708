"""conda's files and flags: installed as they are or as near as can be, with each change said."""

import re
import sys
import textwrap
from pathlib import Path

import pytest

from matrix import host
from matrix.config.conda_files import installable_ends
from matrix.config.ends import load_bisection
from matrix.config.load import load
from matrix.config.options import Options
from matrix.envs.releases import ReleaseIndex
from matrix.errors import InputError
from matrix.runner.setup import set_up
from tests.channel import BROKEN

FORGE = "https://conda.anaconda.org/conda-forge"
EXPORTED = """
    # This file may be used to create an environment using:
    # platform: linux-64
    lib=1.0=h0_0
    py_thing=2.0=py_0
    wheel=1.0=pypi_0
"""
FORMS = {
    "export": EXPORTED,
    "list": """
        # packages in environment at /home/me/env:
        # Name      Version   Build   Channel
        lib         1.0       h0_0    conda-forge
        py_thing    2.0       py_0    conda-forge
        wheel       1.0       pypi_0  pypi
    """,
    "micromamba": """
        List of packages in environment: "/home/me/env"

          Name      Version  Build   Channel
        ───────────────────────────────────────
          lib       1.0      h0_0    conda-forge
          py_thing  2.0      py_0    conda-forge
          wheel     1.0      pypi_0  pypi
    """,
    "yml": """
        channels: [conda-forge, nodefaults]
        dependencies:
          - lib=1.0=h0_0
          - conda-forge::py_thing 2.0 py_0
          - pip: [wheel==1.0]
    """,
    "explicit": f"""
        @EXPLICIT
        {FORGE}/linux-64/lib-1.0-h0_0.tar.bz2#SHA
        {FORGE}/noarch/py_thing-2.0-py_0.conda#00
        # pip wheel == 1.0
    """,
    "micromamba --explicit": f"""
        List of packages in environment: "/home/me/env"

        {FORGE}/linux-64/lib-1.0-h0_0.tar.bz2#SHA
        {FORGE}/noarch/py_thing-2.0-py_0.conda#00
        # pip wheel == 1.0
    """,
    "micromamba --json": """{"packages": [
        {"name": "lib", "version": "1.0", "build_string": "h0_0", "channel": "conda-forge"},
        {"name": "py_thing", "version": "2.0",
         "build_string": "py_0"},
        {"name": "wheel", "version": "1.0", "build_string": "pypi_0", "channel": "pypi"}]}
    """,
    "conda-lock": f"""
        version: 1
        metadata: {{platforms: [win-64, linux-64]}}
        package:
        - name: vc
          manager: conda
          platform: win-64
          dependencies: {{}}
          url: {FORGE}/win-64/vc-14-h0_0.conda
        - {{manager: conda, platform: linux-64, url: "{FORGE}/linux-64/lib-1.0-h0_0.tar.bz2",
           hash: {{sha256: SHA}}, category: main}}
        - {{manager: conda, platform: linux-64, url: "{FORGE}/noarch/py_thing-2.0-py_0.conda"}}
        - {{name: wheel, version: 1.0, manager: pip, platform: linux-64, url: "https://a.test/w.whl"}}
    """,
    "pixi": f"""
        version: 6
        environments:
          default:
            packages:
              osx-arm64:
              - conda: {FORGE}/osx-arm64/libcxx-1-h0_0.conda
              linux-64:
              - conda: {FORGE}/linux-64/lib-1.0-h0_0.tar.bz2
              - conda: {FORGE}/noarch/py_thing-2.0-py_0.conda
              - pypi: https://a.test/w.whl
        packages:
        - conda: {FORGE}/linux-64/lib-1.0-h0_0.tar.bz2
          sha256: SHA
        - pypi: https://a.test/w.whl
          name: wheel
          version: 1.0
    """,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(host.VARIABLES, "MATRIX_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def options(index, channel):
    channels = [str(channel.folder), "nodefaults"]
    usual = {"command": ["true"], "index_url": index.url, "channels": channels}
    return lambda **flags: Options(**usual | flags)


@pytest.fixture
def fitted(options):
    """The requirements of both ends, and the notes."""

    def fitted(good, bad="dependencies: [other]", **flags):
        for name, text in (("good", good), ("bad", bad)):
            Path(name).write_text(textwrap.dedent(text))
        job, ends = load_bisection(options(**flags), ["good"], ["bad"])
        ends = installable_ends(ends, job, ReleaseIndex(job.indexes))
        return list(ends.good.requirements), list(ends.bad.requirements), "\n".join(ends.notes)

    return fitted


@pytest.mark.parametrize("form", FORMS)
def test_a_file_of_any_form_is_installed_as_it_is(fitted, channel, index, form):
    built = channel.add("lib", "1.0")
    channel.add("py_thing", "2.0", build="py_0")
    channel.add("other", "1.0")
    index.add("wheel", "1.0")
    good, _, notes = fitted(FORMS[form].replace("SHA", built.sha256).replace("\n", "\r\n"))
    assert (good, notes) == (["conda:lib==1.0=h0_0", "conda:py_thing==2.0=py_0", "wheel==1.0"], "")
    if "SHA" in FORMS[form]:
        with pytest.raises(InputError, match="not the file that was locked"):
            fitted(FORMS[form].replace("SHA", "0" * 64))


def test_a_file_from_another_system_is_brought_near_and_each_change_is_said(fitted, channel, index):
    channel.add("other", "1.0")
    for build in ("mkl_0", "openblas_1"):
        channel.add("blas", "3.9", build=build)
    for version in ("1.1.0", "1.2.5", "1.3.0"):
        channel.add("lib", version)
    channel.history("dep", ["", ""])
    channel.add("tool", "1.0", needs=["dep >=1.1"])
    channel.add("appnope", "1.0", needs=["__osx"])
    channel.add("numpy", "1.0", build="py_0")
    index.add("numpy", "1.0")
    index.add("torch", "2.1.0")
    good, _, notes = fitted("""
        channels: [pytorch, "https://a.test/t/tk-secret/mine"]
        dependencies:
          - blas=3.9=20_win64_mkl
          - lib=1.2.3=h1234567_0
          - tool=1.0=py_0
          - numpy=1.0=py_0
          - numpy-base=1.0=py_0
          - dep=1.0=h0_0
          - vc=14=h0_0
          - appnope=1.0=h0_0
          - pytorch=2.1.0=py3.10_0
          - pip: [pywin32==306]
    """)
    assert good == [
        *("conda:blas==3.9=*mkl*", "conda:lib==1.2.5", "conda:tool==1.0"),
        *("conda:numpy==1.0=py_0", "conda:dep==1.1", "torch==2.1.0"),
    ]
    assert notes.splitlines()[1:] == [
        "good: it names pytorch, https://a.test/mine, which only --channel brings into use. "
        "Its packages are taken from the channels in use.",
        "good: took another build of blas, tool.",
        "good: swapped conda:lib==1.2.3=h1234567_0 -> conda:lib==1.2.5, "
        "conda:dep==1.0=h0_0 -> conda:dep==1.1, conda:pytorch==2.1.0=py3.10_0 -> torch==2.1.0.",
        "good: dropped conda:numpy-base==1.0=py_0, conda:vc==14=h0_0, conda:appnope==1.0=h0_0.",
        "good: dropped pywin32==306.",
    ]
    assert "approximate" in notes


def test_a_difference_that_only_pypi_has_is_not_lost(fitted, channel, index):
    index.history("lib", ["", ""])
    channel.add("lib", "1.0")
    channel.add("other", "1.0")
    good, bad, _ = fitted(*(f"dependencies: [other, lib==1.{minor}]" for minor in (0, 1)))
    assert (good, bad) == (["conda:other", "lib==1.0"], ["conda:other", "lib==1.1"])
    good, _, _ = fitted("dependencies: [other, lib==1.1]", "dependencies: [lib==1.1]")
    assert good == ["conda:other", "conda:lib==1.0"]
    channel.add("lib", "1.1", needs=["other >1"])
    _, bad, _ = fitted(*(f"dependencies: [other, lib==1.{minor}]" for minor in (0, 1)))
    assert bad == ["conda:other", "lib==1.1"]


def test_pypi_is_the_last_resort(fitted, channel, index):
    index.history("lib", ["", ""])
    files = [f"dependencies: [lib==1.{minor}]" for minor in (0, 1)]
    good, bad, notes = fitted(*files)
    assert (good, bad, "none of their packages" in notes) == (["lib==1.0"], ["lib==1.1"], True)
    channel.history("lib", ["", ""])
    assert fitted(files[0], "lib==1.1")[0] == ["lib==1.0"]
    with channel.served() as served:
        served.refused = (".json",)
        good, bad, notes = fitted(*files, channels=[served.url, "nodefaults"])
    assert (good, bad) == (["lib==1.0"], ["lib==1.1"])
    assert "approximate" in notes and "503" in notes


def test_a_file_given_with_r_yields_to_an_axis(options, channel):
    channel.history("lib", ["", ""])
    channel.add("dep", "1.0")
    Path("environment.yml").write_text("dependencies: [python=3.9, lib=1.0, dep=1.0=h9_9]")
    flags = {"further_files": ["environment.yml"], "axes": ["conda:lib=all"]}
    job, said = load(options(python=sys.executable, **flags)), []
    stage = set_up(job, Path("none.db").absolute(), said.append).job.stages["command"]
    assert (stage.requirements, list(stage.installs)) == (("conda:dep==1.0",), ["conda:lib"])
    assert "took another build of dep" in "\n".join(said)
    assert load(options(**flags)).python == "3.9"


@pytest.mark.parametrize(
    ("selection", "swept"),
    [
        ("latest:2", ["1.1.1w", "3.0.10"]),
        (">=1.1,<3", ["1.1.1a", "1.1.1w"]),
        ("3.0,1.1.1a=h0_0", ["1.1.1a=h0_0", "3.0.10"]),
        ("3.1.0rc1,3.0.2", ["3.0.2", "3.1.0rc1"]),
    ],
)
def test_an_axis_has_condas_order_of_versions(options, channel, selection, swept):
    for version in ("3.0.10", "1.1.1w", "1.1.1a", "3.0.2", "3.1.0rc1"):
        channel.add("ssl", version)
    job = load(options(python=sys.executable, axes=[f"conda:ssl={selection}"]))
    assert set_up(job, Path("none.db").absolute(), print).axes["conda:ssl"].swept == swept


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"axes": ["conda:lob=1.0"]}, 'no conda package "lob"'),
        ({"axes": ["conda:lib=1.0.5"]}, "no release 1.0.5. Nearest: 1.0, 1.1."),
        ({"axes": ["conda:lib=1.0=h9_9"]}, 'no build "h9_9". Choose from: h0_0.'),
        ({"axes": ["conda:lib=>=7"]}, "They run from 1.0 to 1.1."),
        ({"axes": ["conda:lib=1..?"]}, "is no conda package"),
        ({"further": ["conda:"]}, "is no conda package"),
        ({"further": ["conda:lib>2"]}, "no release fits"),
        ({"further": ["conda:mine::lib"]}, "names a channel. Give that with --channel."),
        ({"channels": ["./nowhere"]}, "no folder with packages"),
        ({"channels": ["ftp://me:secret@a.test/c"]}, '"ftp://a.test/c" is no name'),
    ],
)
def test_bad_input_is_refused_in_words(options, channel, flags, message):
    channel.history("lib", ["", ""])
    with pytest.raises(InputError, match=re.escape(message)):
        set_up(load(options(python=sys.executable, **flags)), Path("none.db").absolute(), print)


def test_a_step_takes_condas_build_of_its_tool(options):
    Path("model.onnx").write_bytes(b"")
    flags = {"axes": ["conda:onnxruntime=1,2", "conda:libopenblas=1,2"], "further": ["conda:numpy"]}
    export, infer = load(options(command=(), job="model.onnx", **flags)).stages.values()
    assert (list(export.installs), export.requirements) == (
        ["conda:libopenblas"],
        ("onnx", "conda:numpy"),
    )
    assert sorted(infer.installs) == ["conda:libopenblas", "conda:onnxruntime"]
    assert infer.requirements == ("conda:numpy",)


def test_two_files_give_the_release_of_a_native_library(matrix, channel):
    channel.history("lib", ["", "", BROKEN, BROKEN])
    channel.history("unrelated", ["", ""])
    for minor in range(4):
        channel.add("blas", "1.0", "lib", build=f"h0_{minor}", needs=[f"lib 1.{minor}"])
    matrix.write("works.yml", "dependencies: [blas=1.0=h0_0, lib=1.0, unrelated=1.0]")
    matrix.write("broken.yml", "dependencies: [blas=1.0=h0_3, lib=1.3, unrelated=1.1]")
    ends = ("--good", "works.yml", "--bad", "broken.yml")
    result = matrix("bisect", *channel.flags, *ends, "--", "blas")
    assert result.boundaries == [("break", "conda:lib", "1.1", "1.2")]
    assert [cause["package"] for cause in result.findings[0]["cause"]] == ["conda:lib"]
    assert "cannot be swapped without conda:blas" in result.findings[0]["notes"][0]
    assert "approximate" not in result.stdout
