"""ONNX Runtime's switches: its optimisers by name, their level, and options of a session."""

import functools
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, Dict, List, Sequence, Set

from ._switch import (
    LEVEL,
    OPTION,
    PASS,
    REQUEST,
    Switch,
    Tool,
    applied,
    is_discovering,
    offer,
    unless_unsupported,
    wanted,
)

NAME = "onnxruntime"
OPTIMIZERS, OPTIMIZATION = "disabled_optimizers", "graph_optimization_level"
LEVELS = ("ORT_ENABLE_LAYOUT", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_BASIC", "ORT_DISABLE_ALL")
ATTRIBUTES = {
    "enable_cpu_mem_arena": False,
    "enable_mem_pattern": False,
    "enable_mem_reuse": False,
    "use_deterministic_compute": True,
    "intra_op_num_threads": 1,
}
ENTRIES = {
    "session.set_denormal_as_zero": "1",
    "session.x64quantprecision": "1",
    "session.qdqisint8allowed": "1",
    "session.enable_quant_qdq_cleanup": "1",
    "session.qdq_matmulnbits_accuracy_level": "1",
    "session.intra_op.allow_spinning": "0",
    "session.graph_optimizations_loop_level": "0",
    "session.allow_released_opsets_only": "0",
    "mlas.qnbit.force_fp32": "1",
}
"""Each is offered if the release's library has its key."""
DISABLING_ENTRY = re.compile(r"(session|mlas)\.disable_(?!cpu_ep_fallback|model_compile)\w+")
OPTIMIZER_NAME = re.compile(
    r"(Eliminate|Fuse)[A-Z]\w+|[A-Z]\w+"
    r"(Fusion(L\d)?|Elimination|Rewrite|Transformer|Optimizer|Remover|Folding|Sharing)"
)


def _patch(module: Any) -> None:
    create = module.InferenceSession.__init__
    signature = inspect.signature(create)
    takes_names = "kwargs" in signature.parameters and OPTIMIZERS in inspect.getsource(create)

    @functools.wraps(create)
    def __init__(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        options = call.arguments.get("sess_options") or module.SessionOptions()
        if is_discovering():
            with unless_unsupported(NAME):
                _discover(module, options, takes_names)
        more = dict(call.arguments.get("kwargs", {}))
        for switch in wanted(NAME):
            if switch.name != OPTIMIZERS:
                call.arguments["sess_options"] = options
                _set(module, options, switch)
            elif takes_names:
                more[OPTIMIZERS] = {*(more.get(OPTIMIZERS) or ()), switch.value}
                call.arguments["kwargs"] = more
                applied(switch)
        create(*call.args, **call.kwargs)

    module.InferenceSession.__init__ = __init__


def _set(module: Any, options: Any, switch: Switch) -> None:
    if switch.name == OPTIMIZATION:
        level = getattr(module.GraphOptimizationLevel, switch.value)
        if int(level) >= int(options.graph_optimization_level):
            return
        options.graph_optimization_level = level
    elif switch.name in ATTRIBUTES:
        setattr(options, switch.name, ATTRIBUTES[switch.name])
    else:
        options.add_session_config_entry(switch.name, switch.value)
    applied(switch)


def _discover(module: Any, options: Any, takes_names: bool) -> None:
    level = int(getattr(options, OPTIMIZATION, 0))
    for name in LEVELS if level else ():
        if int(getattr(module.GraphOptimizationLevel, name, level)) < level:
            offer(Switch(NAME, OPTIMIZATION, name), LEVEL)
    for name, value in ATTRIBUTES.items():
        if getattr(options, name, value) != value:
            offer(Switch(NAME, name, str(value)), OPTION)
    for key in sorted(_strings()) if hasattr(options, "add_session_config_entry") else ():
        if key in ENTRIES or DISABLING_ENTRY.fullmatch(key):
            offer(Switch(NAME, key, ENTRIES.get(key, "1")), OPTION)
    for name, is_confirmed in _optimizers(level).items() if takes_names and level else ():
        offer(Switch(NAME, OPTIMIZERS, name), PASS, is_additive=True, is_confirmed=is_confirmed)


@functools.lru_cache(maxsize=None)
def _strings() -> Set[str]:
    """The names in the release's library, with those of its classes.

    The compiler inlines some names, which then survive only in the name of their class.
    """
    import onnxruntime

    found: Set[bytes] = set()
    for path in Path(onnxruntime.__file__).with_name("capi").glob("*pybind11_state*.so"):
        for text in re.findall(rb"\0([A-Za-z][\w.]{5,80})(?=\0)", path.read_bytes()):
            found.add(re.sub(rb"^N11onnxruntime\d+(\w+)E$", rb"\1", text))
    return {text.decode() for text in found}


@functools.lru_cache(maxsize=None)
def _optimizers(level: int) -> Dict[str, bool]:
    """The names that can be disabled, each with whether the release confirmed that it knows it."""
    guesses = sorted(filter(OPTIMIZER_NAME.fullmatch, _strings()))
    # In a process of its own, since it turns on the log of the whole library.
    child = subprocess.run(
        [sys.executable, "-c", f"from {__name__} import _confirm; _confirm()"],
        input=json.dumps([level, guesses]).encode(),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, REQUEST: ""},
    )
    if child.returncode:
        return dict.fromkeys(guesses, False)
    return dict(json.loads(child.stdout.splitlines()[-1]))


def _confirm() -> None:
    """Print the answer of `_optimizers`, which takes experiments: unknown names are ignored.

    The verbose log names each transformer that runs, so one that is disabled goes missing there.
    It does not name rewrite rules. But a transformer made of rules goes missing once all of them
    are disabled, and comes back if one is left out.
    """
    import tempfile

    import onnxruntime
    from onnxruntime.datasets import get_example

    level, guesses = json.load(sys.stdin)
    onnxruntime.set_default_logger_severity(0)

    def running(disabled: Set[str]) -> Set[str]:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 0, 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(level)
        with tempfile.TemporaryFile() as log:
            os.dup2(log.fileno(), 2)
            onnxruntime.InferenceSession(
                get_example("sigmoid.onnx"),
                options,
                providers=["CPUExecutionProvider"],
                disabled_optimizers=disabled,
            )
            log.seek(0)
            return set(re.findall(r"GraphTransformer (\w+) modified", log.read().decode()))

    every = running(set())
    of_rules = {name for name in every if "RuleBased" in name}
    names = {*guesses, *every} - of_rules
    left = running(names)
    confirmed = every - left - of_rules
    confirmed |= {name for name in names - every if running(names - {name}) != left}
    # Some optimisers exist only beside other providers than the CPU's.
    has_others = set(onnxruntime.get_available_providers()) - {
        "CPUExecutionProvider",
        "AzureExecutionProvider",
    }
    is_complete = every and not (left & of_rules or has_others)
    offered = confirmed if is_complete else names - left
    print(json.dumps([(name, name in confirmed) for name in sorted(offered)]))


def _snippet(switches: Sequence[Switch]) -> str:
    lines: List[str] = []
    for _, name, value in switches:
        if name == OPTIMIZATION:
            lines.append(f"options.{name} = GraphOptimizationLevel.{value}")
        elif name in ATTRIBUTES:
            lines.append(f"options.{name} = {value}")
        elif name != OPTIMIZERS:
            lines.append(f'options.add_session_config_entry("{name}", "{value}")')
    arguments = ["model"]
    if lines:
        lines.insert(0, "options = SessionOptions()")
        arguments.append("options")
    names = [switch.value for switch in switches if switch.name == OPTIMIZERS]
    if names:
        arguments.append(f"{OPTIMIZERS}={json.dumps(names)}")
    return "\n".join([*lines, f"InferenceSession({', '.join(arguments)})"])


TOOL = Tool(
    name=NAME,
    packages=["onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino", "ort-nightly"],
    snippet=_snippet,
    after_import={"onnxruntime": _patch},
)
