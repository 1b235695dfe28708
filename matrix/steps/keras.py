"""Start from a Keras model, a SavedModel or a frozen graph. TensorFlow gives the reference."""

import random
import shutil
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable, Dict, List, Mapping, Optional, Sequence

from . import _frozen, _source, _tensorflow
from ._step import DATA, TENSORFLOW, Option, Step, fail, options, output, record_size, timed

STEP = Step(
    packages=[TENSORFLOW, *_tensorflow.COMPANIONS],
    options={"model": Option(Path, required=True), "signature": Option(str), **DATA},
    makes_reference=True,
)


def main() -> None:
    given = options()
    path = Path(given.model)
    if path.name == "saved_model.pb":
        path = path.parent
    elif path.suffix == ".pb":
        frozen, path = _frozen.read(path), Path(tempfile.mkdtemp(), "saved_model")
        _frozen.write_saved_model(frozen, path)
    if path.is_dir() and any(path.glob("saved_model.pb*")):
        _from_saved_model(path, given)
    elif path.suffix not in (".py", ".keras", ".h5", ".hdf5"):
        fail(f"{path} is not a .py, .keras, .h5 or .pb file, nor a SavedModel's folder")
    elif given.signature:
        fail(f"only a SavedModel has signatures to choose from, and {path} is not one")
    else:
        _from_keras(path, given)


def _from_keras(path: Path, given: SimpleNamespace) -> None:
    from . import _tensors

    model = _build(path)
    declared = {x.name.split(":")[0]: x for x in getattr(model, "inputs", None) or []}
    if not declared and not given.inputs:
        fail(f"the model of {path} declares no inputs: start it with keras.Input, or give --inputs")
    batches = _tensorflow.examples(declared, given.inputs)
    examples, results = batches[0], [_predict(model, batch) for batch in batches]
    if given.reference:
        layers, names = getattr(model, "output_names", None) or [], list(results[0])
        expected = _tensors.load_batches(given.reference)
        order = layers if set(expected[0]) == set(layers) != set(names) else names
        results = [_tensors.arrange(_tensors.arrange(batch, order), names) for batch in expected]
    _tensors.save_batches("inputs.npz", batches)
    _tensors.save_batches("reference.npz", results)

    if path.suffix == ".py":
        name = "model.keras" if _tensorflow.version() >= (2, 13) else "model.h5"
        has_file = _write(name, model.save)
        if _has_own_code(model):
            shutil.copyfile(str(path), str(output(_tensorflow.OWN_CODE)))
    else:
        name = "model.keras" if path.suffix == ".keras" else "model.h5"
        has_file = _write(name, lambda target: shutil.copyfile(str(path), target))
    if not _write("saved_model", lambda target: _export(model, examples, target)) and not has_file:
        error = output("saved_model" + _tensorflow.ERROR)
        raise SystemExit(error.read_text(encoding="utf-8"))


def _build(path: Path) -> Any:
    import numpy as np
    import tensorflow as tf

    # Weights that the file leaves to chance are then the same in every attempt.
    random.seed(0)
    np.random.seed(0)
    if hasattr(tf.keras.utils, "set_random_seed"):
        tf.keras.utils.set_random_seed(0)
    else:
        tf.compat.v1.set_random_seed(0)
    if not tf.executing_eagerly():
        tf.keras.backend.set_learning_phase(0)
    if path.suffix != ".py":
        return _tensorflow.load_keras(path)
    return _source.build(path, "a Keras model", lambda value: isinstance(value, tf.keras.Model))


def _predict(model: Any, batch: Mapping[str, Any]) -> Dict[str, Any]:
    import tensorflow as tf

    values = list(batch.values())
    if not tf.executing_eagerly():
        return _named(model.predict(values, batch_size=len(values[0])))
    return {name: x.numpy() for name, x in _call(model, list(map(tf.constant, values))).items()}


def _call(model: Any, tensors: Sequence[Any]) -> Dict[str, Any]:
    return _named(model(_tensorflow.as_argument(model, tensors), training=False))


def _named(results: Any) -> Dict[str, Any]:
    """A model's outputs under names whose sorted order is the model's order.

    Converters keep either the names, the model's order or the sorted order. So all three agree.
    """
    import tensorflow as tf

    flat = tf.nest.flatten(results)
    if isinstance(results, dict) and len(results) == len(flat):
        return {str(key): tf.nest.flatten(results[key])[0] for key in sorted(results)}
    width = len(str(len(flat) - 1))
    return {f"output_{index:0{width}}": tensor for index, tensor in enumerate(flat)}


def _has_own_code(model: Any) -> bool:
    origin = type(model).__module__.split(".")[0]
    if not origin.startswith(("keras", "tensorflow", "tf_keras")):
        return True
    activation = getattr(getattr(model, "activation", None), "__module__", None)
    if type(model).__name__ == "Lambda" or activation == _source.MODULE:
        return True
    return any(_has_own_code(layer) for layer in getattr(model, "layers", []))


def _write(name: str, save: Callable[[str], object]) -> bool:
    """Write one format. A failure is left for the stages that need this format to report."""
    target = output(name)
    try:
        save(str(target))
    except Exception:
        if target.is_dir():
            shutil.rmtree(str(target))
        elif target.exists():
            target.unlink()
        output(name + _tensorflow.ERROR).write_text(traceback.format_exc(), encoding="utf-8")
        print(f"Could not write {name}. A stage that needs it will show the error.")
        return False
    return True


def _export(model: Any, examples: Mapping[str, Any], folder: str) -> None:
    import tensorflow as tf

    def serve(*tensors: Any) -> Dict[str, Any]:
        return _call(model, tensors)

    specs = _tensorflow.input_specs(model, examples)
    with timed("compile_seconds"):
        if not tf.executing_eagerly():
            session = tf.keras.backend.get_session()
            inputs = dict(zip(examples, model.inputs))
            # The converters of that time keep the graph's names, and lose the signature's order.
            outputs = {name: tf.identity(x, name) for name, x in _named(model.outputs).items()}
            tf.saved_model.simple_save(session, folder, inputs, outputs)
        elif hasattr(tf.keras, "ops"):  # Keras 3, whose variables TensorFlow does not track.
            archive = tf.keras.export.ExportArchive()
            archive.track(model)
            archive.add_endpoint("serving_default", serve, input_signature=specs)
            archive.write_out(folder)
        else:
            tf.saved_model.save(model, folder, tf.function(serve, input_signature=specs))
    record_size(Path(folder))


def _from_saved_model(folder: Path, given: SimpleNamespace) -> None:
    import tensorflow as tf

    from . import _tensors

    if tf.executing_eagerly():
        loaded = tf.saved_model.load(str(folder), tags=["serve"])
        signature = _choose(list(loaded.signatures), given.signature)
        function = loaded.signatures[signature]
        declared = dict(sorted(function.structured_input_signature[1].items()))
        batches = _tensorflow.examples(declared, given.inputs)
        calls = (function(**{name: tf.constant(x) for name, x in b.items()}) for b in batches)
        results = [{name: tensors[name].numpy() for name in sorted(tensors)} for tensors in calls]
    else:
        with tf.Session(graph=tf.Graph()) as session:
            signatures = tf.saved_model.loader.load(session, ["serve"], str(folder)).signature_def
            signature = _choose(list(signatures), given.signature)
            declared, fetches = (
                {name: session.graph.get_tensor_by_name(side[name].name) for name in sorted(side)}
                for side in (signatures[signature].inputs, signatures[signature].outputs)
            )
            batches = _tensorflow.examples(declared, given.inputs)
            feeds = ({declared[name]: x for name, x in batch.items()} for batch in batches)
            results = [session.run(fetches, feed) for feed in feeds]
    if given.reference:
        names = list(results[0])
        results = [_tensors.arrange(b, names) for b in _tensors.load_batches(given.reference)]
    _tensors.save_batches("inputs.npz", batches)
    _tensors.save_batches("reference.npz", results)
    _copy_folder(folder, output("saved_model"))
    output(_tensorflow.SIGNATURE).write_text(signature, encoding="utf-8")
    record_size(output("saved_model"))


def _copy_folder(source: Path, target: Path) -> None:
    # Not copytree: it would hand on the modes of a folder that was mounted read-only.
    target.mkdir()
    for path in source.iterdir():
        if path.is_dir():
            _copy_folder(path, target / path.name)
        else:
            shutil.copyfile(str(path), str(target / path.name))


def _choose(signatures: List[str], wanted: Optional[str]) -> str:
    names = sorted(name for name in signatures if not name.startswith("__"))
    if not names:
        fail("the SavedModel has no signature: save it with `signatures=`")
    choice = wanted or (names[0] if len(names) == 1 else "serving_default")
    if choice not in names:
        fail(f"the SavedModel has no signature {choice}: set `signature` to {' or '.join(names)}")
    return choice


if __name__ == "__main__":
    main()
