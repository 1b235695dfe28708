"""What is known about a fault that a commit's message, paths or diff could show too."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePosixPath

from matrix.errors import InputError
from matrix.executor.task import is_judge
from matrix.repro.case import Case
from matrix.repro.packing import named_files
from matrix.repro.user_files import UserFiles

FRAMES = (
    re.compile(r'File "(?P<path>[^"\n]+)", line \d+,? in (?P<name>\S+)(\n {4,}(?P<line>\w.*))?'),
    re.compile(r"^(?P<path>\S+\.py):\d+: (in (?P<name>\S+)(\n {4}(?P<line>\w.*))?)?", re.M),
    re.compile(
        r"(?P<path>[\w./+-]{1,300}\.(cc|cpp|cu|c|h|hpp|rs)):\d+"
        r"([^(\n]{0,200}?(?P<name>\w+)[(\]])?"
    ),
)
"""As Python and faulthandler print them, as pytest does, and as C++ libraries name a place."""
IDENTIFIER = re.compile(r"[A-Za-z]\w*", re.A)
PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
MAX_PARTS = 6
LOG_END = 200_000
MAX_SCRIPT = 20_000
COMMON = set(
    """
    error errors exception failed fails failure invalid not has have had the and for with from that
    this than was were are but can cannot could should must does none true false self import assert
    line file module main init call run get set value values type name expected got found while when
    output outputs input inputs reference differs print python assertionerror runtimeerror
    valueerror typeerror exit code status non zero returned command any all
    """.split()  # noqa: SIM905
)
"""Words of any error or script, which point to no commit."""


@dataclass(frozen=True)
class LoggedFrame:
    """A place in a traceback."""

    path: str
    function: str = ""
    line: str = ""
    source: str = "of the traceback"

    def is_in(self, path: str) -> bool:
        """Whether a path of the repository or a wheel is this frame's file."""
        ours = PurePosixPath(re.split(r"(?:site|dist)-packages/", self.path)[-1]).parts
        theirs = PurePosixPath(path).parts
        shared = min(len(ours), len(theirs))
        # A file of the standard library is not the `copy.py` at the top of a repository.
        return ours[-shared:] == theirs[-shared:] and (shared > 1 or len(ours) == 1)


@dataclass(frozen=True)
class Term:
    """A name to look for, in any spelling: `Pad_Fusion` finds `PadFusion` and `pad_fusion.cc`."""

    text: str
    source: str
    """Where it comes from, in words."""
    weight: float

    @property
    def key(self) -> str:
        """Its letters, as `spellings` has them."""
        return "".join(PART.findall(self.text)).lower()


@dataclass(frozen=True, kw_only=True)
class Clues:
    """The frames of a finding's tracebacks, innermost first; its error; and telling names."""

    frames: tuple[LoggedFrame, ...]
    message: str
    terms: tuple[Term, ...]

    @classmethod
    def of(cls, case: Case, operators: Iterable[str], user_files: UserFiles) -> "Clues":
        """Gather them from a case's failure, its other diagnoses and its scripts."""
        failures = [side.failures[0] for side in case.sides if side.failures]
        frames = [frame for failure in failures for frame in frames_in(failure["log"][-LOG_END:])]
        message = "\n".join(f["message"] or "" for f in failures if not is_judge(f["stage"]))
        kinds = set(operators)
        terms = [
            *_explained(case),
            *(Term(kind, "of the reduced model", 6 / len(kinds) ** 0.5) for kind in sorted(kinds)),
            *_switches(case),
            *(Term(word, "of the error", 3 if _is_name(word) else 1) for word in _words(message)),
            *(Term(frame.function, "of the traceback", 2) for frame in frames),
            *(Term(word, "of the script", 1) for word in _script_names(case, user_files)),
        ]
        distinct = {term.key: term for term in sorted(terms, key=lambda term: term.weight)}
        return cls(
            frames=(*_profiled(case), *frames),
            message=message,
            terms=tuple(t for key, t in distinct.items() if len(key) > 2 and key not in COMMON),
        )


def frames_in(log: str) -> list[LoggedFrame]:
    """The distinct places that a log names, the last first."""
    found = sorted((m for pattern in FRAMES for m in pattern.finditer(log)), key=re.Match.start)
    parts = ((m["path"], m["name"], m.groupdict().get("line")) for m in found)
    frames = [LoggedFrame(path, name or "", (line or "").strip()) for path, name, line in parts]
    return list(dict.fromkeys(frames if "most recent call first" in log else reversed(frames)))


def spellings(text: str, *, is_prose: bool = False) -> set[str]:
    """The keys of all terms that a text has. In prose, a term may be several words."""
    if is_prose:
        return set(_joined(tuple(PART.findall(text))))
    return {key for word in set(IDENTIFIER.findall(text)) for key in _of_identifier(word)}


@lru_cache(maxsize=1 << 16)
def _of_identifier(word: str) -> tuple[str, ...]:
    parts = tuple(PART.findall(word))
    return ("".join(parts).lower(), *_joined(parts))


def _joined(parts: tuple[str, ...]) -> Iterator[str]:
    for start in range(len(parts)):
        for end in range(start + 1, min(start + MAX_PARTS, len(parts)) + 1):
            yield "".join(parts[start:end]).lower()


def _words(text: str) -> list[str]:
    """Its identifiers, without paths and without the counters that tools add to names."""
    plain = re.sub(r"\S*/\S*/\S*", " ", text[:2000])
    return [re.sub(r"_+\d+$", "", word) for word in IDENTIFIER.findall(plain)]


def _is_name(word: str) -> bool:
    return "_" in word or not word.islower()


def _suspects(case: Case) -> list[dict[str, str]]:
    return list((case.explanation or {}).get("suspects") or ())[:3]


def _explained(case: Case) -> Iterator[Term]:
    for rank, suspect in enumerate(_suspects(case), 1):
        name = suspect.get("operator") or suspect["name"].rpartition(".")[2]
        yield Term(name, "from explain", 8 / rank)


def _profiled(case: Case) -> Iterator[LoggedFrame]:
    """The functions that `explain` named, as frames. A name does not tell a module from a class."""
    for suspect in _suspects(case):
        *modules, function = suspect["name"].split(".")
        for end in range(len(modules), 0, -1) if suspect["kind"] == "function" else ():
            stem = "/".join(modules[:end])
            yield from (
                LoggedFrame(stem + file, function, source="from explain")
                for file in (".py", "/__init__.py")
            )


def _switches(case: Case) -> Iterator[Term]:
    for rank, workaround in enumerate(case.workarounds[:3], 1):
        for switch in workaround["switches"]:
            is_pass = len(switch["value"]) > 5 and switch["tool"] != "env"
            name = switch["value"] if is_pass else switch["name"].rpartition(".")[2]
            yield Term(name, "from workaround", (8 if is_pass else 4) / rank)


def _script_names(case: Case, user_files: UserFiles) -> Iterator[str]:
    """The attributes and capitalised names in the user's scripts: the API and operators in use."""
    for task in case.bad.tasks.values():
        for file in (file for file in named_files(task) if file.path.endswith(".py")):
            with suppress(InputError):
                text = user_files.stored(file).read_text(errors="replace")[:MAX_SCRIPT]
                code = re.sub(r'(?s)\A\s*""".*?"""|#[^\n]*', "", text)
                yield from re.findall(r"(?<=\.)[a-z]\w+(?=\()|\b[A-Z][a-z]\w+", code)
