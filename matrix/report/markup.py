"""Text in Markdown, set as code so that no markup, link or @mention in it takes effect."""

import re

from matrix.words import printable


def code(text: str) -> str:
    line = " ".join(printable(text).split()) or " "
    fence, space = _fence(line, 1), " " * ("`" in line)
    return f"{fence}{space}{line}{space}{fence}"


def block(text: str, language: str = "text") -> str:
    lines = printable(text).rstrip()
    return f"{_fence(lines, 3)}{language}\n{lines}\n{_fence(lines, 3)}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
