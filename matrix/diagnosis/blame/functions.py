"""Without a repository: the functions of a traceback that differ between the two releases."""

import ast
import warnings
from collections.abc import Iterable
from difflib import unified_diff
from pathlib import Path

from matrix.db.read import Row
from matrix.diagnosis.blame.clues import LoggedFrame
from matrix.diagnosis.blame.package import InstalledRelease

MODULE = "<module>"
MAX_FUNCTIONS, MAX_DIFF_LINES = 10, 60
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def changed_functions(
    frames: Iterable[LoggedFrame], before: InstalledRelease, after: InstalledRelease
) -> list[Row]:
    """Each such function with its file and its diff, the innermost first."""
    names = [name for name in sorted({*before.files, *after.files}) if name.endswith(".py")]
    places = dict.fromkeys(
        (name, frame.function)
        for frame in frames
        for name in names
        if frame.function and f"/{frame.path}".endswith(f"/{name}") and frame.is_in(name)
    )
    found = []
    for name, function in places:
        old, new = (_definitions(release.files.get(name), function) for release in (before, after))
        for qualified in sorted({*old, *new}):
            one, other = old.get(qualified, ""), new.get(qualified, "")
            if one != other:
                first, second = (f"{name} {release.version}" for release in (before, after))
                diff = list(
                    unified_diff(one.splitlines(), other.splitlines(), first, second, lineterm="")
                )
                lines = [*diff[:MAX_DIFF_LINES], *["..."] * (len(diff) > MAX_DIFF_LINES)]
                found.append({"file": name, "name": qualified, "diff": "\n".join(lines)})
    return found[:MAX_FUNCTIONS]


def _definitions(path: Path | None, function: str) -> dict[str, str]:
    """The code of each function of this name in a file, without its comments and layout."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes() if path else b"")
    except (SyntaxError, ValueError):
        return {}
    if function == MODULE:
        own = (node for node in tree.body if not isinstance(node, (*FUNCTIONS, ast.ClassDef)))
        return {MODULE: "\n".join(map(ast.unparse, own))}
    found = {}

    def walk(node: ast.AST, prefix: str) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, FUNCTIONS) and child.name == function:
                found[prefix + function] = ast.unparse(child)
            is_scope = isinstance(child, (*FUNCTIONS, ast.ClassDef))
            walk(child, f"{prefix}{getattr(child, 'name', '')}." if is_scope else prefix)

    walk(tree, "")
    return found
