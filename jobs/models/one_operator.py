"""An ONNX model of one operator, chosen by the variable OPERATOR."""

import os

import onnx.parser

WINDOW = "kernel_shape = [3, 3], strides = [1, 1], pads = [1, 1, 1, 1]"
ATTRIBUTES = {
    "AveragePool": f"<{WINDOW}>",
    "LpPool": f"<p = 3, {WINDOW}>",
    "MaxPool": f"<{WINDOW}>",
}
"""Any other operator must need no attribute, and keep the shape of its one input."""


def build():
    operator = os.environ["OPERATOR"]
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 18]>
        one (float[1, 2, 8, 8] x) => (float[1, 2, 8, 8] y) {{
            y = {operator} {ATTRIBUTES.get(operator, "")} (x)
        }}
    """)
