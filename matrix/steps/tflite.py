"""Convert a SavedModel to TFLite, and record which version of each operator was written."""

from typing import Any, Dict, Iterator, List, Mapping

from . import _flatbuffer, _interpreter, _tensorflow
from ._step import TENSORFLOW, Option, Step, need, options, output, record_size, timed

STEP = Step(
    packages=[TENSORFLOW, *_tensorflow.COMPANIONS],
    options={
        "precision": Option(str, "float", choices=["float", "int8"]),
        "calibration_samples": Option(int, 32),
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
    if _tensorflow.version() < (2, 0):
        return load(str(folder), signature_key=signature)
    return load(str(folder), signature_keys=[signature or "serving_default"])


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
