"""A frozen TensorFlow graph: a GraphDef whose weights are constants. It needs no one version."""

import re
from pathlib import Path
from typing import Any, Dict, List, Optional, Tuple

STATEMENTS = ("Const", "NoOp", "Assert", "Placeholder")
"""Operations that are no output, even if nothing reads them."""


def read(path: Path) -> Any:
    """Read a .pb file as a GraphDef."""
    import tensorflow as tf

    return tf.compat.v1.GraphDef.FromString(path.read_bytes())


def tensor_of(source: str) -> str:
    """A node's input as the name of a tensor: `a` is `a:0`."""
    return source if ":" in source else source + ":0"


def ends(frozen: Any) -> Tuple[Dict[str, str], Dict[str, str]]:
    """A graph's inputs and outputs, under keys that converters leave as they are."""
    read = {source.lstrip("^").split(":")[0] for node in frozen.node for source in node.input}
    inputs = [node.name for node in frozen.node if node.op == "Placeholder"]
    outputs = [n.name for n in frozen.node if n.name not in read and n.op not in STATEMENTS]
    return _keyed(inputs), _keyed(outputs)


def imported(frozen: Any) -> Any:
    """Import a GraphDef into a new graph."""
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
    return graph


def write_saved_model(frozen: Any, folder: Path) -> None:
    """Wrap a frozen graph in a SavedModel."""
    import tensorflow as tf

    graph = imported(frozen)
    inputs, outputs = (
        {key: graph.get_tensor_by_name(name) for key, name in side.items()} for side in ends(frozen)
    )
    with graph.as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.saved_model.simple_save(session, str(folder), inputs, outputs)


def freeze(folder: Path, signature: Optional[str]) -> Tuple[Any, Dict[str, str], Dict[str, str]]:
    """A SavedModel's graph, and the tensors of its signature's inputs and outputs."""
    import tensorflow as tf

    signature = signature or "serving_default"
    if tf.executing_eagerly():
        from tensorflow.python.framework.convert_to_constants import (
            convert_variables_to_constants_v2,
        )

        loaded = tf.saved_model.load(str(folder), tags=["serve"])
        function = loaded.signatures[signature]
        frozen = convert_variables_to_constants_v2(function, lower_control_flow=False)
        # A function's tensors are in the sorted order of their keys.
        keys = sorted(function.structured_input_signature[1]), sorted(function.structured_outputs)
        inputs, outputs = (
            {key: tensor.name for key, tensor in zip(side, tensors)}
            for side, tensors in zip(keys, (frozen.inputs, frozen.outputs))
        )
        return frozen.graph.as_graph_def(), inputs, outputs
    with tf.Session(graph=tf.Graph()) as session:
        meta = tf.saved_model.loader.load(session, ["serve"], str(folder), clear_devices=True)
        chosen = meta.signature_def[signature]
        inputs, outputs = (
            {key: side[key].name for key in sorted(side)}
            for side in (chosen.inputs, chosen.outputs)
        )
        nodes = [name.split(":")[0] for name in outputs.values()]
        frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, nodes)
    return frozen, inputs, outputs


def _keyed(nodes: List[str]) -> Dict[str, str]:
    return dict(sorted((re.sub(r"\W", "_", name), name + ":0") for name in nodes))
