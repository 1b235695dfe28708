"""ONNX Runtime's instruments: its own profiler, and a recorder of each session's runs."""

import inspect
import json
import os
import re
import tempfile
import weakref
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any, Callable, DefaultDict, Dict, Iterator, List, Optional, Tuple

from .._onnx_wire import OnnxGraph, OnnxNode
from ..switches._switch import Tool, record, unless_unsupported
from ..switches.onnxruntime import ATTRIBUTES, NAME, OPTIMIZATION, OPTIMIZERS, TOOL
from .capture import CapturedModel
from .patching import at_exit, wrap

RUNS = ("run", "run_with_iobinding", "run_with_ort_values")
SUFFIX = "_kernel_time"
MOST_EVENTS, LEAST_RUNS = 50_000, 5
"""A session's profile ends once it has both. Later runs are only counted."""


class SessionProfile:
    """The profile of one session, which ONNX Runtime writes when it is ended or freed."""

    def __init__(self, session: Any, nodes: List[OnnxNode]) -> None:
        self.session, self.nodes, self.pid = weakref.ref(session), nodes, os.getpid()
        self.folder = Path(tempfile.mkdtemp())
        self.runs = 0
        self._path = ""
        self._events: List[Dict[str, Any]] = []

    def end(self, end_profiling: Callable[[Any], str]) -> str:
        """Stop and read it, since the script may delete the file. Returns the file's path."""
        session = self.session()
        if not self._path:
            self._path = end_profiling(session) if session else "freed"
            for path in self.folder.iterdir():
                with suppress(ValueError):  # A session that was replaced leaves an empty file.
                    self._events += json.loads(path.read_text(errors="replace"))
        return self._path

    def report(self) -> None:
        """Record the milliseconds that each node takes in one run."""
        profiled = sum(event["name"] == "model_run" for event in self._events)
        times: DefaultDict[Tuple[str, ...], List[float]] = defaultdict(list)
        for event, own in _own_times(self._events):
            facts, name = event["args"], event["name"][: -len(SUFFIX)]
            shapes = str(facts.get("input_type_shape"))
            times[name, facts["op_name"], facts.get("provider", ""), shapes].append(own)
        nodes: DefaultDict[Tuple[str, ...], float] = defaultdict(float)
        for key, own_times in times.items():
            # Medians, so that neither the first run nor a busy neighbour counts.
            nodes[key[:3]] += median(own_times) * len(own_times) / max(profiled, 1) / 1000
        sources = _by_runtime_name(self.nodes)
        kernels = [
            [operator, provider, round(ms, 5), *([node.label, node.position] if node else ())]
            for (name, operator, provider), ms in nodes.items()
            for node in [sources.get(name) or sources.get(re.sub(r"_nchwc.*|_token.*", "", name))]
        ]
        if kernels:
            record("operators", once=False, runs=max(self.runs, profiled), kernels=kernels)


def _own_times(events: List[Dict[str, Any]]) -> Iterator[Tuple[Dict[str, Any], float]]:
    """Each kernel's microseconds, less those of the kernels in its branches or loop body."""
    kernels = [e for e in events if e["cat"] == "Node" and e["name"].endswith(SUFFIX)]
    open_: List[List[Any]] = []
    for event in sorted(kernels, key=lambda e: (e["tid"], e["ts"], -e["dur"])):
        while open_ and not _holds(open_[-1][0], event):
            yield tuple(open_.pop())
        if open_:
            open_[-1][1] -= event["dur"]
        open_.append([event, event["dur"]])
    yield from map(tuple, open_)


def _holds(outer: Dict[str, Any], inner: Dict[str, Any]) -> bool:
    has_body = outer["args"]["op_name"] in ("If", "Loop", "Scan") or "Search" in outer["name"]
    return has_body and outer["tid"] == inner["tid"] and inner["ts"] < outer["ts"] + outer["dur"]


def _by_runtime_name(nodes: List[OnnxNode]) -> Dict[str, OnnxNode]:
    """The runtime numbers unnamed nodes without the constants, and names some after outputs."""
    found = {name: node for node in nodes for name in node.outputs}
    numbered = enumerate(node for node in sorted(nodes) if node.operator != "Constant")
    found.update((node.name or f"{node.operator}_{number}", node) for number, node in numbered)
    return found


def _model_of(call: inspect.BoundArguments) -> Tuple[bytes, Optional[Path]]:
    """The bytes of a new session's model, and its folder if it is a file."""
    model = list(call.arguments.values())[1]
    if isinstance(model, bytes):
        return model, None
    return Path(model).read_bytes(), Path(model).absolute().parent


def _profile(module: Any) -> None:
    sessions = module.InferenceSession
    signature, end_profiling = inspect.signature(sessions.__init__), sessions.end_profiling
    profiles: List[SessionProfile] = []

    def create(method: Any, *args: Any, **kwargs: Any) -> None:
        call, nodes = signature.bind(*args, **kwargs), []
        with suppress(OSError, TypeError, ValueError):  # An .ort file has no nodes to map to.
            nodes = OnnxGraph(_model_of(call)[0]).nodes
        profile = args[0]._matrix_profile = SessionProfile(args[0], nodes)
        options = call.arguments.get("sess_options") or module.SessionOptions()
        options.enable_profiling = True
        options.profile_file_prefix = str(profile.folder / "profile")
        call.arguments["sess_options"] = options
        method(*call.args, **call.kwargs)
        profiles.append(profile)

    def run(method: Any, session: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(session, *args, **kwargs)
        profile = getattr(session, "_matrix_profile", None)
        if profile:
            profile.runs += 1
            if profile.runs >= max(LEAST_RUNS, MOST_EVENTS / (len(profile.nodes) or 500)):
                profile.end(end_profiling)
        return result

    def report() -> None:
        while profiles:
            profile = profiles.pop()
            if profile.pid == os.getpid():
                profile.end(end_profiling)
                profile.report()

    wrap(sessions, "__init__", create)
    wrap(sessions, "end_profiling", lambda method, session: session._matrix_profile.end(method))
    for name in RUNS:
        wrap(sessions, name, run)
    at_exit(NAME, report)


def _capture(module: Any) -> None:
    sessions = module.InferenceSession
    signature = inspect.signature(sessions.__init__)
    entries: Dict[Any, Dict[str, str]] = {}

    def add_entry(method: Any, options: Any, key: str, value: str) -> None:
        method(options, key, value)
        entries.setdefault(options, {})[key] = value

    def create(method: Any, *args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)
        with unless_unsupported(NAME):
            call = signature.bind(*args, **kwargs)
            options = call.arguments.get("sess_options")
            named = [name for name in (OPTIMIZATION, *ATTRIBUTES) if hasattr(options, name)]
            given = {n: call.arguments.get(n) for n in ("providers", "provider_options")}
            given[OPTIMIZERS] = sorted(call.arguments.get("kwargs", {}).get(OPTIMIZERS) or ())
            settings = {
                "attributes": {name: int(getattr(options, name)) for name in named},
                "entries": entries.get(options, {}),
                "arguments": {name: value for name, value in given.items() if value},
            }
            args[0]._matrix_model = CapturedModel(NAME, *_model_of(call), settings)

    def run(
        method: Any, session: Any, output_names: Any, input_feed: Any, *a: Any, **k: Any
    ) -> Any:
        if hasattr(session, "_matrix_model"):
            with unless_unsupported(NAME):
                feed = {n: x.numpy() if hasattr(x, "numpy") else x for n, x in input_feed.items()}
                session._matrix_model.add(feed)
        return method(session, output_names, input_feed, *a, **k)

    wrap(module.SessionOptions, "add_session_config_entry", add_entry)
    wrap(sessions, "__init__", create)
    wrap(sessions, "run", run)


PROFILER = Tool(name=NAME, packages=TOOL.packages, after_import={NAME: _profile})
RECORDER = Tool(name=NAME, packages=TOOL.packages, after_import={NAME: _capture})
