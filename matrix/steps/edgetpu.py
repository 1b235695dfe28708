"""Compile a TFLite model with edgetpu_compiler, and read how much of it reached the Edge TPU."""

import re
import shlex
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
    options={
        "min_mapped": Option(float, 0.0),
        "min_runtime_version": Option(int),
        "flags": Option(str, ""),
    },
)

COMPILER = "edgetpu_compiler"
MAPPED = "Mapped to Edge TPU"
NO_TIMER = 1_000_000
"""Seconds for the compiler's own timer, so that only the stage's `timeout` ends it."""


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
    flags += _own_flags(given.flags)
    if not _has_flag(flags, "t", "timeout_sec") and _has_timer():
        flags += ["-t", str(NO_TIMER)]
    printed = _compile([COMPILER, *flags, str(need("model.tflite"))])
    if not compiled.exists():
        end_unless_zero(int(printed.rstrip().endswith("Compilation failed!")))
        fail(f"{COMPILER} exited 0 but wrote no {compiled.name}")
    record_size(compiled)
    rows = _table(_text(compiled.with_suffix(".log"))) or _table(printed)
    if rows:
        _judge(rows, given.min_mapped)
    elif given.min_mapped:
        skip(f"{COMPILER} gave no table of operators, so min_mapped cannot be checked")


def _own_flags(text: str) -> List[str]:
    try:
        flags = shlex.split(text)
    except ValueError as error:
        skip(f"flags cannot be split as a shell would: {error}")
    if _has_flag(flags, "o", "out_dir") or _has_flag(flags, "n", "num_segments"):
        skip("flags cannot hold -o or -n: later stages read one model, from this step's folder")
    return flags


def _has_flag(flags: Sequence[str], letter: str, name: str) -> bool:
    """Whether an option is among the flags, alone or after letters that take no value."""
    return any(re.match(f"-[sad]*{letter}|--{name}", flag) for flag in flags)


def _has_timer() -> bool:
    """Whether it is 16.0 or later. Those stop after 180 s, and earlier ones refuse -t."""
    said = subprocess.run([COMPILER, "--version"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    version = re.search(rb"Compiler version (\d+)", said.stdout)
    return bool(version and int(version.group(1)) >= 16)


def _compile(command: Sequence[str]) -> str:
    """Run the compiler with its output in the log as it comes, so that a timeout keeps it."""
    lines = []
    with timed("compile_seconds"):
        child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        for line in child.stdout or ():
            sys.stdout.buffer.write(line)
            lines.append(line)
        code = child.wait()
    printed = b"".join(lines).decode(errors="replace")
    if 0 < code < 128:  # Google's launcher is a shell script, which reports a signal as more.
        _spare_the_release(printed)
    end_unless_zero(code)
    return printed


def _spare_the_release(printed: str) -> None:
    """End as a skip if the compiler stopped because of the flags that it was given."""
    refusal = re.search(r"(invalid|unrecognized) option.*|option.* requires an argument.*", printed)
    if refusal:
        skip(f"this {COMPILER} does not take these flags: {refusal.group(0)}")
    timers = re.findall(r"timeout timer of (\d+) seconds", printed)
    if len(timers) > printed.count("completed within timeout period"):
        skip(f"{COMPILER} did not finish within its -t of {timers[0]} seconds")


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
