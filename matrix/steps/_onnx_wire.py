"""Reads and cuts an ONNX graph in protobuf's wire format, where the package `onnx` is missing.

The numbers of fields are those of onnx.proto, which only ever appends.
"""

import re
from typing import Any, Dict, Iterator, List, Mapping, NamedTuple, Sequence, Set, Tuple

GRAPH, NODE, INITIALIZER, INPUT, OUTPUT, VALUE_INFO, SPARSE = 7, 1, 5, 11, 12, 13, 15
ELEMENT_TYPES = """
- float32 uint8 int8 uint16 int16 int32 int64 str bool float16 float64 uint32 uint64 complex64
complex128 bfloat16
""".split()  # noqa: SIM905
QUANTISED = re.compile("Quantize|Dequantize|QLinear|Integer|NBits|QGemm|QAttention")


class OnnxNode(NamedTuple):
    """One node of a model's main graph."""

    position: int
    """In the graph's own list of nodes."""
    operator: str
    name: str
    inputs: List[str]
    """With whatever its branches and loop bodies take from around them."""
    outputs: List[str]

    @property
    def label(self) -> str:
        """Its name, or for a node that has none its operator and position."""
        return self.name or f"{self.operator}_{self.position}"


class _Message:
    """A protobuf message, whose fields are read by their numbers."""

    def __init__(self, data: Any) -> None:
        self.data = memoryview(data)
        self.fields: List[Tuple[int, Any, Any]] = []
        """The number, the value and the whole encoding of each."""
        at = 0
        while at < len(self.data):
            start = at
            tag, at = self._varint(at)
            value: Any
            if tag & 7 == 0:
                value, at = self._varint(at)
            else:
                size, at = self._varint(at) if tag & 7 == 2 else ({1: 8, 5: 4}[tag & 7], at)
                value, at = self.data[at : at + size], at + size
            if at > len(self.data):
                raise ValueError("a field is cut short")
            self.fields.append((tag >> 3, value, self.data[start:at]))

    def values(self, field: int) -> List[Any]:
        """Each value of a field: a number, or else its bytes."""
        return [value for number, value, _ in self.fields if number == field]

    def texts(self, field: int) -> List[str]:
        """A repeated string field."""
        return [bytes(value).decode(errors="surrogateescape") for value in self.values(field)]

    def text(self, field: int) -> str:
        """A string field, or an empty string."""
        return "".join(self.texts(field)[-1:])

    def messages(self, *path: int) -> List["_Message"]:
        """The messages that are reached through these fields, one within the other."""
        found = [_Message(value) for value in self.values(path[0])]
        return [inner for one in found for inner in one.messages(*path[1:])] if path[1:] else found

    def without(self, *numbers: int) -> List[Any]:
        """The encodings of all other fields."""
        return [whole for number, _, whole in self.fields if number not in numbers]

    def _varint(self, at: int) -> Tuple[int, int]:
        value = shift = 0
        while True:
            value |= (self.data[at] & 127) << shift
            at, shift = at + 1, shift + 7
            if self.data[at - 1] < 128:
                return value, at


class OnnxGraph:
    """The main graph of a serialised model. Raises `ValueError` if the bytes are no such model."""

    def __init__(self, data: bytes) -> None:
        try:
            self._model = _Message(data)
            (self._graph,) = self._model.messages(GRAPH)
            self._nodes = self._graph.messages(NODE)
        except (IndexError, KeyError, TypeError, ValueError):
            raise ValueError("the model is not in ONNX's format") from None
        weights = _weights(self._graph)
        self.inputs = [name for name in _names(self._graph, INPUT) if name not in weights]
        self.outputs = _names(self._graph, OUTPUT)
        self.nodes = _in_order([_node(at, node) for at, node in enumerate(self._nodes)])
        """Each comes after those that it reads, and otherwise as in the file."""

    def precision(self) -> str:
        """The coarsest kind of number in it: int8, bfloat16, float16, or else float32."""
        if any(QUANTISED.search(node.operator) for node in self.nodes):
            return "int8"
        types = [n for tensor in self._graph.messages(INITIALIZER) for n in tensor.values(2)]
        types += [n for kind in self._graph.messages(INPUT, 2, 1) for n in kind.values(1)]
        casts = (node for node in self._nodes if node.text(4) == "Cast")
        types += [n for node in casts for a in node.messages(5) for n in a.values(3)]
        coarse = (name for name in ("bfloat16", "float16") if ELEMENT_TYPES.index(name) in types)
        return next(coarse, "float32")

    def variables(self) -> Set[str]:
        """The tensors that depend on the model's inputs."""
        found = set(self.inputs)
        for node in self.nodes:
            found.update(() if found.isdisjoint(node.inputs) else node.outputs)
        return found

    def part(self, outputs: Sequence[str], given: Mapping[str, Any]) -> Tuple[bytes, List[str]]:
        """The model that computes these tensors, and its inputs. `given` arrays may be inputs."""
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if any(name in needed and name not in given for name in node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        made = {name for node in kept for name in node.outputs}
        fed = [name for name in given if name in needed - made and name not in self.inputs]
        graph = self._graph
        known = {x.text(1): x.data for n in (VALUE_INFO, OUTPUT) for x in graph.messages(n)}
        inner = made.difference(outputs)
        parts = [
            *graph.without(NODE, INITIALIZER, INPUT, OUTPUT, VALUE_INFO),
            *(_field(NODE, self._nodes[node.position].data) for node in reversed(kept)),
            *self._named(INITIALIZER, 8, needed),
            *self._named(INPUT, 1, needed),
            *(_field(INPUT, _declaration(name, given[name])) for name in fed),
            *(_field(OUTPUT, known.get(name) or _text(1, name)) for name in outputs),
            *self._named(VALUE_INFO, 1, inner),
        ]
        model = b"".join([*self._model.without(GRAPH), _field(GRAPH, b"".join(parts))])
        return model, [name for name in self.inputs if name in needed] + fed

    def _named(self, field: int, name_field: int, names: Set[str]) -> Iterator[bytes]:
        for member in self._graph.messages(field):
            if member.text(name_field) in names:
                yield _field(field, member.data)


def external_files(model: bytes) -> Set[str]:
    """The files beside a model in which it may keep its weights."""
    entries = re.finditer(rb"\n\x08location\x12([\x01-\x7f])", model)
    return {model[m.end() : m.end() + m.group(1)[0]].decode(errors="replace") for m in entries}


def _node(position: int, node: _Message) -> OnnxNode:
    outputs = list(filter(None, node.texts(2)))
    return OnnxNode(position, node.text(4), node.text(3), list(_read_by(node)), outputs)


def _read_by(node: _Message) -> Iterator[str]:
    yield from filter(None, node.texts(1))
    for body in node.messages(5, 6) + node.messages(5, 11):
        nodes = body.messages(NODE)
        own = {*_names(body, INPUT), *_weights(body), *(x for n in nodes for x in n.texts(2))}
        read = [name for inner in nodes for name in _read_by(inner)] + _names(body, OUTPUT)
        yield from (name for name in read if name not in own)


def _names(graph: _Message, field: int) -> List[str]:
    return [value.text(1) for value in graph.messages(field)]


def _weights(graph: _Message) -> Set[str]:
    return {tensor.text(8) for tensor in graph.messages(INITIALIZER) + graph.messages(SPARSE, 1)}


def _in_order(nodes: Sequence[OnnxNode]) -> List[OnnxNode]:
    """The format asks for this order, but ONNX Runtime takes any."""
    makers = {name: node for node in nodes for name in node.outputs}
    ordered: Dict[int, OnnxNode] = {}
    seen: Set[int] = set()
    stack = list(reversed(nodes))
    while stack:
        node = stack[-1]
        if node.position in seen:
            ordered.setdefault(node.position, stack.pop())
        else:
            seen.add(node.position)
            stack += [makers[n] for n in node.inputs if n in makers and makers[n][0] not in seen]
    return list(ordered.values())


def _declaration(name: str, array: Any) -> bytes:
    kind = ELEMENT_TYPES.index("str" if array.dtype.kind == "U" else array.dtype.name)
    shape = b"".join(_field(1, _number(1, length)) for length in array.shape)
    return _text(1, name) + _field(2, _field(1, _number(1, kind) + _field(2, shape)))


def _text(field: int, text: str) -> bytes:
    return _field(field, text.encode(errors="surrogateescape"))


def _field(field: int, content: Any) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(content)) + bytes(content)


def _number(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
