"""Requirements as users write them: PEP 508 lines, local paths and requirements files."""

import re
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from matrix.errors import InputError

FILE_LIMIT = 4 << 20
LOCAL_PATH = re.compile(r"(?P<path>[./~].*?|[^@]*\.whl)(?P<extras>\[[^\]]*\])?")


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > FILE_LIMIT:
            raise InputError(f"{path} is larger than the limit of {FILE_LIMIT >> 20} MB.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def parse(line: str, place: str) -> Requirement:
    try:
        return Requirement(line)
    except InvalidRequirement:
        raise InputError(
            f'{place}: "{line}" is not a requirement. Write one such as numpy or "numpy<2".'
        ) from None


def expand(entry: str, folder: Path, place: str) -> list[str]:
    """The PEP 508 lines that an entry stands for. A local path becomes a `file:` URL."""
    entry = re.sub(r"^(-e|--editable)\s+", "", entry.strip())
    if included := re.fullmatch(r"(-r|--requirements?)[\s=]*(.+)", entry):
        return read(folder / included[2])
    if local := LOCAL_PATH.fullmatch(entry):
        path = (folder / Path(local["path"]).expanduser()).resolve()
        name = path.name.partition("-")[0] if path.suffix == ".whl" else "local-project"
        entry = f"{name}{local['extras'] or ''} @ {path.as_uri()}"
    elif egg := re.fullmatch(r"(git\+\S+)#egg=([\w.-]+)", entry):
        entry = f"{egg[2]} @ {egg[1]}"
    requirement = parse(entry, place)
    requirement.name = canonicalize_name(requirement.name)
    return [str(requirement)]


def read(path: Path) -> list[str]:
    """The requirements of a file in pip's format."""
    lines = re.sub(r"\\\n", " ", read_text(path)).splitlines()
    entries = (re.sub(r"(^|\s)#.*|\s--hash[=\s]\S+", "", line).strip() for line in lines)
    try:
        return [line for e in entries if e for line in expand(e, path.parent, str(path))]
    except RecursionError:
        raise InputError(f"{path} includes itself. Remove the -r line that leads back.") from None


def pinned_version(requirement: Requirement) -> str | None:
    exact = (s.version for s in requirement.specifier if s.operator == "==")
    return next((version for version in exact if "*" not in version), None)
