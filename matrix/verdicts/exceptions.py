"""The gist of one Python exception, from its line and the rest of its message."""

import re

from matrix.verdicts.lines import Lines, is_chatter, is_vague
from matrix.verdicts.noise import without_noise

MAX_MESSAGE_LINES = 500

_EXCEPTION = re.compile(r"(?P<type>[A-Za-z_][\w.<>]*+)(?::\s*+(?P<text>.*)|$)")
_INNER = re.compile(r"\s*+(?:[\w.]*(?:Error|Exception): \S|Original error was: )")
_WRAPPER = re.compile(
    r"in (?:user|converted) code:|Graph execution error|Traceback \(most recent call last\)"
    r"|Exception encountered when calling|Caught \w+ in "
)
_SCAFFOLD = re.compile(
    r"""\s*+(?:File\ "|Detected\ at\ node|Node:\ '|Stack\ trace|\[bt\]|\d++:\ |at\ /"""
    r"|\(?\d++\)?\ root\ error|Call\ arguments|Arguments\ received|\[\[)",
    re.VERBOSE,
)


def is_exception_line(line: str) -> bool:
    return _EXCEPTION.match(line) is not None


def text_of(line: str) -> str:
    """The first line of the exception's message, without its type."""
    match = _EXCEPTION.match(line)
    return (match["text"] or "") if match else line


def leads_on(line: str) -> bool:
    """Whether this first line says too little, so that the fault is in those that follow."""
    if ":" not in line and is_exception_line(line):
        return False
    text = text_of(line)
    return not text or text.endswith(":") or is_vague(text) or bool(_WRAPPER.search(text))


def gist_of(message: Lines) -> str:
    """The type and the telling part of an exception whose first line is `message[0]`."""
    line, *rest = message[:MAX_MESSAGE_LINES]
    match = _EXCEPTION.match(line)
    if match is None:
        return without_noise(line)
    text = text_of(line)
    if leads_on(line) and (detail := _detail(rest)):
        text = detail if _WRAPPER.search(text) else f"{text} {detail}"
    name = _short(match["type"])
    text = text.strip().removeprefix(f"{name}: ")
    return without_noise(f"{name}: {text}" if text else name)


def _short(qualified: str) -> str:
    """Classes move between modules; but `error` says nothing without its module."""
    name = qualified.rpartition(".")[2]
    return qualified if name.lower() == "error" else name


def _detail(rest: Lines) -> str:
    """The innermost exception that a wrapper quotes, or else its first line of prose."""
    inner = [index for index, line in enumerate(rest) if _INNER.match(line)]
    prose = _prose(rest[inner[-1] :] if inner else rest)
    if inner and _WRAPPER.search(prose[0]) and len(prose) > 1:
        return f"{prose[0].partition(':')[0]}: {prose[1]}"
    return next((line for line in prose if not _WRAPPER.search(line)), "")


def _prose(lines: Lines) -> list[str]:
    """These lines without the stack frames that are quoted among them."""
    prose = []
    frame_indent = None
    for line in lines:
        indent = len(line) - len(line.lstrip())
        if frame_indent is not None and indent > frame_indent:
            continue
        frame_indent = indent if _SCAFFOLD.match(line) else None
        if frame_indent is None and (_INNER.match(line) or not is_chatter(line.strip())):
            prose.append(line.strip())
    return prose
