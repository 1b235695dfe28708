"""Values and counts as they are written in messages."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence


def short(value: str) -> str:
    """A commit by its first characters; anything else as it is."""
    return re.sub(r"\b([0-9a-f]{10})[0-9a-f]{30}\b", r"\1", value)


def describe(values: Mapping[str, str]) -> str:
    return " ".join(f"{name}={short(value)}" for name, value in values.items())


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def tally(words: Iterable[str], most: int | None = None) -> str:
    """Such as "32 pass, 8 fail"."""
    return ", ".join(f"{number:,} {word}" for word, number in Counter(words).most_common(most))


def cell_tally(statuses: Sequence[str]) -> str:
    """Such as "40 cells (32 pass, 8 fail)"."""
    return count(len(statuses), "cell") + f" ({tally(statuses)})" * bool(statuses)


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def printable(text: str) -> str:
    """The text without the control sequences by which a stage's output could drive the terminal."""
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
