"""Tells a credential by the name of the variable or flag that holds it."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

SHORTEST_SECRET = 6
MASK = "<secret>"
SECRET_NAME = re.compile(
    r"((^|_)(TOKEN|SECRET|CREDENTIALS?)|PASS(WORD|WD|PHRASE)|(API|ACCESS|PRIVATE)_?KEY)(_|$)"
    r"|_(KEY|PASS|PWD)$"
)
HARMLESS = re.compile(
    r"(^|_)((BOS|EOS|PAD|UNK|SEP|CLS|MASK|START|STOP|END|SPECIAL)_TOKEN"
    r"|TOKEN_(IDS?|TYPE|COUNT|LIMIT)"
    r"|(CACHE|SORT|INPUT|OUTPUT|LABEL|TEXT|MODEL|SIGNATURE)_KEY"
    r"|(FORWARD|BACKWARD|OPT|ENABLE|DISABLE|SKIP)_PASS)(?=_|$)"
)
"""What tokenizers, models and compilers mean by the same words."""


def is_secret_name(name: str) -> bool:
    """Whether a variable of this name probably holds a credential."""
    return bool(SECRET_NAME.search(HARMLESS.sub("", name.upper())))


def masked(log: str, variables: Mapping[str, str]) -> str:
    """The log without the values of those variables that look like credentials."""
    values = [value.strip() for name, value in variables.items() if is_secret_name(name)]
    # The longest first, since one may hold another.
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= SHORTEST_SECRET:
            log = log.replace(value, MASK)
    return log


def typed_secrets(command: Sequence[str]) -> list[tuple[str, str]]:
    """The credentials that are written out in a command, each named as a variable would be."""
    return [
        (name, value)
        for name, value in _settings(command)
        if is_secret_name(name) and value and not re.match(r"\$[A-Z_{(]", value)
    ]


def _settings(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each `--a-flag value`, `--a-flag=value` and `NAME=value`, in a shell's script too."""
    for word, following in pairwise([*words, "--"]):
        if match := re.fullmatch(r"--([\w-]+)(?:=(.*))?", word, re.DOTALL):
            if match[2] is not None or not following.startswith("--"):
                value = following if match[2] is None else match[2]
                yield match[1].replace("-", "_").upper(), value
        elif len(inner := _split(word)) > 1:
            yield from _settings(inner)
        elif match := re.fullmatch(r"([A-Z][A-Z\d_]*)=(.*)", word):
            yield match[1], match[2]


def _split(script: str) -> list[str]:
    lexer = shlex.shlex(script, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        return list(lexer)
    except ValueError:
        return script.split()
