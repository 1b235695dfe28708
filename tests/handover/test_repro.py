import shutil
import sys

import pytest

from matrix.handover.recorded import phrases
from matrix.handover.script import says


@pytest.fixture(scope="module")
def packed(planted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repro")
    return folder, planted[0].plain("repro", "1", "--output", folder).stdout


@pytest.fixture
def whole(packed, project, tmp_path):
    """The repro, once its sender has added the weights."""
    folder = shutil.copytree(packed[0], tmp_path / "repro")
    shutil.copy(project.folder / "weights.bin", folder / "files")
    return folder


def files_of(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def test_a_repro_lists_what_it_holds_and_that_is_nothing_private(packed, project):
    folder, said = packed
    files = files_of(folder)
    listed, left_out = said.split("Left out:")
    assert {line.split()[-1] for line in listed.splitlines()[1:]} == set(files)
    assert {name for name in files if "/" in name} == {"files/make.py", "files/use.py"}
    assert all(name in left_out for name in ("weights.bin", ".env", "login.py"))
    assert "lib==1.0" in files["requirements-good-use.txt"]
    assert "lib==1.1" in files["requirements-bad-use.txt"]
    everything = "".join(files.values())
    paths = (
        project.folder,
        project.variables["MATRIX_CACHE"],
        sys.prefix,
        sys.base_prefix + "/lib",
    )
    for private in ("open-sesame", "index-password", "typed-key", *map(str, paths)):
        assert private not in everything


def test_a_model_is_packed_when_asked_but_a_credential_never(project, tmp_path):
    project.plain("repro", "1", "--with-model", "--output", tmp_path / "all")
    assert set(files_of(tmp_path / "all/files")) == {"make.py", "use.py", "weights.bin"}


def test_the_script_says_which_file_it_lacks(packed, maintainer):
    done = maintainer(packed[0])
    assert done.code == 2
    assert "missing: files/weights.bin." in done.stderr


def test_the_script_shows_one_side_pass_and_the_other_fail(whole, maintainer):
    done = maintainer(whole)
    good, bad = done.stdout.split("\nbad: lib 1.1\n")
    assert "passes, as recorded" in good
    assert "fails with exit code 1, as recorded" in bad
    assert "make.py" not in bad, "a stage that the sides share runs once"
    assert (done.code, done.stdout.split("\n")[-2]) == (0, "REPRODUCED")


@pytest.mark.parametrize(
    "handler",
    ["raise ValueError(str(e).replace('rank 4', 'rank 42')) from None", "raise KeyError", "pass"],
)
def test_a_bad_side_that_ends_in_another_way_is_not_reproduced(whole, maintainer, handler):
    (whole / "files/use.py").write_text(
        f"import lib\ntry: lib.load()\nexcept ValueError as e: {handler}"
    )
    done = maintainer(whole)
    assert done.code == 1
    assert done.stdout.count("NOT as recorded") == 1


def test_the_phrases_of_a_signature_are_what_every_log_of_it_says():
    logs = [f'File "/a/{n}/x.py"\nE   Oops: layer_{n} took {n}.5 s at  last\nfrom' for n in (1, 2)]
    found = phrases("Oops: layer took <amount> at last; from nowhere", logs)
    assert found == ["Oops:", "took", "at last"]
    assert says("an \x1b[31mError\x1b[0m:\n  rank 4.", "Error: rank 4")
    assert not says("Error: rank 42", "Error: rank 4")
