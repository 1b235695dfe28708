"""Runs the manual's commands, and holds the output that it shows against what they print.

Shown output is a run of whole lines of stdout, in which `…` stands for what is left out. Spacing,
empty lines and the figures of `VARIES` need not match.
"""

import os
import re

from tests.conftest import EXECUTABLE, finish

RUN_JOBS = ("run", "bisect", "compare", "nightly", "schedule")
VARIES = (
    r"[\d.,]+ (s|ms|MB|kB)\b( \(n=\d+\))?( \([+-][\d.]+%\))?",
    r"[\d.]+( \(([\d.]+ to [\d.]+|no interval yet)\))? +(faster|slower|same|cannot tell)",
    r"([\d.]+ to )?[\d.]+ times",
    r"\d+ of \d+",
    r"\d+ rounds",
    r"(?<=confidence )[\d.]+%|(?<=about )\d+%|(?<=flaky )\d+%",
    r"(?<=--cell )\d+",
)
"""Measurements, counts of repeats, and the numbers that cells get in the order of their ending."""


def without_compile_seconds(printed):
    """Cut from a comparison the column that it has only if the times happen to differ."""
    lines, start, end = [], 0, 0
    for line in printed.splitlines():
        if title := re.search(r"(?<=  )compile_seconds  +", line):
            start, end = title.span()
        elif not line.strip():
            start = end = 0
        lines.append(line[:start] + line[end:])
    return "\n".join(lines)


def is_excerpt(shown, printed):
    def steady(text):
        text = re.sub("|".join(VARIES), "#", text)
        return "".join(f"{' '.join(line.split())}\n" for line in text.splitlines() if line.strip())

    pattern = "".join(
        r"(.*\n)*?" if line == "…" else ".*".join(map(re.escape, line.split("…"))) + r"\n"
        for line in steady(shown).splitlines()
    )
    return bool(re.search(f"(?m)^{pattern}", steady(without_compile_seconds(printed))))


def follow_block(command, block, code=0):
    """Run a block's lines, and check the output that the manual shows after it."""
    printed = "".join(follow(command, line, code).stdout for line in block.lines if line.is_run)
    if shown := block.output:
        assert is_excerpt(shown.text, printed), f"{shown} is not what is printed:\n{printed}"


def follow(command, line, code):
    """Run a line as a reader would, but with the fixture's index, sandbox and Python."""
    program, verb, *rest = line.words
    if program == "matrix":
        done = command.plain(verb, *command.flags * (verb in RUN_JOBS), *rest)
    else:
        done = finish(command.spawn(*line.words, PATH=f"{EXECUTABLE.parent}:{os.environ['PATH']}"))
    assert done.code == code, f"{line}\n{done.stdout}\n{done.stderr}"
    if line.redirected_to:
        command.write(line.redirected_to, done.stdout)
    return done
