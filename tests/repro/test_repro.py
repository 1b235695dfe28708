import shutil
import sys
from types import SimpleNamespace

import pytest

from matrix.repro.folder import phrases, recorded_ending
from matrix.repro.privacy import Privacy
from matrix.repro.script import StageRun, says


@pytest.fixture(scope="module")
def packed(planted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repro")
    return folder, planted[0].plain("repro", "1", "--output", folder).stdout


@pytest.fixture
def whole(packed, project, tmp_path):
    """The repro, once its sender has added the model."""
    folder = shutil.copytree(packed[0], tmp_path / "repro")
    for name in ("weights.bin", "net.py"):
        shutil.copy(project.folder / name, folder / "files")
    return folder


def files_of(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def test_a_repro_lists_what_it_holds_and_that_is_nothing_private(packed, project):
    folder, said = packed
    files = files_of(folder)
    listed, left_out = said.split("Left out:")
    assert {line.split()[-1] for line in listed.splitlines()[1:]} == set(files)
    assert {name for name in files if "/" in name} == {"files/make.py", "files/use.py"}
    assert all(
        name in left_out
        for name in ("weights.bin", "net.py", "resnet-50.tar.gz", ".env", "login.py")
    )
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
    models = {"weights.bin", "net.py", "resnet-50.tar.gz"}
    assert set(files_of(tmp_path / "all/files")) == {"make.py", "use.py", *models}


def test_the_script_says_which_file_it_lacks(packed, maintainer):
    done = maintainer(packed[0])
    assert done.code == 2
    assert "missing: files/net.py, files/weights.bin." in done.stderr


def test_the_script_shows_one_side_pass_and_the_other_fail(whole, maintainer):
    done = maintainer(whole)
    good, bad = done.stdout.split("\nbad: lib 1.1\n")
    assert "passes, as recorded" in good
    assert "fails with exit code 1, as recorded" in bad
    assert "$API_KEY" in good.partition("\ngood: ")[0]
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


def test_the_good_side_alone_gets_its_credential_and_follows_its_requirements(
    whole, maintainer, tmp_path
):
    with (whole / "files/make.py").open("a") as make:
        make.write("assert sys.argv[2:5] == ['--api-key=theirs', '--eos-token', '<|endoftext|>']")
    words = (whole, "good", "--keep", tmp_path / "kept")
    done = maintainer(*words, API_KEY="theirs")
    assert done.code == 0
    assert "REPRODUCED" not in done.stdout
    shutil.copy(whole / "requirements-bad-use.txt", whole / "requirements-good-use.txt")
    done = maintainer(*words, API_KEY="theirs")
    assert (done.code, done.stdout.count("installing")) == (1, 1)
    assert "rank 4" in done.stdout


@pytest.mark.parametrize(
    ("then", "now", "is_same"),
    [
        ("", "", True),
        ("", "ImportError: no lib", False),
        ("", "usage: check MODEL", False),
        ("12\n", "13\n", True),
        ("12\n", "ImportError: no lib", False),
    ],
)
def test_a_failure_without_words_does_not_match_any_other(then, now, is_same):
    ending = "exit code 1"
    attempt = {"status": "fail", "signal": None, "exit_code": 1, "signature": ending, "log": then}
    record = recorded_ending(SimpleNamespace(failures=[attempt]), Privacy({}, {}), varies=False)
    lacks = StageRun("check", ending, now, {}, None).lacks(
        {"stages": ["check"], "recorded": record}
    )
    assert (not lacks) is is_same


def test_the_phrases_of_a_signature_are_what_every_log_of_it_says():
    logs = [f'File "/a/{n}/x.py"\nE   Oops: layer_{n} took {n}.5 s at  last\nfrom' for n in (1, 2)]
    found = phrases("Oops: layer took <amount> at last; from nowhere", logs)
    assert found == ["Oops:", "took", "at last"]
    assert says("an \x1b[31mError\x1b[0m:\n  rank 4.", "Error: rank 4")
    assert not says("Error: rank 42", "Error: rank 4")
