"""Simplify the nearest `model.onnx` with onnxsim."""

from matrix_step import Package, Step, need, output, record, timed

STEP = Step(packages=[Package(["onnxsim"]), Package(["onnxruntime"])], options={})


def main():
    import onnx
    import onnxsim

    with timed("compile_seconds"):
        model, _ = onnxsim.simplify(onnx.load(str(need("model.onnx"))))
    onnx.save(model, str(output("model.onnx")))
    record(nodes=len(model.graph.node), size_bytes=model.ByteSize())
