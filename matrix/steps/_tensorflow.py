"""What the steps that write and read TensorFlow's formats agree on."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, Dict, List, Mapping, Optional, Sequence, Tuple, Union

from ._step import Package, fail, find, need, skip

COMPANIONS = [Package([name], optional=True) for name in ("keras", "numpy", "protobuf")]
"""Dependencies of TensorFlow that an axis may pin."""

SIGNATURE = "signature.txt"
"""Beside `saved_model/`: the signature that the inputs and the reference belong to."""
OWN_CODE = "keras_source.py"
"""Beside `model.keras`: the user's file, when the model cannot be loaded without it."""
ERROR = ".error"
"""Appended to the name of a format that could not be written; the file holds the traceback."""


def version() -> Tuple[int, ...]:
    """TensorFlow's major and minor version."""
    import tensorflow as tf

    return tuple(int(part) for part in re.findall(r"\d+", tf.__version__)[:2])


def written(*names: str) -> Path:
    """An earlier stage's model. If that stage failed to write it, fail now with its error."""
    path = find(*names, *(name + ERROR for name in names)) or need(*names)
    if path.suffix == ERROR:
        print(f"An earlier stage could not write {path.stem}:", file=sys.stderr)
        sys.exit(path.read_text(encoding="utf-8"))
    return path


def saved_model() -> Tuple[Path, Optional[str]]:
    """An earlier stage's SavedModel, and its chosen signature if there is one."""
    if find("saved_model", "saved_model" + ERROR) is None and find("model.keras", "model.h5"):
        skip("this step reads a SavedModel, but the earlier stages wrote only a Keras file")
    folder = written("saved_model")
    choice = folder.with_name(SIGNATURE)
    return folder, choice.read_text(encoding="utf-8") if choice.exists() else None


def load_keras(path: Path, custom_objects: Any = None) -> Any:
    """Load a .keras or .h5 file, without compiling the model."""
    import tensorflow as tf

    if path.suffix == ".keras" and not os.access(path, os.W_OK):
        # Keras 3.0 opens the file for writing in order to read it, and inputs are read-only.
        path = Path(shutil.copyfile(path, Path(tempfile.mkdtemp(), path.name)))
    # The model is the user's own and runs in a sandbox, so its Lambda layers may be loaded.
    lambdas = {"safe_mode": False} if version() >= (2, 13) else {}
    return tf.keras.models.load_model(
        str(path), custom_objects=custom_objects, compile=False, **lambdas
    )


def examples(declared: Mapping[str, Any], path: Union[str, Path, None]) -> List[Dict[str, Any]]:
    """The user's batches under the model's names and in its types, or else one seeded batch."""
    import numpy as np
    import tensorflow as tf

    from . import _tensors

    if path and not declared:
        # NumPy's default is float64, which Keras would narrow anyway.
        return [
            {name: x.astype(np.float32) if x.dtype == np.float64 else x for name, x in file.items()}
            for file in _tensors.load_batches(path)
        ]
    dtypes = {name: tf.as_dtype(x.dtype).as_numpy_dtype for name, x in declared.items()}
    if path:
        ranks = [tf.TensorShape(x.shape).ndims for x in declared.values()]
        shapes = [None if rank is None else [None] * rank for rank in ranks]
        return [
            {name: x.astype(dtypes[name]) for name, x in batch.items()}
            for file in _tensors.load_batches(path)
            for batch in _tensors.split(_tensors.arrange(file, list(declared)), shapes)
        ]
    seeded = {}
    for seed, (name, x) in enumerate(declared.items()):
        shape = tf.TensorShape(x.shape)
        if shape.ndims is None or tf.as_dtype(x.dtype) == tf.string:
            fail(f"the input {name} is text or has no known rank, so give --inputs")
        seeded[name] = _tensors.seeded(_tensors.closed(shape.as_list()), dtypes[name], seed)
        print(f"Seeded the input {name} with the shape {seeded[name].shape}.")
    return [seeded]


def input_specs(model: Any, examples: Any) -> List[Any]:
    """A named TensorSpec for each example, open where the Keras model's own input is."""
    import tensorflow as tf

    declared = getattr(model, "inputs", None)
    if declared:
        return [tf.TensorSpec(x.shape, x.dtype, name) for name, x in zip(examples, declared)]
    return [tf.TensorSpec(x.shape, tf.constant(x).dtype, name) for name, x in examples.items()]


def as_argument(model: Any, flat: Sequence[Any]) -> Any:
    """Values in the order of the model's inputs, nested as a call of the model wants them."""
    import tensorflow as tf

    if getattr(model, "inputs", None) and not isinstance(model, tf.keras.Sequential):
        structure = model.input
        if isinstance(structure, dict):
            return tf.nest.pack_sequence_as(structure, list(flat))
    return flat[0] if len(flat) == 1 else list(flat)
