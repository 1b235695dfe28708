"""TFLite's switches: the interpreter's kernels and threads, and the flags of the converter."""

import functools
import inspect
import re
from typing import Any, Sequence

from ._switch import LEVEL, OPTION, PASS, Switch, Tool, applied, offer, wanted

NAME = "tflite"
RESOLVER, THREADS = "experimental_op_resolver_type", "num_threads"
RESOLVERS = {"BUILTIN_WITHOUT_DEFAULT_DELEGATES": OPTION, "BUILTIN_REF": LEVEL}
OPERATORS = "target_spec.supported_ops"
FLAG = re.compile(r"_?experimental_\w+|unfold_\w+|legalize_\w+|canonicalizing_\w+")
CHANGES_THE_RESULT = re.compile(
    r"calibrate_only|sparsify|custom|select_tf|reduce_type|stablehlo|low_bit|variable_quant|debug"
)
"""With these flags a conversion may pass by making something else than was asked for."""


def _patch_interpreter(module: Any) -> None:
    create = module.Interpreter.__init__
    signature = inspect.signature(create)

    @functools.wraps(create)
    def __init__(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        for name, breadth in RESOLVERS.items() if RESOLVER in signature.parameters else ():
            offer(Switch(NAME, RESOLVER, name), breadth)
        if call.arguments.get(THREADS) not in (None, 1):
            offer(Switch(NAME, THREADS, "1"), OPTION)
        for switch in wanted(NAME):
            if switch.name in (RESOLVER, THREADS):
                is_count = switch.name == THREADS
                call.arguments[switch.name] = 1 if is_count else module.OpResolverType[switch.value]
                applied(switch)
        create(*call.args, **call.kwargs)

    module.Interpreter.__init__ = __init__


def _patch_converters(module: Any) -> None:
    def patched(convert: Any) -> Any:
        @functools.wraps(convert)
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            _configure(module, self)
            return convert(self, *args, **kwargs)

        return wrapper

    for name, member in vars(module).items():
        if isinstance(member, type) and "Converter" in name and "convert" in vars(member):
            member.convert = patched(member.convert)  # type: ignore[attr-defined]


def _configure(module: Any, converter: Any) -> None:
    for name, value in sorted(vars(converter).items()):
        if isinstance(value, bool) and FLAG.fullmatch(name) and not CHANGES_THE_RESULT.search(name):
            offer(Switch(NAME, name, str(not value)), PASS if "disable" in name else OPTION)
    target = getattr(converter, "target_spec", None)
    if target and module.OpsSet.SELECT_TF_OPS not in target.supported_ops:
        offer(Switch(NAME, OPERATORS, "SELECT_TF_OPS"), LEVEL)
    for switch in wanted(NAME):
        if switch.name == OPERATORS and target:
            target.supported_ops = {*target.supported_ops, module.OpsSet.SELECT_TF_OPS}
            applied(switch)
        elif switch.name in vars(converter):
            setattr(converter, switch.name, switch.value == "True")
            applied(switch)


def _snippet(switches: Sequence[Switch]) -> str:
    lines, arguments = [], []
    for _, name, value in switches:
        if name in (RESOLVER, THREADS):
            arguments.append(f"{name}={'OpResolverType.' * (name == RESOLVER)}{value}")
        elif name == OPERATORS:
            lines.append(f"converter.{name} = [*converter.{name}, tf.lite.OpsSet.{value}]")
        else:
            lines.append(f"converter.{name} = {value}")
    return "\n".join(lines + [f"Interpreter(model, {', '.join(arguments)})"] * bool(arguments))


TOOL = Tool(
    name=NAME,
    packages=["ai-edge-litert", "tflite-runtime", "tensorflow", "tensorflow-cpu", "tf-nightly"],
    snippet=_snippet,
    after_import={
        "ai_edge_litert.interpreter": _patch_interpreter,
        "tflite_runtime.interpreter": _patch_interpreter,
        "tensorflow.lite.python.interpreter": _patch_interpreter,
        "tensorflow.lite.python.lite": _patch_converters,
    },
)
