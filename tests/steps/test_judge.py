"""The judge by itself, on files laid out as its task would have them."""

import json
import sys

import numpy as np
import pytest

from matrix.steps._step import BASELINE, MISMATCH_EXIT, QUANTISATION, SKIP_EXIT
from matrix.steps.judging import judge, model
from matrix.steps.judging.names import ANSWER, NOISE, NOISE_FILE, OPTIONAL

SIGNAL = np.random.RandomState(0).normal(0, 0.4, (20, 50)).astype(np.float32)


class Judge:
    """Judges the stage `infer`, which needs `export`."""

    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self.monkeypatch, self.capsys = folder, monkeypatch, capsys

    def path(self, name):
        (self.folder / name).parent.mkdir(exist_ok=True)
        return self.folder / name

    def noise(self, precision, largest=0, rms=0):
        found = {"precision": precision, "outputs": {"y": {"largest": largest, "rms": rms}}}
        self.path(f"{NOISE}/{NOISE_FILE}").write_text(json.dumps(found))

    def __call__(self, got=None, want=None, **options):
        """Returns the exit code."""
        for name, tensors in (("infer/outputs.npz", got), ("export/reference.npz", want)):
            if tensors is not None:
                np.savez(
                    self.path(name), **tensors if isinstance(tensors, dict) else {"y": tensors}
                )
        given = dict.fromkeys([*OPTIONAL, "rtol", "atol"]) | {"stage": "infer", "checks": []}
        self.monkeypatch.setattr(sys, "argv", ["judge", json.dumps(given | options)])
        self.path("metrics.json").write_text("{}")
        code = 0
        try:
            judge.main()
        except SystemExit as end:
            code = end.code
        self.log = "".join(self.capsys.readouterr())
        self.metrics = json.loads(self.path("metrics.json").read_text())
        return code


@pytest.fixture
def judged(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MATRIX_IN", str(tmp_path))
    monkeypatch.setenv("MATRIX_METRICS", str(tmp_path / "metrics.json"))
    monkeypatch.setenv("MATRIX_NEEDS", "export infer")
    monkeypatch.setattr(sys, "path", [*sys.path])
    return Judge(tmp_path, monkeypatch, capsys)


def test_outputs_within_the_tolerance_pass_and_record_their_error(judged):
    assert judged([1.0, 2.001, np.nan, np.inf], [1.0, 2.0, np.nan, np.inf]) == 0
    assert judged.metrics["max_error"] == pytest.approx(0.001)


@pytest.mark.parametrize(
    ("got", "want", "reason"),
    [
        ([1.0, 2.1], [1.0, 2.0], "differs from the reference by 1.00e-01"),
        ([1.0, np.nan], [1.0, 2.0], "NaN"),
        ([1.0, 2.0], [1.0, np.nan], "NaN"),
        ([1.0, -np.inf], [1.0, np.inf], "infinities"),
        ([[1.0, 1.0]], [1.0, 1.0], "has shape (1, 2)"),
        (np.uint8([0]), np.uint8([255]), "by 2.55e+02"),
        (1.0, 2.0, "by 1.00e+00"),
        ([True], [False], "differs"),
        (["cat"], ["dog"], "other text"),
        (["cat"], [1.0], "other text"),
        ({"a": [1.0]}, {"a": [1.0], "b": [2.0]}, "1 outputs, but the reference has 2"),
        (np.array([{}], object), [1.0], "cannot be read"),
    ],
)
def test_a_wrong_output_is_a_mismatch_that_says_why(judged, got, want, reason):
    assert judged(got, want) == MISMATCH_EXIT
    assert reason in judged.log


def test_each_output_is_listed_and_the_metrics_are_the_worst(judged):
    want = {"a": [[3.0, 4.0], [1.0, 0.0]], "b": [10.0]}
    assert judged({"b:0": [15.0], "a:0": [[4.0, 3.0], [1.0, 0.0]]}, want) == MISMATCH_EXIT
    figures = {
        "max_error": 5,
        "max_relative_error": 0.5,
        "share": 1,
        "cosine": 25 / 26,
        "top1": 0.5,
    }
    assert judged.metrics == pytest.approx(figures | {"rtol": 1e-3, "atol": 1e-4, "outputs": 2})
    assert "a: max error 1, relative 0.333, 50% beyond tolerance, cosine 0.961538" in judged.log
    assert "b: max error 5" in judged.log


def test_rounding_is_no_mismatch_but_a_fault_of_its_size_in_float32_is(judged):
    judged.noise("float16", largest=2e-2, rms=1e-3)
    assert judged(SIGNAL + 4.7e-4, SIGNAL) == 0
    assert judged(SIGNAL + 4.7e-4, SIGNAL, atol=1e-5) == MISMATCH_EXIT
    assert judged(SIGNAL + 4.7e-4, SIGNAL, rtol=1e-5) == MISMATCH_EXIT
    judged.noise("float32", largest=2e-5, rms=4e-7)
    assert judged(SIGNAL + 4.7e-4, SIGNAL) == MISMATCH_EXIT


def test_a_wide_noise_floor_excuses_a_few_values_and_never_all(judged):
    judged.noise("int8", largest=3, rms=0.07)
    flipped = SIGNAL.copy()
    flipped[0, 0] += 1
    assert judged(flipped, SIGNAL) == 0
    assert judged(SIGNAL * 0, SIGNAL) == MISMATCH_EXIT
    assert "rms error" in judged.log
    assert judged(np.int64([3, 4]), np.int64([3, 5])) == MISMATCH_EXIT


def test_only_a_reference_from_before_quantisation_gets_room_for_it(judged):
    judged.noise("int8")
    assert judged(SIGNAL + 0.02, SIGNAL) == 0
    assert judged(SIGNAL + 0.02, SIGNAL, is_same_model=True) == MISMATCH_EXIT


def test_one_outputs_wider_tolerance_does_not_excuse_another(judged):
    judged.path(f"infer/{QUANTISATION}").write_text('{"a:0": 0.1}')
    assert judged({"a:0": [1.1], "b:0": [1.1]}, {"a": [1.0], "b": [1.0]}) == MISMATCH_EXIT
    assert "output b differs" in judged.log


def test_a_check_takes_the_place_of_the_tolerance_where_it_means_something(judged):
    cosine, top1 = [["cosine", ">=", 0.999]], [["top1", ">=", 1]]
    assert judged(SIGNAL * 2, SIGNAL, checks=cosine) == 0
    assert judged(SIGNAL + 1, SIGNAL, checks=cosine) == MISMATCH_EXIT
    assert "which fails cosine>=0.999" in judged.log
    assert judged([1.0, np.nan], [1.0, 2.0], checks=cosine) == MISMATCH_EXIT
    assert judged([1.0], [2.0], checks=top1) == MISMATCH_EXIT


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("return got['y'] > want['y']", 0),
        ("assert got['y'][0] == 2", 0),
        ("return False", MISMATCH_EXIT),
        ("assert got['y'][0] == 1, 'too large'", MISMATCH_EXIT),
        ("return got['typo']", SKIP_EXIT),
        ("return 0.2", SKIP_EXIT),
    ],
)
def test_the_users_function_decides_and_its_own_fault_blames_no_release(judged, body, code):
    (file := judged.path("mine.py")).write_text(f"def fits(got, want): {body}")
    assert judged([2.0], [1.0], file=str(file), function="fits") == code


@pytest.mark.parametrize("want", [[[1.0, 2.0], [3.0, 9.0]], [1.0, 2.0, 3.0, 9.0]])
def test_every_batch_is_judged_against_a_reference_that_holds_them_all(judged, want):
    np.savez(judged.path("infer/outputs.2.npz"), y=[3.0, 4.0])
    assert judged([1.0, 2.0], want) == MISMATCH_EXIT
    assert (judged.metrics["batches"], judged.metrics["share"]) == (2, 0.25)


def test_outputs_stand_in_for_a_reference_only_on_the_same_inputs(judged, monkeypatch):
    assert judged([3.0]) == 0
    assert "compared with nothing" in judged.log
    np.savez(judged.path(f"{BASELINE}/outputs.npz"), y=[1.0])
    np.savez(judged.path("export/inputs.npz"), x=SIGNAL)
    monkeypatch.setenv("MATRIX_NEEDS", "convert export infer")
    for inputs, code in ((SIGNAL.T.astype(np.float16), MISMATCH_EXIT), (SIGNAL * 2, 0)):
        np.savez(judged.path("convert/inputs.npz"), x=inputs)
        assert judged([3.0], source="export") == code


def test_an_answer_gives_each_output_its_verdict_against_the_other_cell(judged):
    np.savez(judged.path(f"{BASELINE}/outputs.npz"), a=[1.0], b=[1.0], c=[1.0])
    assert judged({"a": [1.0], "b": [1.00001], "c": [2.0]}, [7.0], answer=True) == 0
    answer = json.loads(judged.log.partition(ANSWER)[2])
    assert [output["verdict"] for output in answer] == ["identical", "close", "different"]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_nudge_moves_by_one_unit_and_leaves_round_numbers(dtype):
    values = np.array([0.3, -1.7, 0, 2, 0.5, np.finfo(dtype).min], dtype)
    moved = model.nudged(values, np.random.RandomState(0), is_coarse=False)
    assert (abs(moved[:2] - values[:2]) == abs(np.spacing(values[:2]))).all()
    assert (moved[2:] == values[2:]).all()
