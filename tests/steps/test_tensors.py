import json
from types import SimpleNamespace

import numpy as np
import pytest

from matrix.steps import _tensors
from matrix.steps._step import BASELINE, MISMATCH_EXIT

TOLERANCE = SimpleNamespace(rtol=1e-3, atol=1e-4)


@pytest.fixture
def stage(tmp_path, monkeypatch):
    """The folders of a stage that needs one called `export`."""
    for folder in ("in/export", f"in/{BASELINE}", "out"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setenv("MATRIX_IN", str(tmp_path / "in"))
    monkeypatch.setenv("MATRIX_OUT", str(tmp_path / "out"))
    monkeypatch.setenv("MATRIX_METRICS", str(tmp_path / "metrics.json"))
    monkeypatch.setenv("MATRIX_NEEDS", "export")
    return tmp_path


def max_error(stage):
    return json.loads((stage / "metrics.json").read_text())["max_error"]


def test_outputs_within_the_tolerance_pass_and_record_their_error(stage):
    np.savez(stage / "in/export/reference.npz", y=[1.0, 2.0, np.nan, np.inf])
    _tensors.compare({"y": np.array([1.0, 2.001, np.nan, np.inf])}, TOLERANCE)
    assert max_error(stage) == pytest.approx(0.001)


@pytest.mark.parametrize(
    ("got", "want", "reason"),
    [
        ([1.0, 2.1], [1.0, 2.0], "differs from the reference by 1.00e-01"),
        ([1.0, np.nan], [1.0, 2.0], "NaN"),
        ([1.0, 2.0], [1.0, np.nan], "NaN"),
        ([1.0, -np.inf], [1.0, np.inf], "infinities"),
        ([[1.0, 1.0]], [1.0, 1.0], "has shape (1, 2)"),
        (np.uint8([0]), np.uint8([255]), "by 2.55e+02"),
        ([True], [False], "differs"),
        (np.array([b"cat"], object), ["dog"], "other text"),
    ],
)
def test_a_wrong_output_is_a_mismatch_that_says_why(stage, capsys, got, want, reason):
    np.savez(stage / "in/export/reference.npz", y=want)
    with pytest.raises(SystemExit) as end:
        _tensors.compare({"y": got}, TOLERANCE)
    assert end.value.code == MISMATCH_EXIT
    assert reason in capsys.readouterr().err


def test_a_lost_output_is_a_mismatch(stage):
    np.savez(stage / "in/export/reference.npz", a=[1.0], b=[2.0])
    with pytest.raises(SystemExit) as end:
        _tensors.compare({"a": [1.0]}, TOLERANCE)
    assert end.value.code == MISMATCH_EXIT


def test_one_outputs_wider_tolerance_does_not_excuse_another(stage, capsys):
    np.savez(stage / "in/export/reference.npz", a=[1.0], b=[1.0])
    with pytest.raises(SystemExit):
        _tensors.compare({"a:0": [1.1], "b:0": [1.1]}, TOLERANCE, {"a:0": 0.2})
    assert "output b differs" in capsys.readouterr().err


def test_without_a_reference_the_baseline_is_used(stage):
    np.savez(stage / "in" / BASELINE / "outputs.npz", y=[1.0])
    with pytest.raises(SystemExit):
        _tensors.compare({"y": [3.0]}, TOLERANCE)
    assert max_error(stage) == 2


def test_outputs_compared_with_nothing_say_so_and_are_kept(stage, capsys):
    _tensors.compare({"file": [3.0], "dense/Relu:0": np.array(["é"], object)}, TOLERANCE)
    assert "compared with nothing" in capsys.readouterr().out
    kept = _tensors.load(stage / "out/outputs.npz")
    assert {name: x.tolist() for name, x in kept.items()} == {"file": [3.0], "dense/Relu:0": ["é"]}


@pytest.mark.parametrize(
    ("given", "names", "arranged"),
    [
        (["b", "a"], ["a", "b"], [1, 0]),
        (["Mask-1", "ids"], ["serving_default_ids:0", "mask_1"], [1, 0]),
        (["split:1", "split:0"], ["split:0", "split:1"], [1, 0]),
        (["arr_0", "arr_1"], ["z", "a"], [0, 1]),
        (["x", "y"], ["x:0", "x:1"], [0, 1]),
        (["mask", "ids", "types"], ["ids", "mask", "type_ids"], [1, 0, 2]),
        (["output_0", "output_1"], ["output_1", "output_2"], [0, 1]),
    ],
)
def test_tensors_are_matched_by_name_and_failing_that_by_order(given, names, arranged):
    tensors = {name: index for index, name in enumerate(given)}
    assert list(_tensors.arrange(tensors, names).values()) == arranged


def test_an_open_batch_becomes_one_and_an_open_side_fits_a_convolution():
    assert _tensors.closed([None, -1, 0, 3]) == [1, 32, 32, 3]


def test_seeded_inputs_repeat_for_a_seed_and_differ_between_seeds():
    first, again, other = (_tensors.seeded([2, 3], "float32", seed) for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
