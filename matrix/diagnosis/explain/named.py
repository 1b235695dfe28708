"""What a failure's own error says of its place: a node of the model, or a package's function."""

import re
from pathlib import PurePosixPath

from matrix.db.read import Row
from matrix.diagnosis.explain.question import Explanation, NoExplanation, Question
from matrix.failures.tracebacks import Frame, tracebacks_in

NODES = (
    r"while running (?P<operator>\w+) node\. Name:'(?P<name>[^']*)'",
    r"[Nn]ode \((?P<name>[^()]*)\) Op \((?P<operator>\w+)\)",
    r"for (?P<operator>\w+)\(\d+\) node with name '(?P<name>[^']*)'",
    r"\(op_type:(?P<operator>\w+), node name: ?(?P<name>[^()]*)\)",
    r"Name: (?P<name>\S*) OpType: (?P<operator>\w+)",
    r'In Node, \("(?P<name>[^"]*)", (?P<operator>\w+),',
    r"\[\[(?:\{\{)?node (?P<name>[^\s}\]]+)(?P<operator>)",
)
"""How ONNX Runtime, ONNX and TensorFlow name the node that they could not load or run."""
WRAPPERS = ("onnxruntime.capi.", "onnxruntime_inference_collection")
"""Every error of the native library is raised in these, so they tell nothing."""


def named_by_error(question: Question) -> Explanation:
    """The node or function that the stored error names. Nothing is run."""
    failure = question.case.bad.failures[0]
    if node := node_named_in(failure["message"] or ""):
        name, operator = node
        facts = {"operator": operator or None, "index": None, "nodes": [name] * bool(name)}
        return _answer(question, "node" if name else "operator", name or operator, facts)
    tracebacks = [t for t in tracebacks_in(failure["log"].splitlines()) if not t.is_aside]
    for frame in tracebacks[-1].frames[-1:] if tracebacks else ():
        module = _module_of(frame)
        is_place = module and frame.function != "<module>" and not module.startswith(WRAPPERS)
        if is_place and _is_suspected(module, question):
            return _answer(question, "function", f"{module}.{frame.function}", {"nodes": []})
    raise NoExplanation("its error names no node, nor a function of a package that is the cause.")


def node_named_in(message: str) -> tuple[str, str] | None:
    """The name and the operator of the node that an error is about. One of them may be empty."""
    found = next(filter(None, (re.search(pattern, message) for pattern in NODES)), None)
    return found and (found["name"], found["operator"])


def _answer(question: Question, kind: str, name: str, facts: Row) -> Explanation:
    figures = dict.fromkeys(("before", "after", "share"))
    suspect = {"kind": kind, "name": name, **facts, **figures}
    return Explanation(suspects=[suspect], sides=[side.label for side in question.case.sides])


def _module_of(frame: Frame) -> str:
    """Empty unless the frame is in an installed package."""
    _, found, file = frame.file.rpartition("/site-packages/")
    parts = PurePosixPath(file).with_suffix("").parts if found else ()
    return ".".join(part for part in parts if part != "__init__")


def _is_suspected(module: str, question: Question) -> bool:
    """A package's module is taken to be named like it, less a prefix or a suffix such as `-cpu`."""
    finding, top = question.case.finding or {}, module.partition(".")[0].lower()
    causes = [item["package"] for item in finding.get("cause", ())]
    names = causes or list(question.case.bad.cell["axes"])
    is_check = re.search(r"(^|\.)_?(py)?test(ing)?(\.|$)", module)
    return not is_check and any(top in (n.replace("-", "_"), *n.split("-")) for n in names)
