"""The driver's view of steps: their declarations, options and source files.

A step is named by a built-in module, by an entry point, or by the absolute path of a user's file.
"""

import ast
import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

import matrix.steps
from matrix.config.job import Scalar
from matrix.errors import InputError, suggestion
from matrix.steps import _own
from matrix.steps._step import TOLERANCE, Option, Package, Step

FOLDER = Path(matrix.steps.__file__).parent
PACKAGE = "_matrix_steps"
"""What the steps' package is called inside a stage, where a user's `matrix` may be installed."""
OWN = f"{PACKAGE}/own"
"""Where a stage has a user's step, and the modules beside it that it imports."""
ENTRY_POINTS = "matrix.steps"
_adapter = cache(TypeAdapter[Scalar])


def declaration(name: str, place: str = "") -> Step:
    """The `STEP` of a step. `place` begins a message about bad input."""
    if name in _built_in():
        step: Step = importlib.import_module(f"matrix.steps.{_module(name)}").STEP
        return step
    path = _own_file(name, place)
    try:
        return _read_declaration(path, path.read_bytes())
    except Exception as error:  # The user's code may raise anything.
        raise InputError(
            f"{place}: the STEP of {path} cannot be read: {error}. It may use only matrix_step, "
            "the standard library and the file's own constants."
        ) from None


def command(name: str) -> tuple[str, ...]:
    """The command that runs a step in its stage, without its options."""
    if name in _built_in():
        return "python", "-m", f"{PACKAGE}.{_module(name)}"
    return "python", "-m", f"{PACKAGE}._own", _own_file(name).stem


def sources(name: str) -> dict[str, Path]:
    """The modules of a step by their paths in its stage. Its key covers these, and no others."""
    if name in _built_in():
        return module_sources(FOLDER / f"{_module(name)}.py")
    path = _own_file(name)
    own = {f"{OWN}/{found.name}": found for found in _with_imports(path, path.parent)}
    return module_sources(FOLDER / "_own.py") | own


def module_sources(path: Path) -> dict[str, Path]:
    """A module of `matrix.steps` with all of those that it imports, by their paths in a stage."""
    found = _with_imports(path, None)
    found |= {module.with_name("__init__.py") for module in found} | {FOLDER / "__init__.py"}
    return {f"{PACKAGE}/{module.relative_to(FOLDER)}": module for module in sorted(found)}


def names() -> list[str]:
    """The built-in steps, and those that installed packages add."""
    return sorted({*_built_in(), *_entry_points()})


def complete(name: str, given: Mapping[str, Scalar], place: str) -> dict[str, Scalar | None]:
    """Validate a step's options. Returns all of them, with defaults, in their declared types."""
    declared = declaration(name).options
    for key in given:
        if key not in declared:
            raise InputError(f'{place}: {name} has no option "{key}". {suggestion(key, declared)}')
    return {
        key: _value(option, given.get(key), f'{place}, option "{key}"')
        for key, option in declared.items()
    }


def for_command(name: str, given: Mapping[str, Scalar], place: str) -> dict[str, Scalar | None]:
    """As `complete`, less the tolerance: that is the judge's, unless a user's step declares it."""
    hidden = TOLERANCE.keys() - (() if is_built_in(name) else declaration(name).options)
    if is_built_in(name) and "rtol" not in declaration(name).options:
        hidden = set()
    options = complete(name, {key: given[key] for key in given if key not in hidden}, place)
    return {key: value for key, value in options.items() if key not in hidden}


def is_built_in(name: str | None) -> bool:
    """Whether a stage's `uses` names one of matrix's own steps."""
    return name in _built_in()


def with_siblings(path: Path) -> list[Path]:
    """A user's Python file, and the modules beside it that it imports, at any depth."""
    return sorted(_with_imports(path, path.parent))


def _value(option: Option, given: Scalar | None, place: str) -> Scalar | None:
    if given is None or given == "":
        if option.required:
            raise InputError(f'{place}: it is required. Give it under "with", or with --set.')
        default: Scalar | None = option.default
        return default
    if option.choices and given not in option.choices:
        advice = suggestion(str(given), option.choices)
        raise InputError(f'{place}: "{given}" is not known. {advice}')
    if option.kind in (str, Path):
        return str(given)
    try:
        value: Scalar = _adapter(option.kind).validate_python(given)
    except ValidationError:
        raise InputError(f'{place}: "{given}" is not of type {option.kind.__name__}.') from None
    return value


@cache
def _built_in() -> list[str]:
    return sorted(path.stem.replace("_", "-") for path in FOLDER.glob("[a-z]*.py"))


def _module(name: str) -> str:
    return name.replace("-", "_")


@cache
def _entry_points() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.module for point in entry_points(group=ENTRY_POINTS)}


def _own_file(name: str, place: str = "") -> Path:
    if name.endswith(".py"):
        if not os.path.isfile(name):  # noqa: PTH113  `is_file` raises for a long name.
            raise InputError(
                f"{place}: there is no file {name}. Paths start from the job's folder."
            )
        if "." in Path(name).stem:
            raise InputError(f"{place}: a module's name has no dots. Rename {name}.")
        return Path(name)
    if name not in _entry_points():
        raise InputError(f'{place}: there is no step "{name}". {suggestion(name, names())}')
    with suppress(ImportError):
        if (spec := find_spec(_entry_points()[name])) and spec.origin:
            return Path(spec.origin)
    raise InputError(f'{place}: the module of the step "{name}" is missing. Install it again.')


@cache
def _read_declaration(path: Path, source: bytes) -> Step:
    """Run only the statements that `STEP` needs, so that no tool under test is imported."""
    body, wanted = ast.parse(source, path).body, {"STEP"}
    kept: list[ast.stmt] = []
    for statement in reversed(body):
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            used = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            if any(name.id in wanted and isinstance(name.ctx, ast.Store) for name in used):
                wanted |= {name.id for name in used}
                kept.append(statement)
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            tops = {module.partition(".")[0] for module in _imported(statement)}
            kept += [statement] * (tops <= {"matrix_step", *sys.stdlib_module_names})
    if not any(isinstance(s, ast.FunctionDef) and s.name == "main" for s in body):
        raise ValueError("the file has no function main()")
    sys.modules["matrix_step"] = _own
    scope: dict[str, Any] = {"__file__": str(path)}
    exec(compile(ast.Module([*reversed(kept)], []), path, "exec"), scope)
    if not isinstance(step := scope.get("STEP"), Step):
        raise ValueError("the file has no STEP = Step(...)")
    is_sound = all(isinstance(p, Package) and not isinstance(p.names, str) for p in step.packages)
    if not (is_sound and all(isinstance(option, Option) for option in step.options.values())):
        raise ValueError('write packages=[Package(["name"])] and options={"name": Option(int)}')
    return step


def _with_imports(path: Path, beside: Path | None) -> set[Path]:
    """The file and all that it imports, at any depth: relatively, or from the folder `beside`."""
    found = [path]
    for module in found:
        for name in _all_imported(module.read_bytes()):
            level = len(name) - len(name.lstrip("."))
            folder = module.parents[level - 1] if level else beside
            file = (name[level:].replace(".", "/") if level else name) + ".py"
            if folder and (other := folder / file).is_file() and other not in found:
                found.append(other)
    return set(found)


@cache
def _all_imported(source: bytes) -> list[str]:
    with suppress(SyntaxError, ValueError):  # Its stage will say so.
        return [name for node in ast.walk(ast.parse(source)) for name in _imported(node)]
    return []


def _imported(node: ast.AST) -> Iterator[str]:
    """The modules that a statement imports. Those of a relative import begin with its dots."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        modules = [node.module] if node.module else [alias.name for alias in node.names]
        yield from ("." * node.level + module for module in modules)
