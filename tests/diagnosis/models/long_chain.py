"""Chains of 200 cheap nodes, with one in the middle that some release gets slow or wrong."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

SHAPE = [1, 4, 64, 64]
WEIGHTS = {
    "half": np.float32(0.5),
    "gain": np.float32(2.1),
    "pads": np.int64([0, 0, 1, 1, 0, 0, 1, 1]),
    "wide": np.random.RandomState(0).uniform(-1, 1, [64, 4, 64, 64]).astype(np.float16),
    "repeats": np.int64([64, 1, 1, 1]),
    "first": np.int64([0]),
    "second": np.int64([1]),
}
MAX = [
    ("Cast", [], {"to": TensorProto.FLOAT16}),
    ("Tile", ["repeats"], {}),
    ("Max", ["wide"], {}),
    ("Slice", ["first", "second"], {}),
    ("Cast", [], {"to": TensorProto.FLOAT}),
]
POOL = [("AveragePool", [], {"kernel_shape": [2, 1], "pads": [0, 0, 1, 0], "count_include_pad": 1})]
PAD = [("Pad", ["pads"], {}), ("AveragePool", [], {"kernel_shape": [3, 3], "pads": [0, 0, 0, 0]})]
PLAIN = [("Mul", ["gain"], {}), ("Sub", ["half"], {}), ("Neg", [], {}), ("Mul", ["half"], {})]


def chain(middle, *, named=True):
    steps = [*(PLAIN * 30), *middle, *(PLAIN * 20)][:200]
    nodes = [
        helper.make_node(
            operator,
            [f"t{at}", *weights],
            [f"t{at + 1}"],
            name=f"{operator.lower()}_{at}" * named,
            **attributes,
        )
        for at, (operator, weights, attributes) in enumerate(steps)
    ]
    used = {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        "chain",
        [helper.make_tensor_value_info("t0", TensorProto.FLOAT, SHAPE)],
        [helper.make_tensor_value_info("t200", TensorProto.FLOAT, SHAPE)],
        [numpy_helper.from_array(np.asarray(x), n) for n, x in WEIGHTS.items() if n in used],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
