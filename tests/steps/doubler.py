"""An int8 TFLite model that adds its input to itself, built without TensorFlow."""

import flatbuffers
from ai_edge_litert import schema_py_generated as schema


def tensor(name, scale, zero_point):
    made = schema.TensorT()
    made.name, made.type, made.shape = name, schema.TensorType.INT8, [1, 4]
    made.quantization = schema.QuantizationParametersT()
    made.quantization.scale, made.quantization.zeroPoint = [scale], [zero_point]
    return made


def build():
    code = schema.OperatorCodeT()
    code.builtinCode, code.version = schema.BuiltinOperator.ADD, 2
    add = schema.OperatorT()
    add.inputs, add.outputs = [0, 0], [1]
    add.builtinOptionsType = schema.BuiltinOptions.AddOptions
    add.builtinOptions = schema.AddOptionsT()
    graph = schema.SubGraphT()
    graph.tensors = [tensor("x", 0.01, 5), tensor("twice", 0.02, -7)]
    graph.inputs, graph.outputs, graph.operators = [0], [1], [add]
    model = schema.ModelT()
    model.version, model.buffers = 3, [schema.BufferT()]
    model.operatorCodes, model.subgraphs = [code], [graph]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return builder.Output()
