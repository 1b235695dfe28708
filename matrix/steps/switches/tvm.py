"""TVM's switches: each pass that changes the module can be skipped."""

import functools
import inspect
import json
from typing import Any, List, Sequence

from ._switch import PASS, Switch, Tool, applied, is_discovering, record, wanted

NAME = "tvm"
PASSES = "skipped_passes"
SNIPPET = """\
@tvm.instrument.pass_instrument
class Skip:
    def should_run(self, module, info):
        return info.name not in {names}

with tvm.transform.PassContext(instruments=[Skip()]):
    ...  # import and compile the model here"""


def _patch(tvm: Any) -> None:
    # An instrument, since `disabled_pass` reaches only the passes inside a `Sequential`.
    if not (is_discovering() or wanted(NAME)):
        return
    instrument = tvm.instrument.pass_instrument(PassRecorder if is_discovering() else PassSkipper)()
    context = tvm.transform.PassContext
    context.current().override_instruments([instrument])
    create = context.__init__
    signature = inspect.signature(create)

    @functools.wraps(create)
    def __init__(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        call.arguments["instruments"] = [*(call.arguments.get("instruments") or ()), instrument]
        create(*call.args, **call.kwargs)

    context.__init__ = __init__


class PassSkipper:
    """A pass instrument that skips the wanted passes."""

    def should_run(self, module: Any, info: Any) -> bool:
        switch = Switch(NAME, PASSES, str(info.name))
        if switch not in wanted(NAME):
            return True
        applied(switch)
        return False


class PassRecorder:
    """A pass instrument that offers each pass which changes the module, or never returns."""

    def __init__(self) -> None:
        self._hashes: List[int] = []

    def run_before_pass(self, module: Any, info: Any) -> None:
        self._hashes.append(_hash(module))
        if not _is_sequence(info):
            facts = {"breadth": PASS, "is_additive": True, "is_confirmed": True}
            record("offered", once=False, switch=Switch(NAME, PASSES, str(info.name)), **facts)

    def run_after_pass(self, module: Any, info: Any) -> None:
        if self._hashes.pop() == _hash(module) and not _is_sequence(info):
            record("withdrawn", once=False, switch=Switch(NAME, PASSES, str(info.name)))


def _is_sequence(info: Any) -> bool:
    return str(info.name).lower() in ("sequential", "_pipeline")


def _hash(module: Any) -> int:
    import tvm

    if hasattr(tvm.ir, "structural_hash"):
        return int(tvm.ir.structural_hash(module))
    return hash(str(module))


def _snippet(switches: Sequence[Switch]) -> str:
    return SNIPPET.format(names=json.dumps([switch.value for switch in switches]))


TOOL = Tool(
    name=NAME,
    packages=["apache-tvm", "tvm", "tlcpack", "tlcpack-nightly", "mlc-ai", "mlc-ai-nightly"],
    snippet=_snippet,
    after_import={"tvm": _patch},
)
