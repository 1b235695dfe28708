"""Runs when a Python of the environment starts, and patches each tool when it is imported.

A `.pth` file imports this module. Unlike `sitecustomize` on PYTHONPATH, that also reaches a child
which is started with `-I`, or with a PYTHONPATH of its own.
"""

import functools
import inspect
import os
import sys
from typing import Any, Callable, Optional

from . import TOOLS
from ._switch import REQUEST, is_discovering, record, unless_unsupported

INHERITED = {name: os.environ[name] for name in (REQUEST, "MATRIX_METRICS") if name in os.environ}
WATCHED = {name for tool in TOOLS.values() for name in (*tool.before_import, *tool.after_import)}


class ImportWatcher:
    """A finder that leaves the finding to the others, and adds the tools' functions to a load."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """The spec of a watched module, with its loader patched. None for any other."""
        if name not in WATCHED:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module") and not isinstance(loader, type):
            loader.exec_module = functools.partial(_load, loader.exec_module)
        return spec


def _load(execute: Callable[[Any], None], module: Any) -> None:
    name = module.__name__
    for tool in TOOLS.values():
        _call(tool.name, tool.before_import.get(name), module)
    execute(module)
    for tool in TOOLS.values():
        _call(tool.name, tool.after_import.get(name), module)


def _call(tool: str, patch: Optional[Callable[[Any], None]], module: Any) -> None:
    if patch:
        with unless_unsupported(tool):
            patch(module)


def _pass_on_to_children() -> None:
    """A child that is given an environment of its own must still learn what is wanted."""
    import subprocess

    start = subprocess.Popen.__init__
    signature = inspect.signature(start)

    @functools.wraps(start)
    def __init__(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        if call.arguments.get("env") is not None:
            call.arguments["env"] = {**INHERITED, **call.arguments["env"]}
        start(*call.args, **call.kwargs)

    subprocess.Popen.__init__ = __init__  # type: ignore[method-assign]


def start() -> None:
    """Begin to watch. A `.pth` file may be read twice, and the second call does nothing."""
    if any(isinstance(finder, ImportWatcher) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, ImportWatcher())
    _pass_on_to_children()
    for tool in TOOLS.values():
        for name in tool.after_import.keys() & sys.modules.keys():
            _call(tool.name, tool.after_import[name], sys.modules[name])
    if is_discovering():
        record("started")
