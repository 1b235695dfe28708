"""What a stranger relies on: each class has a name of its own, and says what it is."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1] / "matrix"
MODULES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name
        for tree in MODULES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def undocumented(path):
    """Its classes, and those of its functions and methods whose names another module uses."""
    used = {name for other, names in USED.items() if other != path for name in names}
    for node in MODULES[path].body:
        is_class = isinstance(node, ast.ClassDef)
        for part in [node, *(node.body if is_class and not node.bases else ())]:
            is_called = isinstance(part, FUNCTIONS) and part.name in used and part.name[0] != "_"
            is_due = (is_called and part.name != "main") or isinstance(part, ast.ClassDef)
            if is_due and not ast.get_docstring(part) and not is_implementation(node, part):
                yield f"{path}: {part.name}"


def is_implementation(owner, method):
    """A method that a protocol describes needs no second docstring."""
    return owner is not method and any(
        method.name in names and len(names & {getattr(m, "name", "") for m in owner.body}) > 2
        for names in PROTOCOLS
    )


USED = {
    path: {
        node.attr if isinstance(node, ast.Attribute) else node.name
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute | ast.alias)
    }
    for path, tree in MODULES.items()
}
PROTOCOLS = [
    {part.name for part in node.body if isinstance(part, FUNCTIONS)}
    for tree in MODULES.values()
    for node in tree.body
    if isinstance(node, ast.ClassDef) and "Protocol" in map(ast.unparse, node.bases)
]


def test_classes_and_what_other_modules_call_have_docstrings():
    assert [name for path in sorted(MODULES) for name in undocumented(path)] == []
