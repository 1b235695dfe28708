"""A user's Python file that builds a model."""

import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any, Callable, Dict

from ._step import fail

MODULE = "user_model"
NAMES = ("build", "build_model", "create_model", "make_model", "get_model", "model")


def execute(path: Path) -> Dict[str, Any]:
    """Import the file and return its globals. What it guards with `__main__` does not run."""
    spec = importlib.util.spec_from_file_location(MODULE, str(path))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.append(str(path.resolve().parent))
    sys.argv = [str(path)]
    spec.loader.exec_module(module)
    return vars(module)


def build(path: Path, kind: str, is_model: Callable[[Any], bool]) -> Any:
    """The model that the file's builder returns, or that the file holds in a global."""
    names = execute(path)
    for name in NAMES:
        value = names.get(name)
        if is_model(value):
            return value
        if inspect.isfunction(value) and _needs_no_argument(value):
            model = value()
            if not is_model(model):
                fail(f"{name}() in {path} returned {type(model).__name__}, not {kind}")
            return model
    models = {id(value): value for value in names.values() if is_model(value)}
    if len(models) != 1:
        fail(f"{path} must define `build()` that returns {kind}, or hold one in a global `model`")
    return models.popitem()[1]


def _needs_no_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True
