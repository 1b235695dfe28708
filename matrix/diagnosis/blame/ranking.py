"""Ranks commits without building them, by what their changes share with the clues.

A clue counts for less the more commits it fits, and a match in a diff for less the longer that is.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import log, log10
from pathlib import PurePosixPath
from typing import NamedTuple

from matrix.diagnosis.blame.clues import Clues, LoggedFrame, spellings
from matrix.diagnosis.blame.history import Commit, FileChange, History
from matrix.formatting import clip, count

NOT_SHIPPED = re.compile(
    r"(^|/)(tests?|testdata|testing|docs?|examples?|samples?|tutorials?|benchmarks?|ci|ci_build"
    r"|\.\w[^/]*)/|(^|/)(test_[^/]*|[^/]*_test\.\w+|conftest\.py|\.[^/]*)$"
    r"|\.(md|rst|ipynb|png|jpg|svg|gif|pdf|onnx|pb|tflite|npy|npz|bin|zip|gz|lock)$"
    r"|(^|/)(README|LICEN[CS]E|CHANGE|NEWS|AUTHORS)[^/]*$"
)
LITERAL = re.compile(r'"((?:[^"\\\n]|\\.){10,300})"' + r"|'((?:[^'\\\n]|\\.){10,300})'")
PLACEHOLDER = re.compile(r"\{[^}]*\}|%\(?\w*\)?[-.\d]*[a-z]|\\.")
ERROR_TEXT, FRAME_LINE, FRAME_FUNCTION, FRAME_FILE = 12, 6, 6, 2
PLACES = {"subject": 1.0, "paths": 0.8, "diff": 0.6, "message": 0.4}
"""What a name counts for in each part of a commit. Only its best place counts."""
MAX_DIFFED_FILES, FILES_OF_A_COMMIT = 20_000, 100
MAX_REASONS = 3


class Match(NamedTuple):
    """A clue that a commit fits."""

    clue: object
    weight: float
    why: str


@dataclass(frozen=True)
class SuspectCommit:
    """A commit with its score, and the reasons for that."""

    commit: Commit
    score: float
    why: str


@dataclass
class FileDiff:
    """The changed lines of one file, and the functions that they are in."""

    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    headers: list[str] = field(default_factory=list)

    def changes(self, function: str) -> bool:
        """Whether it changes, adds or removes the function."""
        name = re.escape(function)
        definitions = (x for x in (*self.added, *self.removed) if x.startswith(("def ", "async ")))
        return any(re.search(rf"\b{name}\s*\(", line) for line in (*self.headers, *definitions))


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """Ranks the commits of a range for one finding."""

    history: History
    clues: Clues
    folder: str
    """The package's own folder in the repository."""
    notes: list[str]

    def between(self, old: str, new: str) -> list[SuspectCommit]:
        """The commits that only one of the two has and that change code, the likeliest first.

        Merges are left out, and so is a commit that the other has as a cherry-pick.
        """
        selection = ("--no-merges", f"{old}...{new}")
        every, changes = self.history.commits(*selection), self.history.changes(*selection)
        earlier = {commit.sha for commit in self.history.commits("--no-merges", f"{new}..{old}")}
        copies = defaultdict(set)
        for commit in every:
            copies[commit.subject, commit.authored].add(commit.sha in earlier)
        code = {
            sha: [c for c in own if not NOT_SHIPPED.search(c.path)] for sha, own in changes.items()
        }
        commits = [c for c in every if code[c.sha] and len(copies[c.subject, c.authored]) == 1]
        diffs = self._diffs(self._scored(commits, code, {}), code)
        return self._scored(commits, code, diffs)

    def _diffs(
        self, suspects: Sequence[SuspectCommit], code: dict[str, list[FileChange]]
    ) -> dict[str, dict[str, FileDiff]]:
        """The diffs of as many commits as is reasonable, taking the likeliest first."""
        chosen: dict[str, list[FileChange]] = {}
        room = MAX_DIFFED_FILES
        for sha in (suspect.commit.sha for suspect in suspects):
            files = sorted(code[sha], key=lambda change: not self._frames_in(change.path))
            if (room := room - len(files[:FILES_OF_A_COMMIT])) >= 0:
                chosen[sha] = files[:FILES_OF_A_COMMIT]
        blobs = {blob for files in chosen.values() for change in files for blob in change[1:]}
        self.history.repository.fetch_blobs([blob for blob in blobs if blob.strip("0")])
        texts = ((s, self.history.diff(s, [c.path for c in files])) for s, files in chosen.items())
        diffs = {sha: parse_diff(text) for sha, text in texts if text is not None}
        if unread := len(suspects) - len(diffs):
            self.notes.append(f"Of {count(unread, 'commit')}, only messages and paths were read.")
        return diffs

    def _scored(
        self,
        commits: Sequence[Commit],
        code: dict[str, list[FileChange]],
        diffs: dict[str, dict[str, FileDiff]],
    ) -> list[SuspectCommit]:
        paths = {commit.sha: [change.path for change in code[commit.sha]] for commit in commits}
        matches = {
            commit.sha: _best_of_each(
                self._matches(commit, paths[commit.sha], diffs.get(commit.sha, {}))
            )
            for commit in commits
        }
        fits = Counter(match.clue for own in matches.values() for match in own)
        suspects = []
        for commit in commits:
            rarity = {m: log(1 + len(commits) / fits[m.clue]) for m in matches[commit.sha]}
            own = sorted(rarity, key=lambda match: -match.weight * rarity[match])
            # Many weak matches must not outweigh a strong one.
            score = sum(m.weight * rarity[m] / (1 + at) for at, m in enumerate(own))
            is_inside = any(path.startswith(self.folder) for path in paths[commit.sha])
            why = "; ".join(match.why for match in own[:MAX_REASONS])
            plain = f"no clue points to it, but it changes {paths[commit.sha][0]}"
            suspect = SuspectCommit(commit, score * (1 if is_inside else 0.5), why or plain)
            suspects.append(((-suspect.score, not is_inside), suspect))
        return [suspect for _, suspect in sorted(suspects, key=lambda entry: entry[0])]

    def _frames_in(self, path: str) -> list[tuple[int, LoggedFrame]]:
        name = PurePosixPath(path).name
        frames = enumerate(self.clues.frames)
        return [
            (at, frame) for at, frame in frames if frame.path.endswith(name) and frame.is_in(path)
        ]

    def _matches(
        self, commit: Commit, paths: list[str], diffs: dict[str, FileDiff]
    ) -> Iterator[Match]:
        lines = [line for diff in diffs.values() for line in (*diff.added, *diff.removed)]
        in_diff, in_paths = 1 / (1 + log10(1 + len(lines) / 20)), 1 / (1 + log10(len(paths)))
        for path in paths:
            for depth, frame in self._frames_in(path):
                nearness, diff = 0.5 + 0.5 / (1 + depth / 4), diffs.get(path, FileDiff())
                if len(frame.line) > 10 and frame.line in (*diff.added, *diff.removed):
                    why = f"changes the line `{clip(frame.line, 60)}` of the traceback"
                    yield Match(frame.line, FRAME_LINE * nearness, why)
                if frame.function and diff.changes(frame.function):
                    why = f"changes {frame.function} in {path}, {frame.source}"
                    yield Match((path, frame.function), FRAME_FUNCTION * nearness * in_diff, why)
                why = f"changes {path}, {frame.source}"
                yield Match(path, FRAME_FILE * nearness * in_paths, why)
        yield from self._error_texts(diffs)
        headers = [header for diff in diffs.values() for header in diff.headers]
        places = {
            "subject": (spellings(commit.subject, is_prose=True), 1.0),
            "paths": (spellings(" ".join(paths)), in_paths),
            "diff": (spellings("\n".join([*lines, *headers])), in_diff),
            "message": (spellings(commit.message[:2000], is_prose=True), 1.0),
        }
        for term in self.clues.terms:
            for place, (keys, share) in places.items():
                if term.key in keys:
                    why = f"{term.text}, {term.source}, is in its {place}"
                    yield Match(term, term.weight * PLACES[place] * share, why)

    def _error_texts(self, diffs: dict[str, FileDiff]) -> Iterator[Match]:
        """Strings that the error has. One that is both added and removed has only moved."""
        added, removed = (
            {text for diff in diffs.values() for text in _literals(getattr(diff, side))}
            for side in ("added", "removed")
        )
        for text in sorted(added ^ removed, key=len):
            if text in self.clues.message:
                verb = "adds" if text in added else "removes"
                why = f'{verb} the error\'s text "{clip(text, 60)}"'
                yield Match("the error's text", ERROR_TEXT * min(1, len(text) / 20), why)


def parse_diff(text: str) -> dict[str, FileDiff]:
    """The changes in each file of a patch without context."""
    diffs: dict[str, FileDiff] = {}
    for part in re.split(r"^diff --git .*\n", text, flags=re.M)[1:]:
        head, _, body = part.partition("\n@@ ")
        if named := re.search(r"^(?:--- a|\+\+\+ b)/(.*?)\t?$", head, re.M):
            diffs[named[1]] = diff = FileDiff()
            for line in f"@@ {body}".split("\n"):
                if line.startswith("@@ "):
                    diff.headers.append(line[3:].partition("@@")[2].strip())
                elif line.startswith(("+", "-")):
                    (diff.added if line[0] == "+" else diff.removed).append(line[1:500].strip())
    return diffs


def _literals(lines: list[str]) -> Iterator[str]:
    """The phrases in string literals, between the places where values are filled in."""
    for line in lines:
        for double, single in LITERAL.findall(line):
            phrases = (phrase.strip() for phrase in PLACEHOLDER.split(double or single))
            yield from (phrase for phrase in phrases if len(phrase) >= 10 and " " in phrase)


def _best_of_each(matches: Iterator[Match]) -> list[Match]:
    return list({m.clue: m for m in sorted(matches, key=lambda match: match.weight)}.values())
