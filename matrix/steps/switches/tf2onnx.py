"""tf2onnx's switches: its optimisers, and the opset."""

import functools
import inspect
from typing import Any, Sequence

from ._switch import LEVEL, PASS, Switch, Tool, applied, offer, wanted

NAME = "tf2onnx"
OPTIMIZERS, OPSET = "disabled_optimizers", "opset"
OLDEST_OPSET = 9


def _patch_optimizers(module: Any) -> None:
    optimize, optimizers = module.optimize_graph, module._optimizers

    @functools.wraps(optimize)
    def optimize_graph(*args: Any, **kwargs: Any) -> Any:
        for name in optimizers:
            offer(Switch(NAME, OPTIMIZERS, name), PASS, is_additive=True)
        for switch in wanted(NAME):
            if switch.name == OPTIMIZERS and optimizers.pop(switch.value, None):
                applied(switch)
        return optimize(*args, **kwargs)

    module.optimize_graph = optimize_graph


def _patch_opset(module: Any) -> None:
    from onnx.defs import onnx_opset_version
    from tf2onnx import constants, utils

    process, find_opset = module.process_tf_graph, utils.find_opset
    signature = inspect.signature(process)
    known = getattr(constants, "OPSET_TO_IR_VERSION", [onnx_opset_version()])
    opsets = range(OLDEST_OPSET, min(onnx_opset_version(), max(known)) + 1)

    @functools.wraps(process)
    def process_tf_graph(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given = find_opset(call.arguments.get(OPSET))
        for opset in sorted(set(opsets) - {given}, key=lambda n: (abs(n - given), -n)):
            offer(Switch(NAME, OPSET, str(opset)), LEVEL)
        for switch in wanted(NAME):
            if switch.name == OPSET:
                call.arguments[OPSET] = int(switch.value)
                applied(switch)
        return process(*call.args, **call.kwargs)

    module.process_tf_graph = process_tf_graph


def _snippet(switches: Sequence[Switch]) -> str:
    return "\n".join(
        f"opset={value}  # on the command line: --opset {value}"
        if name == OPSET
        else f'tf2onnx.optimizer._optimizers.pop("{value}")  # before converting'
        for _, name, value in switches
    )


TOOL = Tool(
    name=NAME,
    packages=["tf2onnx"],
    snippet=_snippet,
    after_import={"tf2onnx.optimizer": _patch_optimizers, "tf2onnx.tfonnx": _patch_opset},
)
