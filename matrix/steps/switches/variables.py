"""Environment variables that change how libraries work. The driver sets them for a stage."""

import functools
import os
import shlex
import sys
from typing import Any, NamedTuple, Sequence

from ._switch import LEVEL, OPTION, Switch, Tool, applied, is_discovering, offer, wanted

NAME = "env"
NUMPY_FEATURES = "NPY_DISABLE_CPU_FEATURES"
TENSORFLOW = ("tensorflow", "tensorflow-cpu", "tensorflow-gpu", "tf-nightly")


class Variable(NamedTuple):
    """A variable that is worth trying in an environment with any of `packages`."""

    name: str
    values: Sequence[str]
    packages: Sequence[str]
    modules: Sequence[str]
    """It takes effect when one of these is imported."""
    versions: str = ""
    """The releases of the package that read it."""
    needs: str = ""
    """A requirement without which it cannot work. `{series}` is the package's, such as 2.16."""
    breadth: int = OPTION


VARIABLES = (
    Variable(
        "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", ["python"], ["protobuf"], ["google.protobuf"]
    ),
    Variable("TF_ENABLE_ONEDNN_OPTS", ["0"], TENSORFLOW, ["tensorflow"]),
    Variable(
        "TF_USE_LEGACY_KERAS", ["1"], TENSORFLOW, ["tensorflow"], ">=2.16", "tf-keras=={series}.*"
    ),
    Variable("ONEDNN_MAX_CPU_ISA", ["AVX2"], [*TENSORFLOW, "torch"], ["tensorflow", "torch"]),
    Variable("ATEN_CPU_CAPABILITY", ["default"], ["torch"], ["torch"]),
    Variable("TORCHDYNAMO_DISABLE", ["1"], ["torch"], ["torch._dynamo"], ">=2", breadth=LEVEL),
    Variable("NUMBA_DISABLE_JIT", ["1"], ["numba"], ["numba"], breadth=LEVEL),
    Variable("NPY_PROMOTION_STATE", ["legacy"], ["numpy"], ["numpy"], ">=2,<2.2"),
    Variable("OPENBLAS_CORETYPE", ["Haswell", "Nehalem"], ["numpy", "scipy"], ["numpy"]),
    Variable("OPENBLAS_NUM_THREADS", ["1"], ["numpy", "scipy"], ["numpy"]),
    Variable("MKL_NUM_THREADS", ["1"], ["mkl", "torch"], ["mkl", "torch"]),
    Variable("TVM_NUM_THREADS", ["1"], ["apache-tvm"], ["tvm"]),
    Variable("TF_NUM_INTRAOP_THREADS", ["1"], TENSORFLOW, ["tensorflow"]),
    Variable("TF_NUM_INTEROP_THREADS", ["1"], TENSORFLOW, ["tensorflow"]),
    Variable(
        "OMP_NUM_THREADS",
        ["1"],
        ["numpy", "torch", "scikit-learn", "xgboost", "lightgbm"],
        ["numpy", "torch"],
    ),
)


def _note_effects(module_name: str, _: Any) -> None:
    """A variable has no effect if the script has set it otherwise by the time of the import."""
    read = {variable.name for variable in VARIABLES if module_name in variable.modules}
    read |= {NUMPY_FEATURES} if module_name == "numpy" else set()
    for switch in wanted(NAME):
        if switch.name in read and os.environ.get(switch.name) == switch.value:
            applied(switch)


def _offer_cpu_features(_: Any) -> None:
    """Only NumPy knows which features it has code for, and it refuses to be told of others."""
    names = ("numpy._core._multiarray_umath", "numpy.core._multiarray_umath")
    core = next(filter(None, map(sys.modules.get, names)), None)
    if is_discovering() and hasattr(core, "__cpu_dispatch__"):
        facts = vars(core)
        used = [name for name in facts["__cpu_dispatch__"] if facts["__cpu_features__"].get(name)]
        widest = [name for name in used if name.startswith(("AVX512", "X86_V4"))]
        for features in filter(None, (widest, used)):
            offer(Switch(NAME, NUMPY_FEATURES, " ".join(features)), OPTION)


def _snippet(switches: Sequence[Switch]) -> str:
    return "\n".join(f"export {name}={shlex.quote(value)}" for _, name, value in switches)


TOOL = Tool(
    name=NAME,
    packages=sorted({package for variable in VARIABLES for package in variable.packages}),
    snippet=_snippet,
    before_import={
        name: functools.partial(_note_effects, name)
        for variable in VARIABLES
        for name in variable.modules
    },
    after_import={"numpy": _offer_cpu_features},
)
