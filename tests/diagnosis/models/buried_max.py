"""Writes `net.onnx`: 200 nodes, nearly all of them cheap, with one Max of large float16 tensors."""

from onnx import TensorProto, helper, save


def build():
    nodes = []

    def node(kind, *inputs, **attributes):
        name = f"{kind.lower()}_{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    x = "x"
    while len(nodes) < 200:
        x = node(("Tanh", "Sin", "Neg")[len(nodes) % 3], x)
        if len(nodes) == 120:
            node("Max", "a", "b")
    inputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT16, [1000, 1000]) for n in "ab"]
    inputs.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 64]))
    outputs = [
        helper.make_tensor_value_info(x, TensorProto.FLOAT, [1, 64]),
        helper.make_tensor_value_info("max_120_out", TensorProto.FLOAT16, [1000, 1000]),
    ]
    graph = helper.make_graph(nodes, "net", inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


save(build(), "net.onnx")
