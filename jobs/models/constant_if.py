"""A small network behind an `If` whose condition is a constant, which a simplifier folds away."""

import onnx.parser


def build():
    return onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 15]>
        scaled (float[2, 3] x) => (float[2, 2] y)
        <bool large = {0}, float[3, 2] weights = {0.3, -1.1, 0.7, 0.2, -0.9, 1.3}> {
            factor = If(large) <
                then_branch = high () => (float[1] ten) {
                    ten = Constant <value = float[1] {10.0}> ()
                },
                else_branch = low () => (float[1] two) {
                    two = Constant <value = float[1] {2.0}> ()
                }
            >
            larger = Mul(x, factor)
            logits = MatMul(larger, weights)
            y = Softmax(logits)
        }
    """)
