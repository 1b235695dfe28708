"""Copies of a frozen graph only its operations, their settings and shapes."""

from typing import Any, Dict, Mapping

import numpy as np
import tensorflow as tf

from .._step import fail
from .anonymize import Names, is_structure, random_like

SETTINGS = (
    *("padding", "data_format", "filter_format", "mode", "round_mode", "method", "equation"),
    *("activation_mode", "fused_ops", "direction", "input_mode", "rnn_mode"),
)
"""The texts that configure an operation. Any other may be the user's, like the name of a loop."""


class FrozenAnonymizer:
    """Replaces the names, weights and inputs of a frozen graph."""

    def __init__(self, seed: int) -> None:
        self.names = Names()
        self._random = np.random.RandomState(seed)

    def graph(self, frozen: Any) -> Any:
        """A copy of the graph with new names and random weights."""
        if frozen.library.function:
            fail("the graph holds functions, such as a loop's body, which cannot be anonymized")
        anonymized = tf.compat.v1.GraphDef(versions=frozen.versions)
        for node in frozen.node:
            copy = anonymized.node.add(name=self._source(node.name), op=node.op)
            copy.input.extend(map(self._source, node.input))
            for key in sorted(key for key in node.attr if not key.startswith("_")):
                copy.attr[key].CopyFrom(node.attr[key])
                self._replace(copy.attr[key], key, node.op)
        return anonymized

    def inputs(self, tensors: Mapping[str, Any]) -> Dict[str, Any]:
        """From the tensors of placeholders to the keys of their new names."""
        nodes = {name.split(":")[0]: x for name, x in tensors.items()}
        return {self._source(name): random_like(x, self._random) for name, x in nodes.items()}

    def _source(self, source: str) -> str:
        """A node's name, perhaps between `^` and `:1`."""
        name, colon, port = source.lstrip("^").partition(":")
        return "^" * source.startswith("^") + self.names.alias("node", name) + colon + port

    def _replace(self, value: Any, key: str, operation: str) -> None:
        if value.list.f or value.list.tensor or (value.list.s and key not in SETTINGS):
            fail(f"{operation} holds a table in {key}, which cannot be anonymized")
        if value.s and key not in SETTINGS:
            value.s = self.names.alias("text", value.s.decode(errors="replace")).encode()
        for dimension in value.shape.dim:
            dimension.ClearField("name")
        if value.HasField("tensor"):
            values = tf.make_ndarray(value.tensor)
            kept = values if is_structure(values) else random_like(values, self._random)
            value.tensor.CopyFrom(tf.compat.v1.make_tensor_proto(kept, value.tensor.dtype))
