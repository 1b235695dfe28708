"""Runs when a Python of the environment starts, and patches each tool when it is imported.

A `.pth` file imports this module. Unlike `sitecustomize` on PYTHONPATH, that also reaches a child
which is started with `-I`, or with a PYTHONPATH of its own.
"""

import functools
import inspect
import os
import sys
from typing import Any, Callable, Collection, Optional

from . import TOOLS
from ._switch import REQUEST, Tool, is_discovering, record, unless_unsupported


class ImportWatcher:
    """A finder that leaves the finding to the others, and adds the tools' functions to a load."""

    def __init__(self, tools: Collection[Tool]) -> None:
        self._tools = tools
        self._watched = {name for t in tools for name in (*t.before_import, *t.after_import)}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """The spec of a watched module, with its loader patched. None for any other."""
        if name not in self._watched:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module") and not isinstance(loader, type):
            loader.exec_module = functools.partial(_load, self._tools, loader.exec_module)
        return spec


def _load(tools: Collection[Tool], execute: Callable[[Any], None], module: Any) -> None:
    name = module.__name__
    for tool in tools:
        _call(tool.name, tool.before_import.get(name), module)
    execute(module)
    for tool in tools:
        _call(tool.name, tool.after_import.get(name), module)


def _call(tool: str, patch: Optional[Callable[[Any], None]], module: Any) -> None:
    if patch:
        with unless_unsupported(tool):
            patch(module)


def _pass_on_to_children(request: str) -> None:
    """A child that is given an environment of its own must still learn what is wanted."""
    import subprocess

    inherited = {n: os.environ[n] for n in (request, "MATRIX_METRICS") if n in os.environ}
    start = subprocess.Popen.__init__
    signature = inspect.signature(start)

    @functools.wraps(start)
    def __init__(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        if call.arguments.get("env") is not None:
            call.arguments["env"] = {**inherited, **call.arguments["env"]}
        start(*call.args, **call.kwargs)

    subprocess.Popen.__init__ = __init__  # type: ignore[method-assign]


def watch(tools: Collection[Tool], request: str) -> bool:
    """Patch these tools from now on, and hand the variable `request` to every child.

    A `.pth` file may be read twice. The second call does nothing, and returns False.
    """
    if any(isinstance(finder, ImportWatcher) for finder in sys.meta_path):
        return False
    sys.meta_path.insert(0, ImportWatcher(tools))
    _pass_on_to_children(request)
    for tool in tools:
        for name in tool.after_import.keys() & sys.modules.keys():
            _call(tool.name, tool.after_import[name], sys.modules[name])
    return True


def start() -> None:
    """Begin to apply the switches that are wanted."""
    if watch(TOOLS.values(), REQUEST) and is_discovering():
        record("started")
