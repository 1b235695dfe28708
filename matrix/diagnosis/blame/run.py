"""Runs `matrix blame` from end to end, and stores its answer."""

import asyncio
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import unquote

from packaging.version import Version

from matrix import host
from matrix.cache import git
from matrix.cache.directory import Cache
from matrix.config.options import SandboxKind
from matrix.db import answers, reductions
from matrix.db.database import Database
from matrix.db.order import is_version
from matrix.db.read import Row
from matrix.diagnosis.blame.builds import CommitBuilder, check_buildable
from matrix.diagnosis.blame.clues import Clues
from matrix.diagnosis.blame.functions import changed_functions
from matrix.diagnosis.blame.history import Commit, History
from matrix.diagnosis.blame.package import BlamedPackage, InstalledRelease, NoCommit
from matrix.diagnosis.blame.ranking import NOT_SHIPPED, Ranking
from matrix.diagnosis.blame.release_commits import ReleaseCommit, ReleaseFinder
from matrix.diagnosis.blame.search import CommitBoundary, CommitSearch
from matrix.diagnosis.blame.testers import CommitTester, FailureTester, MetricTester
from matrix.diagnosis.blame.urls import given_url, urls_in, web_url
from matrix.diagnosis.session import DiagnosisSession, open_diagnosis
from matrix.diagnosis.workaround.hook import HookInstaller
from matrix.diagnosis.workaround.probes import ProbeRunner
from matrix.diagnosis.workaround.problem import Problem
from matrix.errors import InfrastructureError, InputError
from matrix.executor.resources import usable_cores
from matrix.failures.status import Failure, Outcome
from matrix.formatting import clip, count, printable, short
from matrix.progress import Progress
from matrix.report.blame import blame_listing
from matrix.repro.case import Case, Side
from matrix.repro.old_steps import with_runnable_steps

BUILD_SECONDS = 1200
MAX_SUSPECTS, MAX_BUILDS_AT_ONCE = 10, 7


@dataclass(frozen=True, kw_only=True)
class BlameOptions:
    """The flags of `matrix blame`."""

    repo: str | None
    package: str | None
    build: bool
    timeout: float | None
    sandbox: SandboxKind
    address: str | None


@dataclass(kw_only=True)
class BlameSummary:
    """What blame came to. Its fields but for `is_answer` are public, as those of `--json`."""

    run: int
    executed: int = 0
    reused: int = 0
    package: str | None = None
    before: str | None = None
    after: str | None = None
    repository: str | None = None
    commit: Row | None = None
    suspects: list[Row] = field(default_factory=list)
    functions: list[Row] = field(default_factory=list)
    tried: list[Row] = field(default_factory=list)
    reason: str | None = None
    """Why no commit is named."""
    notes: list[str] = field(default_factory=list)
    is_answer: bool = False

    def document(self) -> Row:
        """What `--json` prints. Add to its fields, and never change one."""
        return {name: value for name, value in vars(self).items() if name != "is_answer"}

    def lines(self) -> Iterator[str]:
        """The answer, for people."""
        yield from blame_listing(self.document())
        yield (
            f"Run {self.run}: {count(len(self.tried), 'commit')} tried; "
            f"{count(self.executed, 'attempt')} executed, {self.reused:,} reused."
        )


def blame(db: Database, case: Case, options: BlameOptions) -> BlameSummary:
    """Look for the commit behind a finding, and store the answer."""
    if options.timeout is not None and not 0 < options.timeout < float("inf"):
        raise InputError(f"--timeout: {options.timeout:g} is no time. Give seconds above 0.")
    url = None if options.repo is None else given_url(options.repo)
    reduction = reductions.latest(db, case.subject)
    case = with_runnable_steps(case, Cache.default(), Progress().notice)
    problem = Problem.of(case)
    alone = problem.metric is not None
    with open_diagnosis(
        db, case, "blame", sandbox=options.sandbox, address=options.address, alone=alone
    ) as session:
        summary = BlameSummary(run=session.store.run)
        try:
            with session.progress.live():
                BlameRun(
                    problem=problem,
                    package=BlamedPackage.of(case, options.package, summary.notes),
                    clues=Clues.of(
                        case, reduction.operators if reduction else (), session.loader.user_files
                    ),
                    session=session,
                    options=options,
                    summary=summary,
                ).answer(url)
        except NoCommit as why:
            summary.reason = str(why)
        finally:
            session.store.finish([], summary.notes)
    attempts = session.attempts
    summary.executed, summary.reused = attempts.executed, len(attempts.history.reused)
    # A ranking must not hide a commit that an earlier run has named.
    is_found = summary.commit or (summary.is_answer and not (case.blame or {}).get("commit"))
    answers.save(db, summary.run, case.answers_key, summary.document(), is_found=bool(is_found))
    return summary


@dataclass(frozen=True, kw_only=True)
class CommitRange:
    """A repository, and the commits of the finding's two sides in it."""

    history: History
    before: ReleaseCommit
    after: ReleaseCommit
    base: str
    """Their merge base."""
    folder: str | None
    """Where the package is built. None if the repository has no Python project."""


@dataclass(kw_only=True)
class BlameRun:
    """Takes one finding as far as it can: to a commit, to suspects, or to changed functions."""

    problem: Problem
    package: BlamedPackage
    clues: Clues
    session: DiagnosisSession
    options: BlameOptions
    summary: BlameSummary

    def answer(self, url: str | None) -> None:
        """Fill in the summary. Raises `NoCommit` with the reason, unless it has a commit."""
        summary, package = self.summary, self.package
        summary.package, summary.before, summary.after = package.name, package.before, package.after
        try:
            commits = self._find_range(url)
        except NoCommit:
            summary.functions = changed_functions(self.clues.frames, *self._releases)
            summary.is_answer = bool(summary.functions)
            raise
        summary.repository = host.redact(commits.history.repository.url)
        summary.notes += filter(None, (commits.before.note, commits.after.note))
        try:
            if not self.options.build:
                raise NoCommit("nothing was built, as --no-build asks.")
            check_buildable(package, self._releases)
            asyncio.run(self._bisect(commits))
        except NoCommit as why:
            if not summary.suspects:
                self._rank(commits, commits.before.sha, commits.after.sha)
            summary.is_answer &= not isinstance(why, BuildsDiffer)
            raise

    @cached_property
    def _releases(self) -> tuple[InstalledRelease, InstalledRelease]:
        package, loader = self.package, self.session.loader

        def installed(side: Side, version: str) -> InstalledRelease:
            loader.user_files.restore(task := side.task(package.stages[0]))
            return InstalledRelease.of(loader.installer, task.spec, package.project, version)

        before, after = self.problem.case.sides
        return installed(before, package.before), installed(after, package.after)

    def _find_range(self, given: str | None) -> CommitRange:
        """The range in the user's repository, or in the first that the package names and has it."""
        versions = (self.package.after, self.package.before)
        sources = filter(None, map(git.GIT_URL.fullmatch, versions))
        urls = [given] if given else [m["url"] + (m["fragment"] or "") for m in sources]
        urls = urls or urls_in(release.metadata for release in reversed(self._releases))
        problems = []
        for url in dict.fromkeys(urls):
            try:
                with self.session.progress.doing(printable(f"reading {host.redact(url)}")):
                    return self._range_in(url)
            except NoCommit as why:
                problems.append(f"{host.redact(url)}: {why}")
            except (InputError, InfrastructureError) as error:
                if given:
                    raise
                problems.append(f"{host.redact(url)}: {clip(' '.join(str(error).split()), 200)}")
        if given:
            raise NoCommit(problems[0])
        self.summary.notes += problems
        what = "that could be used" if problems else "with an http or https URL"
        raise NoCommit(f"its metadata names no repository {what}. Give one with --repo.")

    def _range_in(self, url: str) -> CommitRange:
        address, _, subfolder = url.partition("#subdirectory=")
        history = History(git.open_history(self.session.loader.installer.cache, address))
        finder, (old, new) = ReleaseFinder(history, self.package.project), self._releases
        versions = [Version(r.version) for r in (old, new) if is_version(r.version)]
        is_upgrade = versions == sorted(versions)
        before = finder.commit_of(old, is_later=not is_upgrade)
        after = finder.commit_of(new, is_later=is_upgrade)
        if before.sha == after.sha:
            raise NoCommit(f"both releases were made from {before.label}, so their builds differ.")
        if not (base := history.merge_base(before.sha, after.sha)):
            raise NoCommit(f"{before.label} and {after.label} share no history. Is it shallow?")
        likely = unquote(subfolder).strip("/") or None
        folder = history.project_folder(after.sha, self.package.project, likely)
        return CommitRange(history=history, before=before, after=after, base=base, folder=folder)

    async def _bisect(self, commits: CommitRange) -> None:
        builder = self._builder(commits)
        tester = self._tester(builder)
        try:
            await self._check_ends(commits, builder, tester)
            search = CommitSearch(
                history=commits.history,
                tester=tester,
                progress=self.session.progress,
                label=self.package.name,
                width=1
                if self.problem.metric
                else min(max(usable_cores() // 2, 1), MAX_BUILDS_AT_ONCE),
            )
            named, found = await search.run(commits.before.sha, commits.after.sha, commits.base)
        finally:
            self.summary.tried = [
                {"sha": sha, "result": _result(builder, tester, sha)} for sha in builder.tried
            ]
        if named:
            self._name(commits, named)
        if found:
            self._rank(commits, found.old, found.new)
            reason = (
                f"it is after {short(found.old)} and up to {short(found.new)}, and the commits "
                f"tried between them could not be tested. {found.evidence}."
            )
            if not named:
                raise NoCommit(reason)
            self.summary.notes.append(f"Within that merge {reason}")

    def _builder(self, commits: CommitRange) -> CommitBuilder:
        session, problem = self.session, self.problem
        return CommitBuilder(
            history=commits.history,
            package=self.package,
            folder=commits.folder,
            is_native=any(release.native_bytes for release in self._releases),
            seconds=self.options.timeout or BUILD_SECONDS,
            bad=problem.chain(problem.bad, session.loader),
            good=problem.chain(self._good, session.loader),
            probes=ProbeRunner(
                attempts=session.attempts,
                installer=HookInstaller(locks=session.locks, as_of=session.as_of),
                stage=problem.bad.stage,
                timeout=self.options.timeout,
            ),
            locks=session.locks,
            progress=session.progress,
        )

    @property
    def _good(self) -> Side:
        """The side that works; or, where both fail, the earlier."""
        return self.problem.good or self.problem.case.good

    @property
    def _order(self) -> int:
        """1 if the good side is the finding's first, and else -1."""
        return 1 if self._good is self.problem.case.sides[0] else -1

    def _tester(self, builder: CommitBuilder) -> CommitTester:
        problem = self.problem
        if problem.metric:
            good, bad = [problem.finding["metric"][end] for end in ("before", "after")][
                :: self._order
            ]
            return MetricTester(builder=builder, name=problem.metric, good=good, bad=bad)
        return FailureTester(
            builder=builder,
            good=_outcome(self._good),
            bad=None if problem.varies else _outcome(problem.bad),
            rate=problem.finding["rate"],
        )

    async def _check_ends(
        self, commits: CommitRange, builder: CommitBuilder, tester: CommitTester
    ) -> None:
        good, bad = (commits.before, commits.after)[:: self._order]
        for end in (bad, good):
            if not await builder.probe(end.sha):
                raise NoCommit(f"{end.label} {builder.untestable[end.sha]}")
        if how := await tester.check_ends(good.sha, bad.sha):
            raise BuildsDiffer(
                f"the builds of {commits.before.label} and {commits.after.label} do not behave "
                f"like the released wheels: {how}. A wheel may have been built from another "
                "commit, or with other tools."
            )

    def _name(self, commits: CommitRange, found: CommitBoundary) -> None:
        history, summary = commits.history, self.summary
        old, new = (history.repository.absent_files(sha) for sha in (found.old, found.new))
        if lost := [path for path in {*old} ^ {*new} if not NOT_SHIPPED.search(path)]:
            raise NoCommit(
                f"it changes at {short(found.new)}, but that may be because the repository lacks "
                f"the contents of {min(lost)} on one side. Give a whole clone with --repo."
            )
        if absent := ", ".join(sorted({*old, *new})[:5]):
            summary.notes.append(f"The builds lacked what the repository does not hold: {absent}.")
        commit = history.commit(found.new)
        summary.commit = self._row(commits, commit) | {
            "parent": found.old,
            "effect": _effect(self.problem.finding["kind"], is_bad=found.is_new_bad),
            "evidence": found.evidence,
        }
        summary.is_answer = True
        if len(commit.parents) > 1:
            summary.notes.append("It is a merge, and no single commit in it was shown to do this.")
        if history.merge_base(commit.sha, commits.after.sha) != commit.sha:
            summary.notes.append(
                f"It is on the branch of {commits.before.label} only. {commits.after.label} lacks "
                "it, and behaves as the commit at which the two branches part."
            )

    def _rank(self, commits: CommitRange, old: str, new: str) -> None:
        summary, folder = self.summary, commits.folder or ""
        ranking = Ranking(
            history=commits.history, clues=self.clues, folder=folder, notes=summary.notes
        )
        with self.session.progress.doing("ranking the commits"):
            ranked = ranking.between(old, new)
        # Where they are few, the list of them all is an answer with no clue.
        listed = ranked if len(ranked) <= MAX_SUSPECTS else [s for s in ranked if s.score]
        summary.suspects = [
            self._row(commits, suspect.commit) | {"why": suspect.why}
            for suspect in listed[:MAX_SUSPECTS]
        ]
        summary.is_answer |= bool(listed)
        hint = " No clue points to any: run matrix explain, reduce or workaround first."
        summary.notes.append(
            f"Commits in the range that change code: {len(ranked):,}."
            + hint * bool(ranked and not listed)
        )

    def _row(self, commits: CommitRange, commit: Commit) -> Row:
        history = commits.history
        numbers = (history.pull_request(commit, end.sha) for end in (commits.after, commits.before))
        page = self._page or web_url(history.repository.url)
        return {
            "sha": commit.sha,
            "subject": commit.subject,
            "pull_request": next(filter(None, numbers), None),
            "url": page and f"{page}/commit/{commit.sha}",
        }

    @cached_property
    def _page(self) -> str | None:
        """For a clone on this machine: the pages of the repository that the package names."""
        if not (self.summary.repository or "").startswith("file:"):
            return None
        urls = urls_in(release.metadata for release in reversed(self._releases))
        return next((web_url(url) for url in urls if re.search(r"//git(hub|lab)\.", url)), None)


class BuildsDiffer(NoCommit):
    """The releases' commits, once built, do not show what their wheels do."""


def _outcome(side: Side) -> Outcome:
    return Failure(side.stage, side.failures[0]["signature"]) if side.failures else None


def _effect(kind: str, *, is_bad: bool) -> str:
    return ("breaks" if is_bad else "fixes") if kind in ("break", "fix") else "changes"


def _result(builder: CommitBuilder, tester: CommitTester, sha: str) -> str:
    seen = tester.observation(sha)
    if seen and seen.outcomes:
        return "bad" if any(seen.outcomes) else "good"
    return builder.untestable.get(sha, "built")
