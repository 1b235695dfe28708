"""The compiler's lines are those that google-coral/edgetpu's issues quote."""

from matrix.failures.judge import fault_of
from matrix.failures.status import Status

BANNER = "Edge TPU Compiler version 16.0.384591198\n"
REFUSED = (
    "Compilation failed: Model failed in Tflite interpreter. "
    "Please ensure model can be loaded/run in Tflite interpreter.\n"
)
DYNAMIC = (
    "ERROR: Attempting to use a delegate that only supports static-sized tensors with a graph "
    f"that has dynamic-sized tensors.\n{REFUSED}"
)
CUSTOM = (
    "ERROR: Encountered unresolved custom op: Atan.\n"
    f"ERROR: Node number 1 (Atan) failed to prepare.\n\n{REFUSED}"
)
LARGE = (
    "ERROR: Restored original execution plan after delegate application failure.\n"
    "Compilation failed: Compilation failed due to large activation tensors in model.\n"
)


def one_try(reason):
    return (
        f"Started a compilation timeout timer of 180 seconds.\n{reason}"
        "Compilation child process completed within timeout period.\nCompilation failed! \n"
    )


def fault(log):
    return fault_of(Status.FAIL, log, exit_code=1, signal=None)


def test_each_reason_has_a_signature_of_its_own():
    reasons = [DYNAMIC, CUSTOM, CUSTOM.replace("Atan", "Erf"), LARGE, ""]
    faults = [fault(BANNER + one_try(reason)) for reason in reasons]
    assert len({found.signature for found in faults}) == len(reasons)
    assert faults[0].message == DYNAMIC.strip()
    assert faults[-1].message == "Compilation failed!"


def test_a_reason_keeps_its_signature_in_a_search_a_smaller_model_and_a_users_script():
    search = (
        f"{BANNER}Searching for valid delegate with step 10\nTry to compile segment with 32 ops\n"
        f"{one_try(LARGE)}Try to compile segment with 22 ops\nIntermediate tensors: Reshape_5\n"
        f"{one_try('')}"
    )
    relayed = (
        f"{BANNER}{one_try(LARGE)}Traceback (most recent call last):\n"
        '  File "export.py", line 3, in <module>\n'
        "subprocess.CalledProcessError: Command 'edgetpu_compiler' returned non-zero exit status 1."
    )
    logs = (BANNER + one_try(LARGE), search, relayed)
    assert {fault(log).signature for log in logs} == {LARGE.splitlines()[1].rstrip(".")}
    nodes = (f"ERROR: Node number {n} (PAD) failed to prepare.\n{REFUSED}" for n in (1, 40))
    assert len({fault(BANNER + one_try(reason)).signature for reason in nodes}) == 1
