"""Writes `net.onnx`, which has a name or a weight in every kind of place."""

import numpy as np
import onnx
import onnx.parser

model = onnx.parser.parse_model("""
<ir_version: 8, opset_import: ["" : 18, "secret_lab" : 1, "secret_unused" : 1],
 producer_name: "secret_tool">
secret_net (float[secret_batch, 4] secret_x) => (float[secret_batch, 4] secret_y) {
    secret_a = Mul(secret_x, secret_w)
    secret_sum = ReduceSum <keepdims = 0> (secret_a)
    secret_flag = Less(secret_sum, secret_limit)
    secret_b = If (secret_flag) <
        then_branch = secret_then () => (float[secret_batch, 4] secret_t) {
            secret_k = Constant <value = float[4] {7.125, 7.25, 7.375, 7.5}> ()
            secret_u = Mul(secret_k, secret_w)
            secret_t = secret_lab.secret_function <secret_slope = 0.5> (secret_a, secret_u)
        },
        else_branch = secret_else () => (float[secret_batch, 4] secret_e) {
            secret_c = Constant <value_floats = [9.125, 9.25, 9.375, 9.5]> ()
            secret_e = Add(secret_a, secret_c)
        }
    >
    secret_y = Relu(secret_b)
}
<domain: "secret_lab", opset_import: ["" : 18]>
secret_function <secret_slope> (secret_p, secret_q) => (secret_r) {
    secret_d = Sub(secret_p, secret_q)
    secret_r = LeakyRelu <alpha: float = @secret_slope> (secret_d)
}
""")
for name, value in {"secret_w": [3.125, 3.25, 3.375, 3.5], "secret_limit": 99}.items():
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
for node in model.graph.node:
    node.name = node.doc_string = f"secret {node.op_type}"
onnx.helper.set_model_props(model, {"secret": "secret"})
onnx.save(model, "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
