"""Finds Python's tracebacks in a log, and the gist of each exception."""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePosixPath

from matrix.failures.lines import (
    NEARBY,
    ErrorText,
    Lines,
    is_chatter,
    is_complaint,
    is_labelled_error,
    is_vague,
    statements,
)
from matrix.failures.noise import without_noise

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
_HEADER = "Traceback (most recent call last):"
_GROUP_HEADER = "+ Exception Group " + _HEADER
_CAUSE = "The above exception was the direct cause"
_CONTEXT = "During handling of the above exception"
_FRAME = re.compile(r'  File "(?P<file>[^"]*+)", line \d++(?:,? in (?P<function>.+))?')
_QUOTING = re.compile(r"^E?[\s|]++$|Exception Group $|Error: $")
_ASIDE = re.compile(r"Exception ignored |Error in atexit|Exception in thread ")
_HARMLESS = re.compile(r"(?i)ignor|continuing|fall(?:ing)? ?back|retrying|optional")
_ONE_LINERS = ("ModuleNotFoundError", "FileNotFoundError", "KeyError", "ZeroDivisionError")
_OUTERMOST = ("<module>", "_run_module_as_main", None)
_GROUP_MEMBER = re.compile(r" *+\| (?!Traceback|Exception Group|The above|During|.*sub-exc)(\w.*)")


@dataclass(frozen=True)
class Frame:
    """One frame of a traceback."""

    file: str
    function: str | None
    source: str = ""

    @property
    def place(self) -> str:
        """The file and function. No line number, since every release moves lines."""
        path = PurePosixPath(self.file)
        package = f"{path.parent.name}/" if path.name == "__init__.py" else ""
        return f"{package}{without_noise(path.name)}:{self.function}"


@dataclass(frozen=True)
class Traceback:
    """One traceback in a log, with its exception's message."""

    start: int
    """The index of its first line in the log."""
    preamble: str
    """The last line before it that is not blank."""
    frames: list[Frame]
    message: Lines
    """The exception's line and all up to the next traceback: nothing marks a message's end."""
    is_aside: bool
    """Whether it came from a finaliser or a thread, which set no exit code."""

    def was_survived(self, exit_code: int | None) -> bool:
        """Whether the program went on to fail in another way."""
        later = statements(self.message[1:])
        if not later:
            return False
        is_caught = self._was_caught(exit_code)
        has_paragraphs = any(not line[:1].strip() for line in self.message[1:NEARBY])
        if not is_caught and (has_paragraphs or _says_little(self.message[0])):
            # All of it may be one long message, unless a step has had the last word.
            return later[-1].startswith("error: ") and not _says_little(self.message[0])
        if len(later) > NEARBY or any(map(_HARMLESS.search, (self.preamble, later[0]))):
            return True
        is_new_error = is_labelled_error(later[-1]) or (is_caught and is_complaint(later[-1]))
        return is_new_error and not is_vague(later[-1])

    def _was_caught(self, exit_code: int | None) -> bool:
        """For a traceback with more after it. False means only that nothing shows it."""
        return (
            exit_code not in (1, None)
            or any(frame.function not in _OUTERMOST for frame in self.frames[:1])
            or self.preamble.startswith("ERROR:")
            or self.message[0].startswith(_ONE_LINERS)
        )

    @property
    def gist(self) -> str:
        """The exception without noise, and its place if it has no message."""
        members = [match[1] for line in self.message if (match := _GROUP_MEMBER.match(line))]
        if members:
            gists = {gist_of([m]) for m in members if _is_exception_line(m)}
            return f"{self.message[0].partition(':')[0]}: {'; '.join(sorted(gists))}"
        gist = gist_of(self.message)
        if ":" in gist or not self.frames:
            return gist
        frame = self.frames[-1]
        if gist == "AssertionError" and frame.source:
            return f"{gist} in {frame.place}: {frame.source.partition('  #')[0]}"
        return f"{gist} in {frame.place}"


def tracebacks_in(lines: Lines) -> list[Traceback]:
    """Every traceback in a log, in order."""
    starts = [index for index in range(len(lines)) if _starts_one(lines, index)]
    found: list[Traceback] = []
    for start, end in pairwise([*starts, len(lines)]):
        preamble = next((line for line in reversed(lines[max(start - 2, 0) : start]) if line), "")
        is_chained = bool(found) and preamble.startswith((_CAUSE, _CONTEXT))
        is_aside = found[-1].is_aside if is_chained else bool(_ASIDE.match(preamble))
        frames, message = _frames_and_message(lines[start:end])
        if message:
            found.append(Traceback(start, preamble, frames, message, is_aside))
    return found


def error_of_tracebacks(tracebacks: list[Traceback]) -> ErrorText:
    """The error of the last traceback, with the root of its chain where that says more."""
    last = root = tracebacks[-1]
    says_little = _says_little(last.message[0]) or not _text_of(last.message[0])
    links = (_CAUSE, _CONTEXT) if says_little else (_CAUSE,)
    for earlier in reversed(tracebacks[:-1]):
        if not root.preamble.startswith(links):
            break
        root = earlier
    gist, message = last.gist, "\n".join(last.message)
    if root is not last and _text_of(root.gist) not in gist:
        return ErrorText(f"{gist}, from {root.gist}", f"{message}\ncaused by {root.message[0]}")
    return ErrorText(gist, message)


def _starts_one(lines: Lines, index: int) -> bool:
    line = lines[index]
    if line.endswith(_HEADER):
        # An unfinished progress bar may come before the header; a margin or a type means a quote.
        before = line.removesuffix(_HEADER)
        return line == "  " + _GROUP_HEADER or not _QUOTING.search(before)
    # A syntax error in the main file has a frame but no header.
    frame = _FRAME.fullmatch(line)
    if frame is None or frame["function"]:
        return False
    return index == 0 or not lines[index - 1].startswith((" ", _HEADER))


def _frames_and_message(body: Lines) -> tuple[list[Frame], Lines]:
    if _GROUP_HEADER in body[0]:
        body = [line.removeprefix("  | ") for line in body]
    frames: list[Frame] = []
    for index, line in enumerate(body):
        if frame := _FRAME.fullmatch(line):
            source = "".join(body[index + 1 : index + 2])
            shown = source.strip() if source.startswith("    ") else ""
            frames.append(Frame(frame["file"], frame["function"], shown))
        elif index and _is_exception_line(line):
            return frames, _without_next_preamble(body[index:])
    return frames, []


def _without_next_preamble(message: Lines) -> Lines:
    for index, line in enumerate(message[1:], start=1):
        if line.startswith((_CAUSE, _CONTEXT)) or _ASIDE.match(line):
            return message[:index]
    return message


def _is_exception_line(line: str) -> bool:
    return _EXCEPTION.match(line) is not None


def _text_of(line: str) -> str:
    """The first line of the exception's message, without its type."""
    match = _EXCEPTION.match(line)
    return (match["text"] or "") if match else line


def _says_little(line: str) -> bool:
    """Whether this first line says too little, so that the fault is in those that follow."""
    if ":" not in line and _is_exception_line(line):
        return False
    text = _text_of(line)
    return not text or text.endswith(":") or is_vague(text) or bool(_WRAPPER.search(text))


def gist_of(message: Lines) -> str:
    """The type and the distinguishing part of an exception whose first line is `message[0]`."""
    line, *rest = message[:MAX_MESSAGE_LINES]
    match = _EXCEPTION.match(line)
    if match is None:
        return without_noise(line)
    text = _text_of(line)
    if _says_little(line) and (detail := _detail(rest)):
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
