"""What the user asks of the judging of outputs: a reference, a tolerance, and `--check`."""

import ast
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from matrix.errors import InputError, suggestion
from matrix.steps.judging.names import FIGURES

CONDITION = re.compile(r"\s*([\w.]+)\s*(<=|>=|==|<|>)\s*(\S+)\s*")
EXAMPLES = 'Write "cosine>=0.999", or judge.py:close_enough for a function of your own.'


@dataclass(frozen=True, kw_only=True)
class JudgingRules:
    """The flags that decide how outputs are judged. With none, the tolerance fits the model."""

    reference: str | None = None
    """The user's file or folder, where no built-in step hands it on."""
    rtol: float | None = None
    atol: float | None = None
    checks: tuple[tuple[str, str, float], ...] = ()
    """A figure, a comparison and a limit, such as `cosine >= 0.999`."""
    file: Path | None = None
    function: str | None = None
    """The user's own check, in `file`."""
    packages: tuple[str, ...] = ()
    """What that function may import."""

    @property
    def is_given(self) -> bool:
        """Whether the user gave any of these flags."""
        return self != JudgingRules()

    def with_tolerance(self, options: Mapping[str, object], place: str) -> "JudgingRules":
        """These rules with the `rtol` and `atol` among a stage's options, if it has them."""
        rtol, atol = (_tolerance(options.get(name), name, place) for name in ("rtol", "atol"))
        return replace(
            self,
            rtol=self.rtol if rtol is None else rtol,
            atol=self.atol if atol is None else atol,
        )


def with_checks(rules: JudgingRules, texts: Sequence[str], packages: Sequence[str]) -> JudgingRules:
    """Add each `--check` to the rules. `packages` are the requirements for every stage."""
    for text in texts:
        file, colon, function = text.rpartition(":")
        if not (colon and file.endswith(".py")):
            rules = replace(rules, checks=(*rules.checks, _condition(text)))
        elif rules.function:
            raise InputError(f'--check "{text}": give only one function. It may call the others.')
        else:
            given = Path.cwd() / os.path.expanduser(file)  # noqa: PTH111  No error for ~nobody.
            path = _file_with(function, given, f'--check "{text}"')
            rules = replace(rules, file=path, function=function, packages=tuple(packages))
    return rules


def _condition(text: str) -> tuple[str, str, float]:
    if not (match := CONDITION.fullmatch(text)):
        raise InputError(f'--check "{text}": it is no condition. {EXAMPLES}')
    if match[1] not in FIGURES:
        raise InputError(
            f'--check "{text}": there is no figure "{match[1]}". {suggestion(match[1], FIGURES)}'
        )
    if (limit := _number(match[3])) is None:
        raise InputError(f'--check "{text}": "{match[3]}" is no number. {EXAMPLES}')
    if match[1] in ("share", "cosine", "top1") and limit > 1:
        raise InputError(f'--check "{text}": {match[1]} is at most 1. Write 0.99 for 99%.')
    return match[1], match[2], limit


def _file_with(function: str, path: Path, place: str) -> Path:
    """The file is only parsed here, since the driver runs none of the user's code."""
    try:
        tree = ast.parse(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"{place}: {path} cannot be read: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{place}: {path} is not Python: {error}.") from None
    defined = [node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    bound = {n.asname or n.name for n in ast.walk(tree) if isinstance(n, ast.alias)}
    bound |= {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if function not in {*defined, *bound}:
        raise InputError(f'{place}: it has no "{function}". {suggestion(function, defined)}')
    return path


def _tolerance(given: object, name: str, place: str) -> float | None:
    if given is None or given == "":
        return None
    if (number := _number(str(given))) is None or number < 0:
        raise InputError(f'{place}, option "{name}": "{given}" is no number of 0 or more.')
    return number


def _number(text: str) -> float | None:
    try:
        return None if math.isnan(number := float(text)) else number
    except ValueError:
        return None
