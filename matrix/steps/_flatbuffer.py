"""Reads a .tflite file's operators, inputs and outputs, without the tool that is under test.

The numbers of fields and enumerations are those of TFLite's schema.fbs, which only ever appends.
"""

import struct
from pathlib import Path
from typing import Any, Dict, List, NamedTuple

from ._step import fail, record

_OPERATORS = """
ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D
LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6
RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM
EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND
TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN
EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM ARG_MAX
MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV
SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT
REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV
REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU
SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU
REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL
PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS
HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE
READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM
MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX
UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT
"""
_TYPES = """
float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64
resource variant uint32 uint16
"""


class Port(NamedTuple):
    """An input or output of a model."""

    name: str
    """As the model's signature has it, if there is one: the tensor's own name says little."""
    tensor: int
    dtype: str
    shape: List[int]
    """With -1 for an open dimension."""
    scale: float
    """0 unless the tensor is quantised."""
    zero_point: int


class Model(NamedTuple):
    """A TFLite model's inputs, outputs and operators."""

    inputs: List[Port]
    outputs: List[Port]
    versions: Dict[str, int]
    """The highest version of each operator."""
    quantised: bool


class _Table:
    """A table of a FlatBuffer, whose fields are read by their numbers."""

    def __init__(self, data: bytes, position: int) -> None:
        self._data, self._position = data, position

    def number(self, field: int, code: str, default: int = 0) -> int:
        """A scalar field. `code` is its format for `struct`."""
        at = self._field(field)
        return int(self._read(code, at)) if at else default

    def numbers(self, field: int, code: str) -> List[Any]:
        return [self._read(code, at) for at in self._items(field, struct.calcsize(code))]

    def text(self, field: int) -> str:
        """A string field."""
        return bytes(self.numbers(field, "B")).decode(errors="replace")

    def table(self, field: int) -> "_Table":
        """A field that is a table. An absent one reads as a table with no fields."""
        at = self._field(field)
        return _Table(self._data, at and self._follow(at))

    def tables(self, field: int) -> List["_Table"]:
        """A field that is a vector of tables."""
        return [_Table(self._data, self._follow(at)) for at in self._items(field, 4)]

    def _items(self, field: int, size: int) -> range:
        at = self._field(field)
        if not at:
            return range(0)
        start = self._follow(at)
        return range(start + 4, start + 4 + size * self._read("I", start), size)

    def _field(self, field: int) -> int:
        if not self._position:
            return 0
        vtable = self._position - self._read("i", self._position)
        slot = 4 + 2 * field
        offset = self._read("H", vtable + slot) if slot < self._read("H", vtable) else 0
        return int(offset and self._position + offset)

    def _follow(self, at: int) -> int:
        return at + int(self._read("I", at))

    def _read(self, code: str, at: int) -> Any:
        return struct.unpack_from("<" + code, self._data, at)[0]


def read(path: Path) -> Model:
    """Read a .tflite file."""
    try:
        return parse(path.read_bytes())
    except (ValueError, IndexError, struct.error):
        pass
    return fail(f"{path.name} is not a TFLite model, or it is cut short")


def parse(data: bytes) -> Model:
    """Read the bytes of a TFLite model."""
    if data[4:8] != b"TFL3":
        raise ValueError("no TFLite file identifier")
    root = _Table(data, struct.unpack_from("<I", data)[0])
    graph = root.tables(2)[0]
    tensors = graph.tables(0)
    signatures = [table for table in root.tables(7) if table.number(4, "I") == 0][:1]

    def ports(graph_field: int, signature_field: int) -> List[Port]:
        entries = [entry for table in signatures for entry in table.tables(signature_field)]
        names = {entry.number(1, "I"): entry.text(0) for entry in entries}
        indices = graph.numbers(graph_field, "i")
        return [_port(tensors[index], index, names.get(index, "")) for index in indices]

    versions: Dict[str, int] = {}
    for code in root.tables(1):
        # Operators past 127 needed a second, wider field; files hold either or both.
        name = code.text(1) or _name(_OPERATORS, max(code.number(0, "b"), code.number(3, "i")))
        versions[name] = max(versions.get(name, 0), code.number(2, "i", default=1))
    quantised = any(tensor.table(4).numbers(2, "f") for tensor in tensors)
    return Model(ports(1, 0), ports(2, 1), versions, quantised)


def record_versions(model: Model) -> None:
    """Record each operator's version as a metric."""
    record(**{"version_" + name: version for name, version in model.versions.items()})
    for name, version in sorted(model.versions.items()):
        print(f"{name} version {version}")


def _port(tensor: _Table, index: int, name: str) -> Port:
    quantisation = tensor.table(4)
    return Port(
        name=name or tensor.text(3),
        tensor=index,
        dtype=_name(_TYPES, tensor.number(1, "b")),
        shape=tensor.numbers(7, "i") or tensor.numbers(0, "i"),
        scale=next(iter(quantisation.numbers(2, "f")), 0.0),
        zero_point=next(iter(quantisation.numbers(3, "q")), 0),
    )


def _name(enumeration: str, code: int) -> str:
    names = enumeration.split()
    return names[code] if code < len(names) else str(code)
