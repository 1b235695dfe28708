"""Writes `net.tflite`: 40 int8 operators on tensors of 64 by 32, one of them a TANH."""

from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

KINDS = (schema.BuiltinOperator.ADD, schema.BuiltinOperator.RELU, schema.BuiltinOperator.TANH)
random, tensors, buffers, operators = np.random.RandomState(0), [], [schema.BufferT()], []


def made(kind, **fields):
    vars(value := kind()).update(fields)
    return value


def tensor(shape=(64, 32), *, is_weight=False):
    if is_weight:
        buffers.append(made(schema.BufferT, data=random.randint(0, 9, shape, np.uint8).ravel()))
    scales = made(schema.QuantizationParametersT, scale=[1 / 128], zeroPoint=[0])
    fields = {"name": f"secret{len(tensors)}", "shape": shape, "type": schema.TensorType.INT8}
    buffer = is_weight * (len(buffers) - 1)
    tensors.append(made(schema.TensorT, **fields, quantization=scales, buffer=buffer))
    return len(tensors) - 1


x = tensor()
for number in range(40):
    kind = 2 if number == 27 else number % 2
    operator = made(schema.OperatorT, opcodeIndex=kind, inputs=[x])
    if not kind:
        operator.inputs.append(tensor([32], is_weight=True))
        operator.builtinOptionsType = schema.BuiltinOptions.AddOptions
        operator.builtinOptions = schema.AddOptionsT()
    operator.outputs = [x := tensor()]
    operators.append(operator)
ends = {"inputs": [made(schema.TensorMapT, name="secret_in")]}
ends["outputs"] = [made(schema.TensorMapT, name="secret_out", tensorIndex=x)]
model = made(
    schema.ModelT,
    version=3,
    buffers=buffers,
    operatorCodes=[
        made(schema.OperatorCodeT, builtinCode=k, deprecatedBuiltinCode=k) for k in KINDS
    ],
    subgraphs=[
        made(schema.SubGraphT, tensors=tensors, inputs=[0], outputs=[x], operators=operators)
    ],
    signatureDefs=[made(schema.SignatureDefT, signatureKey="secret_key", **ends)],
)
builder = flatbuffers.Builder()
builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
Path("net.tflite").write_bytes(builder.Output())
