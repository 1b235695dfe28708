"""Compile a TFLite model with edgetpu_compiler, and read how much of it reached the Edge TPU."""

import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Dict, List, NamedTuple, Sequence

from ._children import end_unless_zero
from ._step import (
    Option,
    Step,
    fail,
    need,
    options,
    output,
    record,
    record_size,
    skip,
    timed,
    unplaceable,
)

STEP = Step(
    packages=[],
    options={"min_mapped": Option(float, 0.0), "min_runtime_version": Option(int)},
)

COMPILER = "edgetpu_compiler"
MAPPED = "Mapped to Edge TPU"


class Row(NamedTuple):
    """A row of the compiler's table of operators."""

    operator: str
    number: int
    status: str


def main() -> None:
    given = options()
    if not 0 <= given.min_mapped <= 1:
        skip(f"min_mapped is a share of the operations, from 0 to 1, not {given.min_mapped:g}")
    if shutil.which(COMPILER) is None:
        unplaceable(
            f"{COMPILER} is not on PATH. Run `matrix images build edgetpu` and give this stage "
            '`image = "edgetpu"`, or name a folder that holds it in a `folders` axis'
        )
    compiled = output("model_edgetpu.tflite")
    flags = ["-s", "-o", str(compiled.parent)]
    if given.min_runtime_version is not None:
        flags += ["-m", str(given.min_runtime_version)]
    printed = _compile([COMPILER, *flags, str(need("model.tflite"))])
    if not compiled.exists():
        fail(f"{COMPILER} exited 0 but wrote no {compiled.name}")
    record_size(compiled)
    rows = _table(_text(compiled.with_suffix(".log"))) or _table(printed)
    if rows:
        _judge(rows, given.min_mapped)
    elif given.min_mapped:
        skip(f"{COMPILER} gave no table of operators, so min_mapped cannot be checked")


def _compile(command: Sequence[str]) -> str:
    with timed("compile_seconds"):
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    sys.stdout.buffer.write(done.stdout)
    end_unless_zero(done.returncode)
    return done.stdout.decode(errors="replace")


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def _table(text: str) -> List[Row]:
    parts = re.split(r"^Operator +Count +Status *$", text, maxsplit=1, flags=re.MULTILINE)
    rows = re.findall(r"^(\S+) +(\d+) +(\S.*?) *$", "".join(parts[1:]), flags=re.MULTILINE)
    return [Row(operator, int(number), status) for operator, number, status in rows]


def _judge(rows: Sequence[Row], min_mapped: float) -> None:
    counts: Dict[str, int] = Counter()
    for row in rows:
        counts["mapped_" + row.operator] += row.number if row.status == MAPPED else 0
        counts["unmapped_" + row.operator] += 0 if row.status == MAPPED else row.number
    total = sum(row.number for row in rows)
    mapped = sum(row.number for row in rows if row.status == MAPPED)
    record(mapped_ops=mapped, unmapped_ops=total - mapped, mapped_share=mapped / total, **counts)
    if mapped / total < min_mapped:
        left = "; ".join(f"{row.operator}: {row.status}" for row in rows if row.status != MAPPED)
        fail(
            f"{mapped} of {total} operations were mapped to the Edge TPU, below min_mapped. {left}"
        )


if __name__ == "__main__":
    main()
