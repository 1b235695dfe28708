"""Run the nearest `model.onnx` on OpenVINO's CPU device, and write its outputs to be judged."""

import os
import statistics
import timeit

from matrix_step import Option, Package, Step, need, options, output, record, timed

STEP = Step(
    packages=[Package(["openvino"])],
    # Left alone, OpenVINO computes in bfloat16 on a processor that has it.
    options={"precision": Option(str, "f32", choices=["f32", "f16", "bf16"])},
)


def main():
    import numpy as np
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": options().precision,
        "INFERENCE_NUM_THREADS": int(os.environ["OMP_NUM_THREADS"]),
    }
    with timed("compile_seconds"):
        model = openvino.Core().compile_model(str(need("model.onnx")), "CPU", settings)
    first = need("inputs.npz")
    for batch in first.parent.glob("inputs*.npz"):
        results = model(dict(np.load(batch)))
        outputs = {port.get_any_name(): results[port] for port in model.outputs}
        np.savez(output(batch.name.replace("inputs", "outputs")), **outputs)
    feed = dict(np.load(first))
    times = timeit.repeat(lambda: model(feed), number=1, repeat=20)
    record(latency_ms=1000 * statistics.median(times))
