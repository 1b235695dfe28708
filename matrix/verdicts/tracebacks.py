"""Find Python's tracebacks in a log, and tell the one that ended the program."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from matrix.verdicts import exceptions
from matrix.verdicts.lines import NEARBY, Clue, Lines, is_labelled_error, statements
from matrix.verdicts.noise import without_noise

_HEADER = "Traceback (most recent call last):"
_GROUP_HEADER = "+ Exception Group " + _HEADER
_CAUSE = "The above exception was the direct cause"
_CONTEXT = "During handling of the above exception"
_FRAME = re.compile(r'  File "(?P<file>[^"]*+)", line \d++(?:,? in (?P<function>.+))?')
_ASIDE = re.compile(r"Exception ignored |Error in atexit|Exception in thread ")
_LOGGED = re.compile(r"^ERROR:[\w.]++:|(?i:ignor|continuing|fall(?:ing)? ?back|retrying|optional)")
_OUTERMOST = ("<module>", "_run_module_as_main", None)
_GROUP_MEMBER = re.compile(r" *+\| (?!Traceback|Exception Group|The above|During|.*sub-exc)(\w.*)")


@dataclass(frozen=True)
class Frame:
    file: str
    function: str | None
    source: str = ""

    @property
    def place(self) -> str:
        """No line number, since every release moves lines."""
        path = PurePosixPath(self.file)
        name = "/".join(path.parts[-2:]) if path.name == "__init__.py" else path.name
        return f"{without_noise(name)}:{self.function}"


@dataclass(frozen=True)
class Traceback:
    start: int
    """The index of its first line in the log."""
    preamble: str
    """The last line before it that is not blank."""
    frames: list[Frame]
    message: Lines
    """The exception's line and all up to the next traceback: nothing marks a message's end."""

    @property
    def is_aside(self) -> bool:
        """Whether it came from a finaliser or a thread, which set no exit code."""
        return _ASIDE.match(self.preamble) is not None

    def was_survived(self, exit_code: int | None) -> bool:
        """Whether what follows is the program going on, rather than more of the message."""
        later = statements(self.message[1:])
        if not later:
            return False
        is_caught = (
            exit_code not in (1, None)
            or (bool(self.frames) and self.frames[0].function not in _OUTERMOST)
            or any(_LOGGED.search(line) for line in (self.preamble, later[0]))
        )
        if exceptions.leads_on(self.message[0]):
            return is_caught and (len(later) > NEARBY or is_labelled_error(later[-1]))
        return is_caught or len(later) > NEARBY or is_labelled_error(later[-1])

    @property
    def gist(self) -> str:
        members = [match[1] for line in self.message if (match := _GROUP_MEMBER.match(line))]
        if members:
            gists = {exceptions.gist_of([m]) for m in members if exceptions.is_exception_line(m)}
            return f"{self.message[0].partition(':')[0]}: {'; '.join(sorted(gists))}"
        gist = exceptions.gist_of(self.message)
        if ":" in gist or not self.frames:
            return gist
        frame = self.frames[-1]
        if gist == "AssertionError" and frame.source:
            return f"{gist} in {frame.place}: {frame.source.partition('  #')[0]}"
        return f"{gist} in {frame.place}"


def tracebacks_in(lines: Lines) -> list[Traceback]:
    starts = [index for index in range(len(lines)) if _starts_one(lines, index)]
    found = (
        _parse(lines, start, end)
        for start, end in zip(starts, [*starts[1:], len(lines)], strict=False)
    )
    return [traceback for traceback in found if traceback]


def clue_of(tracebacks: list[Traceback]) -> Clue:
    """The last of these, with the root of its chain where that says more."""
    last = root = tracebacks[-1]
    is_vague = exceptions.leads_on(last.message[0]) or not exceptions.text_of(last.message[0])
    links = (_CAUSE, _CONTEXT) if is_vague else (_CAUSE,)
    for earlier in reversed(tracebacks[:-1]):
        if not root.preamble.startswith(links):
            break
        root = earlier
    gist, message = last.gist, "\n".join(last.message)
    if root is not last and exceptions.text_of(root.gist) not in gist:
        return Clue(f"{gist}, from {root.gist}", f"{message}\ncaused by {root.message[0]}")
    return Clue(gist, message)


def _starts_one(lines: Lines, index: int) -> bool:
    line = lines[index]
    if line.endswith(_HEADER):
        # Text before the header is an unfinished line of output, or TVM's own stack in a message.
        is_quoted = line.startswith(" ") or line.endswith("Error: " + _HEADER)
        return line == "  " + _GROUP_HEADER or not is_quoted
    # A syntax error in the main file has a frame but no header.
    frame = _FRAME.fullmatch(line)
    before = lines[index - 1] if index else ""
    return bool(
        frame and not frame["function"] and not before.startswith(" ") and _HEADER not in before
    )


def _parse(lines: Lines, start: int, end: int) -> Traceback | None:
    preamble = next((line for line in reversed(lines[max(start - 2, 0) : start]) if line), "")
    body = lines[start:end]
    if _GROUP_HEADER in body[0]:
        body = [line.removeprefix("  | ") for line in body]
    frames: list[Frame] = []
    for index, line in enumerate(body):
        if frame := _FRAME.fullmatch(line):
            source = "".join(body[index + 1 : index + 2])
            shown = source.strip() if source.startswith("    ") else ""
            frames.append(Frame(frame["file"], frame["function"], shown))
        elif index and exceptions.is_exception_line(line):
            return Traceback(start, preamble, frames, _without_next_preamble(body[index:]))
    return None


def _without_next_preamble(message: Lines) -> Lines:
    for index, line in enumerate(message[1:], start=1):
        if line.startswith((_CAUSE, _CONTEXT)) or _ASIDE.match(line):
            return message[:index]
    return message
