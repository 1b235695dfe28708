"""An ONNX model of 400 nodes in branching blocks, with one AveragePool that a release gets wrong.

The variable FAULT chooses the pool, and BLOCK the block that holds it.
"""

import os

import numpy as np
from onnx import TensorProto, helper, numpy_helper

NODES, CHANNELS, SIDE = 400, 11, 56
WINDOW = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}
FAULTS = {
    "end-padding": (19, {"kernel_shape": [2, 1], "pads": [0, 0, 1, 0], "count_include_pad": 1}),
    "vulkan": (17, {**WINDOW, "strides": [1, 1], "count_include_pad": 0}),
}


def build():
    opset, faulty = FAULTS[os.environ.get("FAULT", "end-padding")]
    random, nodes, weights = np.random.RandomState(0), [], []

    def node(kind, *inputs, **attributes):
        name = f"secret_{kind.lower()}{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def weight(*shape):
        values = random.normal(0, 0.2, shape).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"secret_weight{len(weights)}"))
        return weights[-1].name

    def block(x, is_faulty):
        left = node("Relu", node("Conv", x, weight(CHANNELS, CHANNELS, 1, 1), weight(CHANNELS)))
        middle = node("Tanh", node("Mul", x, weight(1, CHANNELS, 1, 1)))
        middle = node("Reshape", middle, node("Shape", x))
        right = node("AveragePool", left, **faulty) if is_faulty else node("Sigmoid", left)
        merged = node("Mul", node("Add", middle, right), weight(1, CHANNELS, 1, 1))
        return node("Add", x, merged)

    x, heads = "secret_image", []
    for number in range(NODES // 10 - 1):
        x = block(x, number == int(os.environ.get("BLOCK", 23)))
        heads += [x] * (number % 16 == 9)
    while len(nodes) < NODES:
        x = node("Add", x, weight(1, CHANNELS, 1, 1))

    def declared(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, CHANNELS, SIDE, SIDE])

    outputs = [declared(name) for name in (*heads, x)]
    graph = helper.make_graph(nodes, "secret_net", [declared("secret_image")], outputs, weights)
    graph.doc_string = "secret recipe"
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    helper.set_model_props(model, {"owner": "secret team"})
    return model
