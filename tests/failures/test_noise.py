"""What in an error's text is noise, and what tells faults apart."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matrix.failures.noise import without_noise

SAME = [
    ("cannot load {}/x.so", "/c/envs/3fa9c1d2/lib/python3.10", "/home/me/.venv/lib/python3.11"),
    ("cannot open '{}'", "/tmp/tmpab12_d3x/m.onnx", "/var/tmp/tmpzzzzzzzz/m.onnx"),
    ("cannot open {}", "/tmp/export_k3j2h1ab", "/tmp/export_zzq_rstu"),
    ("cannot open {}", "tmpab12cd3x.onnx", "tmpqwertyui.onnx"),
    ("in {}: no", "build/a/x.cc:10:3", "src/x.cc:212:41"),
    ("{}: bad", "m.cpython-310-x86_64-linux-gnu.so", "m.abi3.so"),
    ("<Foo object at {}>", "0x7f3a2c001d30", "0x1c3e2a0"),
    ("worker (pid {}) died", "7", "4190321"),
    ("cannot reach {}", "127.0.0.1:4312", "localhost:55001"),
    ("{} lost", "2024-06-01 10:00:01.123", "2026-12-25T23:59:59Z"),
    ("[{}] lost", "10:00:01", "23:59:59.5"),
    ("lost at {}", "1718000000", "1798000123"),
    ("gave up after {}", "12ms", "1m30.5s"),
    ("cannot allocate {}", "512 bytes", "17179869184 bytes"),
    ("Expecting value: {}", "line 1 column 2 (char 1)", "line 30 column 12 (char 811)"),
    ("job {}", "123e4567-e89b-12d3-a456-426614174000", "00000000-aaaa-4bbb-8ccc-dddddddddddd"),
    ("bad commit {}", "3fa9c1d", "1234567"),
    ("no gradient for {}", "keras_tensor", "keras_tensor_17"),
    ("Node ({}) is invalid", "Resize__7", "Resize__112"),
    ("node {}/MatMul", "sequential/dense", "sequential_2/dense_1"),
    ("operand {} does not dominate", "%42", "%7"),
    ("onnx {} cannot do this", "1.16.0", "1.18.0.dev20250101"),
    ("onnx {} cannot do this", "1.16", "1.17.0rc1"),
    ("differs by {}", "1.20e-03", "inf"),
    ("differs by {}", "0.5", "-1e-05"),
    ("got {}", "[1.  2.5 nan]", "[ 3.25 -4.    1.  ]"),
    ("got {}", "np.float32(0.25)", "0.5"),
    ("{} outputs are NaN", "8 of 16", "11 of 16"),
    ("Mismatched elements: {}", "3 / 10 (30%)", "1 / 8 (12.5%)"),
    ("diverged at iteration {}", "3", "1200"),
    ("failed after {} attempts", "2", "5"),
    ("module 'a' has no attribute 'b'{}", "", ". Did you mean: 'c'?"),
    ("ImportError: cannot import name 'a' from 'b' ({})", "/x/b.py", "unknown location"),
]
DIFFERENT = [
    ("expected {}", "float32", "float64"),
    ("no kernel for {}", "conv2d", "conv3d"),
    ("no kernel for {}", "conv_2d", "conv_3d"),
    ("no kernel for {}", "sm_80", "sm_90"),
    ("error code {}", "3", "7"),
    ("error code {}", "0x80004005", "0xc0000005"),
    ("KeyError: {}", "1", "2"),
    ("Unsupported model IR version: {}", "10", "11"),
    ("opset {} is not supported", "13", "17"),
    ("has shape {}", "(1, 3)", "(3, 1)"),
    ("has shape {}", "[1, 3]", "[3, 1]"),
    ("has no attribute '{}'", "layer_1", "layer_2"),
    ("No such file: '/data/{}'", "a.onnx", "b.onnx"),
    ("node model/dense/{}", "MatMul", "BiasAdd"),
    ("cannot convert {}", "tensor<4xf32>", "tensor<4xf16>"),
    ("no {}", "float8_e4m3fn", "float4_e2m1fn"),
]


@pytest.mark.parametrize(("text", "one", "other"), SAME)
def test_noise_makes_no_difference(text, one, other):
    assert without_noise(text.format(one)) == without_noise(text.format(other))


@pytest.mark.parametrize(("text", "one", "other"), DIFFERENT)
def test_what_names_the_fault_is_kept(text, one, other):
    assert without_noise(text.format(one)) != without_noise(text.format(other))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    folder=st.text("abc019_.-/", max_size=30).map("/env{}/lib".format),
    address=st.integers(2**20, 2**48),
    count=st.integers(0, 10**10),
    size=st.floats(allow_nan=False, allow_infinity=False),
    uuid=st.uuids(),
)
def test_any_noise_in_an_error_leaves_the_same_line(folder, address, count, size, uuid):
    error = (
        f"{folder}/run.cc:{count}: pid {count} found dense_{count} at {address:#x}"
        f" off by {size} in job {uuid}"
    )
    assert without_noise(error) == "run.cc: pid <n> found dense at <address> off by <n> in job <id>"
