"""One normal cell of NASNetMobile, at the size of the network's first, with seeded weights.

Like Keras's `AveragePooling2D(padding="same")`, its pools leave the padding out of the average.
"""

import numpy as np
import onnx.numpy_helper
import onnx.parser

CELL = """
<ir_version: 8, opset_import: ["" : 17]>
cell (float[1, 11, 56, 56] x) => (float[1, 33, 56, 56] y) {
    active = Relu(x)
    spread = Conv <group = 11, kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (active, depthwise)
    mixed = Conv <kernel_shape = [1, 1]> (spread, pointwise)
    pooled = AveragePool <
        kernel_shape = [3, 3], strides = [1, 1], pads = [1, 1, 1, 1], count_include_pad = 0
    > (x)
    left = Add(mixed, x)
    right = Add(pooled, x)
    y = Concat <axis = 1> (x, left, right)
}
"""
WEIGHTS = {"depthwise": (11, 1, 3, 3), "pointwise": (11, 11, 1, 1)}


def build():
    model = onnx.parser.parse_model(CELL)
    random = np.random.RandomState(0)
    for name, shape in WEIGHTS.items():
        weight = random.normal(0, 0.3, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model
