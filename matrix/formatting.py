"""Values and counts as they are written in messages."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def short(value: str) -> str:
    """The value with each commit hash in it cut to ten characters."""
    return re.sub(r"\b([0-9a-f]{10})[0-9a-f]{30}\b", r"\1", value)


def describe(values: Mapping[str, str]) -> str:
    """A cell's values on one line, such as "onnx=1.17.0 opset=11"."""
    return " ".join(f"{name}={short(value)}" for name, value in values.items())


def count(number: int, noun: str) -> str:
    """A number with its noun, such as "1 cell" or "1,200 cells"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def tally(words: Iterable[str], most: int | None = None) -> str:
    """How often each word occurs, the commonest first, such as "32 pass, 8 fail"."""
    return ", ".join(f"{number:,} {word}" for word, number in Counter(words).most_common(most))


def cell_tally(statuses: Sequence[str]) -> str:
    """A count of cells by status, such as "40 cells (32 pass, 8 fail)"."""
    return count(len(statuses), "cell") + f" ({tally(statuses)})" * bool(statuses)


def clip(text: str, most: int) -> str:
    """The text, cut with an ellipsis if it has more than `most` characters."""
    return text if len(text) <= most else f"{text[: most - 1]}…"


def error_line(signature: str, message: str | None) -> str:
    """An error on one line for people: its real message, since a signature has `<n>` and the like.

    A signature stands in only where it is true to the letter, and says more in that room: with the
    place of a bare `AssertionError`, or as the gist of many lines.
    """
    text = printable(message or signature)
    if text.startswith("mismatch: "):
        text = text.replace("\n", "; ")  # A judge writes one statement on each line.
    line = " ".join(text.split())
    is_gist = "\n" in (message or "") and signature.removesuffix(" ...") in line
    is_better = (line in signature or is_gist) and not re.search(r"<\w+>", signature)
    return printable(signature) if is_better else clip(line, 400)


def error_of(row: Mapping[str, Any]) -> str:
    """`error_line` for a stored cell, attempt or finding."""
    return error_line(row["signature"], row["message"])


def printable(text: str) -> str:
    """The text without the control sequences by which a stage's output could drive the terminal."""
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def format_bytes(size: float) -> str:
    """A size in MB or GB."""
    return f"{size / (1 << 30):,.1f} GB" if size >= 1 << 30 else f"{size / (1 << 20):.0f} MB"


def size_of(size: object) -> int:
    """In bytes. `2GB` and `2g` mean 2 GiB, as they do to Docker."""
    match = re.fullmatch(r"(?i)\s*(\d{0,20}\.?\d{1,20})\s*(?:([kmgtp])i?)?b?\s*", str(size))
    if not match:
        raise ValueError(f"{size!r:.80} is no size. Write one such as 2GB")
    return int(float(match[1]) * 1024 ** " kmgtp".index((match[2] or " ").lower()))
