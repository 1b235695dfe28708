"""Convert a SavedModel to TFLite, and record which version of each operator was written."""

import functools
import tempfile
from typing import Any, Dict, Iterator, List, Mapping, Optional

from . import _flatbuffer, _interpreter, _tensorflow
from ._step import TENSORFLOW, Option, Step, need, options, output, record_size, timed

STEP = Step(
    packages=[TENSORFLOW, *_tensorflow.COMPANIONS],
    options={
        "precision": Option(str, "float", choices=["float", "int8"]),
        "calibration_samples": Option(int, 32),
        "static_shapes": Option(bool, False),
    },
)


def main() -> None:
    given = options()
    converter = _converter()
    if given.precision == "int8":
        _ask_for_int8(converter, given.calibration_samples)
    with timed("compile_seconds"):
        content = converter.convert()
    target = output("model.tflite")
    target.write_bytes(content)
    record_size(target)
    _flatbuffer.record_versions(_flatbuffer.read(target))


def _converter() -> Any:
    folder, signature = _tensorflow.saved_model()

    import tensorflow as tf

    load = tf.lite.TFLiteConverter.from_saved_model
    name, is_static = signature or "serving_default", options().static_shapes
    if _tensorflow.version() < (2, 0):
        shapes = _graph_shapes(str(folder), name) if is_static else None
        return load(str(folder), signature_key=signature, input_shapes=shapes)
    source = _with_static_shapes(str(folder), name) if is_static else str(folder)
    return load(source, signature_keys=[name])


@functools.lru_cache()
def _with_static_shapes(folder: str, signature: str) -> str:
    """A SavedModel whose signature has no open dimension. The converter has no setting for it."""
    import tensorflow as tf

    loaded = tf.saved_model.load(folder, tags=["serve"])
    function = loaded.signatures[signature]
    declared = dict(sorted(function.structured_input_signature[1].items()))
    shapes = _static_shapes({name: spec.shape for name, spec in declared.items()})
    if shapes is None:
        return folder
    specs = [tf.TensorSpec(shapes[name], spec.dtype, name) for name, spec in declared.items()]
    serve = tf.function(lambda *tensors: function(**dict(zip(declared, tensors))))
    copy = tempfile.mkdtemp()
    tf.saved_model.save(loaded, copy, {signature: serve.get_concrete_function(*specs)})
    return copy


def _graph_shapes(folder: str, signature: str) -> Optional[Dict[str, List[int]]]:
    """The static shapes as TensorFlow 1's converter takes them: by the graph's own names."""
    import tensorflow as tf

    with tf.Session(graph=tf.Graph()) as session:
        inputs = (
            tf.saved_model.loader.load(session, ["serve"], folder).signature_def[signature].inputs
        )
    shapes = _static_shapes({n: tf.TensorShape(inputs[n].tensor_shape) for n in sorted(inputs)})
    return shapes and {inputs[name].name.split(":")[0]: shape for name, shape in shapes.items()}


def _static_shapes(declared: Mapping[str, Any]) -> Optional[Dict[str, List[int]]]:
    """An open batch as 1, and other open dimensions as the inputs have them. None if none is."""
    from . import _tensors

    if all(shape.is_fully_defined() for shape in declared.values()):
        return None
    shapes = {}
    for name, example in _tensors.input_batches(list(declared))[0].items():
        sizes = [None] * example.ndim if declared[name].ndims is None else declared[name].as_list()
        shapes[name] = [size or given for size, given in zip(sizes, (1, *example.shape[1:]))]
    return shapes


def _ask_for_int8(converter: Any, count: int) -> None:
    import tensorflow as tf

    feeds = _feeds()
    by_name = len(feeds[0]) > 1 and _tensorflow.version() >= (2, 7)

    def samples() -> Iterator[Any]:
        for index in range(max(count, len(feeds))):
            feed = feeds[index % len(feeds)]
            sample = feed if index < len(feeds) else _shuffled(feed, seed=index)
            yield sample if by_name else list(sample.values())

    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = samples
    if hasattr(converter, "target_spec"):
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    else:
        converter.target_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    # Older converters write int8 models that take and give floats.
    if _tensorflow.version() >= (2, 3):
        converter.inference_input_type = converter.inference_output_type = tf.int8


def _feeds() -> List[Dict[str, Any]]:
    """The inputs with the names, order and batch that the converted model will have."""
    from . import _tensors

    batches = _tensors.load_batches(need("inputs.npz"))
    if all([x.shape[:1] for x in batch.values()] == [(1,)] for batch in batches):
        return batches
    # Only converting tells.
    ports = _flatbuffer.parse(_converter().convert()).inputs
    named = _tensors.input_batches([port.name for port in ports])
    return [feed for batch in named for feed in _interpreter.batches(ports, batch)]


def _shuffled(feed: Mapping[str, Any], seed: int) -> Dict[str, Any]:
    """Another sample with the range and distribution of this one. Indices stay as they are."""
    import numpy as np

    random = np.random.RandomState(seed)
    return {
        name: random.permutation(x.reshape(-1)).reshape(x.shape) if x.dtype.kind == "f" else x
        for name, x in feed.items()
    }


if __name__ == "__main__":
    main()
