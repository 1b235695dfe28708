"""Readers of what `pip list` prints, and what `conda list` shares with them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from matrix.config.formats.file import EnvironmentFile

ROW = re.compile(r"(\w[\w.-]*)\s+(\d\S*)(?:\s+(.*))?")
HEADER = re.compile(
    r"(Package|Name)\s+Version\b.*|[-─=\s]+|`{3}\w*|@EXPLICIT|List of packages in .*"
)
TERMINAL_NOISE = re.compile(r"\[notice\]|[A-Z]+:|Note:|You should |Using Python |[$%>!(]")
"""How the lines begin that are copied from a terminal along with a list."""
JSON_LIST = re.compile(r"(?m)^\s*(?=\[\s*[{\]])")


def is_pip_list(text: str) -> bool:
    """Whether it has the header of `pip list`, or most of its lines are a name and a version."""
    return bool(re.search(r"(?m)^\s*Package\s+Version\b", text)) or is_mostly(ROW, text)


def read_pip_list(file: EnvironmentFile) -> Iterator[str]:
    """The rows of `pip list`, in any of its column layouts."""
    unread = []
    for line in plain_lines(file.text):
        if row := ROW.fullmatch(line):
            path = re.search(r"(?:^|\s)(/.*?)(?:\s+/.*)?$", row[3] or "")
            is_editable = path and not re.search(r"(site|dist)-packages", path[1])
            yield file.requirement(path[1] if path and is_editable else f"{row[1]}=={row[2]}")
        elif re.fullmatch(r"[\w.-]+==\S+", line):
            yield file.requirement(line)
        else:
            unread.append(line)
    file.note_unread(unread)


def read_pip_json(file: EnvironmentFile) -> Iterator[str]:
    """The packages of `pip list --format json`."""
    for package in json_list(file):
        path = package.get("editable_project_location") or ""
        entry = path if path.startswith("/") else package["name"] + f"=={package['version']}"
        yield file.requirement(entry)


def json_list(file: EnvironmentFile) -> Any:
    """The one JSON list in the text, which may have a terminal's lines around it."""
    before, rest = JSON_LIST.split(file.text, maxsplit=1)
    packages, end = json.JSONDecoder().raw_decode(rest)
    if JSON_LIST.search(rest[end:]):
        raise ValueError("it holds two lists")
    file.note_unread(plain_lines(f"{before}\n{rest[end:]}"))
    return packages


def plain_lines(text: str) -> list[str]:
    """The text's lines, without blank ones, comments and a table's header."""
    lines = map(str.strip, text.splitlines())
    return [line for line in lines if line and line[0] != "#" and not HEADER.fullmatch(line)]


def is_mostly(row: re.Pattern[str], text: str) -> bool:
    """Whether most lines of the text are such rows."""
    lines = [line for line in plain_lines(text) if not TERMINAL_NOISE.match(line)]
    return 2 * len(list(filter(row.fullmatch, lines))) > len(lines)
