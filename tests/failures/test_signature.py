"""Signatures of logs as the tools under test write them, and the bounds on any log."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matrix.failures.judge import MAX_MESSAGE, MAX_SIGNATURE, Fault, fault_of
from matrix.failures.status import Status

TRACEBACK = (
    'Traceback (most recent call last):\n  File "/w/check.py", line 3, in <module>\n    f()\n'
)
KERAS = """ValueError: in user code:

    File "/e/keras/engine/training.py", line 2169, in predict_function  *
        return step_function(self, iterator)

    ValueError: Exception encountered when calling layer "dense_3" (type Dense).

    Dimensions must be equal

    Call arguments received by layer "dense_3" (type Dense):
      inputs=tf.Tensor(shape=(1, 3), dtype=float32)
"""
GRAPH = """tensorflow.python.framework.errors_impl.InvalidArgumentError: Graph execution error:

Detected at node 'model/gather' defined at (most recent call last):
    File "/w/check.py", line 9, in <module>
      model.predict(x)
Node: 'model/gather'
indices are out of range
\t [[{{node model/gather}}]] [Op:__inference_predict_function_212]
"""
TVM = """tvm._ffi.base.TVMError: Traceback (most recent call last):
  1: tvm::relax::Normalize(tvm::RelayExpr const&)
        at /src/block_builder.cc:12
  File "/src/op.cc", line 88
TVMError: Pool expects four dimensions
"""
MLIR = """pool.mlir:4:10: error: failed to legalize operation 'vector.broadcast'
    %0 = torch.operator "onnx.AveragePool"(%arg0)
         ^
pool.mlir:4:10: note: see current operation: %55 = "vector.broadcast"(%54)
pool.mlir:4:10: error: failed to run translation of source executable
"""


def failure(log, exit_code=1):
    return fault_of(Status.FAIL, log, exit_code=exit_code, signal=None)


@pytest.mark.parametrize(
    ("log", "signature"),
    [
        (TRACEBACK + KERAS, "ValueError: Dimensions must be equal"),
        (TRACEBACK + GRAPH, "InvalidArgumentError: indices are out of range"),
        (TRACEBACK + TVM, "TVMError: Pool expects four dimensions"),
        (TRACEBACK + "AssertionError: \nArrays differ\n", "AssertionError: Arrays differ"),
        (TRACEBACK + "OSError: load failed\nno disk\n", "OSError: load failed no disk"),
        (TRACEBACK + "OSError: no disk\n\n" + "Try this.\n" * 30, "OSError: no disk"),
        (TRACEBACK + "OSError: no disk\nSee https://example.org/a\n", "OSError: no disk"),
        (TRACEBACK + "OSError: no disk\ncleaning up\n", "OSError: no disk"),
        (TRACEBACK + "OSError: no disk\nerror: no model\n", "error: no model"),
        (" 40%|##  | 2/5" + TRACEBACK + "OSError: no disk\n", "OSError: no disk"),
        (TRACEBACK + "\x1b[1;35mOSError\x1b[0m: \x1b[35mno disk\x1b[0m\r\n", "OSError: no disk"),
        (MLIR, "error: failed to legalize operation 'vector.broadcast'"),
        (
            MLIR + "error: iree-compile exited with 1\n",
            "error: failed to legalize operation 'vector.broadcast'",
        ),
        ("Nuitka: Starting.\nFATAL: Error, no 'patchelf'.\n", "FATAL: Error, no 'patchelf'"),
        ("Internal compiler error. Aborting!\n", "Internal compiler error. Aborting!"),
        ("ERROR: no device\nshutting down\n", "ERROR: no device"),
        ("wrong answer\nWARNING:absl:bye\n/a/b.py:3: UserWarning: old\n  f()\n", "wrong answer"),
        ("run.sh: line 3:  412 Segmentation fault      (core dumped) tool a\n", "SIGSEGV"),
        ("", "exit code 1"),
    ],
)
def test_the_decisive_error_is_found_in_what_tools_print(log, signature):
    assert failure(log).signature == signature


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (
            "F0000 00:00:1718.52  412 shape.cc:45] Check failed: d < dims()",
            "Check failed: d < dims()",
        ),
        ("2024-06-01 10:00:00.1: F tensorflow/a.cc:4] no such device", "no such device"),
        ("LLVM ERROR: Cannot select\nStack dump:\n0. Program", "LLVM ERROR: Cannot select"),
        ("free(): invalid pointer\nFatal Python error: Aborted", "free(): invalid pointer"),
    ],
)
def test_an_abort_is_named_by_its_last_words(log, words):
    assert fault_of(Status.CRASH, log, exit_code=None, signal=6).signature == f"SIGABRT: {words}"


def test_a_silent_crash_is_its_signal_whatever_came_before():
    log = "Check failed: harmless\nworking\n"
    assert fault_of(Status.CRASH, log, exit_code=None, signal=11).signature == "SIGSEGV"


@pytest.mark.parametrize("status", [Status.TIMEOUT, Status.OOM])
def test_a_limit_has_one_signature_whatever_was_printed(status):
    faults = {fault_of(status, log, exit_code=None, signal=9) for log in ("", TRACEBACK + KERAS)}
    assert len(faults) == 1


def test_a_mismatch_keeps_its_size_in_the_message_only():
    line = "mismatch: output y differs from the reference by 1.20e-03"
    assert fault_of(Status.MISMATCH, f"{line}\nbye\n", exit_code=121, signal=None) == Fault(
        "mismatch: output y differs from the reference by <n>", line
    )


def test_a_log_match_is_the_fault_only_of_a_command_that_exited_zero():
    log = "start\n2024-06-01 10:00:00 WARNING optimizer gave up on Conv__3\nno disk\n"
    zero, one = (
        fault_of(Status.FAIL, log, exit_code=code, signal=None, fail_if_log="gave up.*$")
        for code in (0, 1)
    )
    assert zero == Fault("WARNING optimizer gave up on Conv", log.splitlines()[1])
    assert one.signature == "no disk"


def test_exit_codes_tell_apart_programs_that_print_the_same():
    assert failure("checking\n", 3).signature != failure("checking\n", 7).signature


def test_silent_children_differ_by_what_their_parent_says():
    one, other = (failure(f"loading\nerror: {tool} exited with 1\n") for tool in ("cc", "ld"))
    assert one.signature != other.signature


def test_long_errors_that_differ_only_late_still_differ():
    one, other = (failure(f"{TRACEBACK}OSError: {'word ' * 900}{end}") for end in "ab")
    assert one.signature != other.signature
    assert len(one.signature) == MAX_SIGNATURE


@pytest.mark.parametrize(
    "unit",
    ["a", "1", "/a", "a/", " a", "[1", "_1", "1.", "(", "a.cc:1 ", "\x1b[", "= ", "x\n", KERAS],
)
def test_a_huge_log_takes_little_time(unit):
    log = f"{TRACEBACK}OSError: {unit * (32_000_000 // len(unit))}"
    start = time.process_time()
    failure(log)
    assert time.process_time() - start < 10


PIECES = [*(TRACEBACK + KERAS + GRAPH + TVM + MLIR).splitlines(), "E   x", "=== FAILURES ==="]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    lines=st.lists(st.sampled_from(PIECES) | st.text(), max_size=20),
    status=st.sampled_from([Status.FAIL, Status.CRASH, Status.MISMATCH, Status.SKIP]),
    signal=st.sampled_from([None, None, 6, 11, 40]),
)
def test_any_log_gives_one_bounded_line_and_a_message(lines, status, signal):
    fault = fault_of(status, "\n".join(lines), exit_code=1, signal=signal)
    assert 0 < len(fault.signature) <= MAX_SIGNATURE
    assert fault.signature.isprintable()
    assert 0 < len(fault.message) <= MAX_MESSAGE
