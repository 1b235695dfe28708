"""Diagnostics of compilers and linkers."""

import re

from matrix.verdicts.lines import NEARBY, Clue, Lines, is_relay, statements
from matrix.verdicts.noise import without_noise

# The gist leaves the place out: it is often in generated code.
_DIAGNOSTIC = re.compile(
    r"""
    ^\S+?:\d++(?::\d++)?:\ (?:fatal\ )?(?P<located>(?:internal\ compiler\ )?error:\ .+)
    | ^loc\(.{0,2000}?\):\ (?P<mlir>error:\ .+)
    | (?:undefined\ reference\ to|multiple\ definition\ of)\ \S.*
    | (?<=ld:\ )(?:cannot\ find|error:)\ .+
    | ^Internal\ compiler\ error.* | ^LLVM\ ERROR:\ .+
    """,
    re.VERBOSE,
)
_SUGGESTION = re.compile(r"; did you mean .*| \[-W[\w=,+-]++\]$")
_QUOTES = str.maketrans(dict.fromkeys("\u2018\u2019`", "'"))


def diagnostic_in(lines: Lines) -> Clue | None:
    """The first error, from which the others tend to follow; none if the program went on."""
    found = [
        (index, match)
        for index, line in enumerate(lines)
        if not is_relay(line) and (match := _DIAGNOSTIC.search(line))
    ]
    if not found or len(_beside_excerpts(lines[found[-1][0] + 1 :])) > NEARBY:
        return None
    index, match = found[0]
    text = _SUGGESTION.sub("", match["located"] or match["mlir"] or match[0])
    return Clue(without_noise(text.translate(_QUOTES)), lines[index])


def _beside_excerpts(lines: Lines) -> list[str]:
    """The statements that are not the source or the operations which a diagnostic quotes."""
    return [line for line in statements(lines) if not line.startswith(("%", "^", '"', "}", "#"))]
