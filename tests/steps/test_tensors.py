import numpy as np
import pytest

from matrix.steps import _tensors


def test_batches_are_kept_in_order_under_any_names(tmp_path, monkeypatch):
    monkeypatch.setenv("MATRIX_OUT", str(tmp_path))
    batches = [{"file": [n], "dense/Relu:0": np.array(["é"], object)} for n in range(12)]
    _tensors.save_batches("outputs.npz", batches)
    for path in (tmp_path / "outputs.npz", tmp_path):
        kept = [{name: x.tolist() for name, x in b.items()} for b in _tensors.load_batches(path)]
        assert kept == [{"file": [n], "dense/Relu:0": ["é"]} for n in range(12)]


@pytest.mark.parametrize(
    ("given", "declared", "batches"),
    [
        ((6, 3), [None, 3], [(6, 3)]),
        ((6, 3), [6, 3], [(6, 3)]),
        ((6, 3), [2, 3], [(2, 3)] * 3),
        ((5, 3), [2, 3], [(5, 3)]),
        ((4, 2, 3), [None, 3], [(2, 3)] * 4),
        ((2,), [], [(), ()]),
        ((4, 2, 3), None, [(4, 2, 3)]),
    ],
)
def test_a_file_is_split_only_where_the_model_cannot_take_it_whole(given, declared, batches):
    parts = _tensors.split({"x": np.zeros(given)}, [declared])
    assert [part["x"].shape for part in parts] == batches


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
