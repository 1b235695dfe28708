"""Bisects the commits between two releases, and goes down into the merge at which that ends."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from matrix.bisection.algorithms.commits import last_change, next_commits
from matrix.diagnosis.blame.history import History
from matrix.diagnosis.blame.package import NoCommit
from matrix.diagnosis.blame.testers import CommitTester
from matrix.formatting import count, short
from matrix.progress import Progress


@dataclass(frozen=True, kw_only=True)
class CommitBoundary:
    """Two commits that were built and run, and that differ as the finding's sides do."""

    old: str
    new: str
    is_adjacent: bool
    """Whether `old` is a parent of `new`. If not, nothing between them could be tested."""
    is_new_bad: bool
    evidence: str


@dataclass(frozen=True, kw_only=True)
class CommitSearch:
    """The search of one repository. Its ends must have been checked with the tester."""

    history: History
    tester: CommitTester
    progress: Progress
    label: str
    width: int
    """How many commits to build and run at once."""

    async def run(
        self, before: str, after: str, base: str
    ) -> tuple[CommitBoundary | None, CommitBoundary | None]:
        """The commit with its parent; and a range, where it could go no further. One may be None.

        With both, the commit is a merge, and the range lies within what it brought in.
        """
        named: CommitBoundary | None = None
        found: CommitBoundary | None = await self._between(before, after, base)
        while found and found.is_adjacent:
            named, found = found, await self._inside(found)
        if named and (original := await self._original(named, after)):
            return await self.run(original, after, original)
        return named, found

    async def _original(self, found: CommitBoundary, after: str) -> str | None:
        """If the commit is a backport, its original, provided that the later release undid that."""
        if self.history.merge_base(found.new, after) == found.new:
            return None
        backport = self.history.commit(found.new)
        for commit in self.history.commits("--no-merges", f"{found.new}..{after}"):
            if commit.subject == backport.subject:
                await self._visit_once(commit.sha)
                seen = self.tester.observation(commit.sha)
                if seen and seen.outcomes and any(seen.outcomes) == found.is_new_bad:
                    return commit.sha
        return None

    async def _between(self, before: str, after: str, base: str) -> CommitBoundary:
        """The boundary on the way from one release down to their merge base, and up to the other.

        So a difference that lies on the branch of either release is found.
        """
        path = self.history.repository.path
        line = [*reversed(path(base, before)), *path(base, after)[1:]]
        await self._visit_once(base)
        if found := await self._bisect(line):
            return found
        raise NoCommit("the commits do not pass or fail steadily enough to tell where it changes.")

    async def _inside(self, merge: CommitBoundary) -> CommitBoundary | None:
        """The boundary within what a merge brought in; None if only the merge shows it."""
        for other in self.history.commit(merge.new).parents:
            base = other != merge.old and self.history.merge_base(merge.old, other)
            if not base:
                continue
            # The branch must end as the merge is, and begin as the merge's other parent is.
            # One pass may be luck, so only a failure rules that out at once.
            for sha in (other, base):
                await self._visit_once(sha)
            if self._has_failed(base if merge.is_new_bad else other):
                continue
            branch = self.history.repository.path(base, other)
            found = await self._bisect(list(dict.fromkeys([merge.old, *branch, merge.new])))
            if found and found.is_new_bad == merge.is_new_bad and found.new != merge.old:
                is_merge_itself = found.is_adjacent and found.new == merge.new
                if not is_merge_itself:
                    return found
        return None

    async def _visit_once(self, sha: str) -> None:
        if self.tester.observation(sha) is None:
            await self.tester.visit(sha)

    def _has_failed(self, sha: str) -> bool:
        seen = self.tester.observation(sha)
        return bool(seen and any(seen.outcomes))

    async def _bisect(self, line: Sequence[str]) -> CommitBoundary | None:
        while True:
            known = ((at, self.tester.observation(sha)) for at, sha in enumerate(line))
            seen = {at: point for at, point in known if point}
            if wanted := next_commits(seen, count=self.width):
                what = f"{short(line[0])}..{short(line[-1])}, {count(len(line) - 1, 'commit')}"
                with self.progress.searching(self.label, what):
                    await asyncio.gather(*(self.tester.visit(line[at]) for at in wanted))
            elif not (change := last_change(seen)):
                return None
            else:
                ends = line[change.before], line[change.after]
                good, bad = ends if change.now else ends[::-1]
                if evidence := await self.tester.confirm(good, bad):
                    old, new = ends[::-1] if self.history.merge_base(*ends) == ends[1] else ends
                    return CommitBoundary(
                        old=old,
                        new=new,
                        is_adjacent=old in self.history.commit(new).parents,
                        is_new_bad=new == bad,
                        evidence=evidence,
                    )
