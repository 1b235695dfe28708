"""Runs `matrix workaround`, stores its answer, and words it for the terminal and as JSON."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from textwrap import fill

from matrix.cache.directory import Cache
from matrix.config.options import SandboxKind
from matrix.db import answers, workarounds
from matrix.db.database import Database
from matrix.db.read import Row
from matrix.diagnosis.session import DiagnosisSession, open_diagnosis
from matrix.diagnosis.workaround.candidates import Candidate, parse_tries, snippet_of
from matrix.diagnosis.workaround.hook import HookInstaller
from matrix.diagnosis.workaround.oracle import CureOracle
from matrix.diagnosis.workaround.probes import ProbeRunner
from matrix.diagnosis.workaround.problem import Problem
from matrix.diagnosis.workaround.releases import LaterReleases
from matrix.diagnosis.workaround.search import NoWorkaround, Workaround, WorkaroundSearch
from matrix.errors import InfrastructureError, InputError
from matrix.formatting import count, printable
from matrix.progress import Progress
from matrix.report.workarounds import workarounds_listing
from matrix.repro.case import Case
from matrix.repro.old_steps import with_runnable_steps


@dataclass(frozen=True, kw_only=True)
class WorkaroundOptions:
    """The flags of `matrix workaround`."""

    tries: Sequence[str]
    timeout: float | None
    sandbox: SandboxKind
    address: str | None


@dataclass(kw_only=True)
class WorkaroundSummary:
    """What a search for workarounds came to."""

    label: str
    run: int
    executed: int = 0
    reused: int = 0
    found: list[Row] = field(default_factory=list)
    tried: list[Candidate] = field(default_factory=list)
    reason: str | None = None
    """Why none was found."""
    notes: list[str] = field(default_factory=list)

    def document(self) -> Row:
        """What `--json` prints. Its fields are public: add to them, and never change one."""
        return {
            "run": self.run,
            "executed": self.executed,
            "reused": self.reused,
            "workarounds": self.found,
            "tried": _switches([c for c in self.tried if c.is_confirmed]),
            "unconfirmed": _switches([c for c in self.tried if not c.is_confirmed]),
            "reason": self.reason,
            "notes": self.notes,
        }

    def lines(self) -> Iterator[str]:
        """The answer, for people."""
        facts = self.document()
        if self.found:
            yield printable(f"{self.label} works with")
            yield from workarounds_listing(self.found)
            yield ""
        else:
            yield printable(f"No workaround for {self.label}: {self.reason}")
            yield from _listing("Tried", facts["tried"])
            yield from _listing("Given, but perhaps unknown to this release", facts["unconfirmed"])
        yield from map(printable, self.notes)
        yield (
            f"Run {self.run}: {len(facts['tried']):,} of the switches took effect; "
            f"{count(self.executed, 'attempt')} executed, {self.reused:,} reused."
        )


def find_workarounds(db: Database, case: Case, options: WorkaroundOptions) -> WorkaroundSummary:
    """Search for the workarounds of a finding or a cell, and store them."""
    own = parse_tries(options.tries)
    case = with_runnable_steps(case, Cache.default(), Progress().notice)
    problem = Problem.of(case)
    if options.timeout is not None and not 0 < options.timeout < float("inf"):
        raise InputError(f"--timeout: {options.timeout:g} is no time. Give seconds above 0.")
    with open_diagnosis(
        db,
        case,
        "workaround",
        sandbox=options.sandbox,
        address=options.address,
        alone=problem.metric is not None,
    ) as session:
        search = WorkaroundSearch(
            problem=problem,
            probes=ProbeRunner(
                attempts=session.attempts,
                installer=HookInstaller(locks=session.locks, as_of=session.as_of),
                stage=problem.bad.stage,
                timeout=options.timeout,
            ),
            bad=problem.chain(problem.bad, session.loader),
            good=problem.chain(problem.good, session.loader) if problem.good else None,
            own=own,
            events=partial(workarounds.events, db),
        )
        summary = WorkaroundSummary(
            label=problem.bad.label, run=session.store.run, notes=search.notes
        )
        try:
            with session.progress.live():
                summary.found = asyncio.run(_answer(db, session, search))
        except NoWorkaround as why:
            summary.reason = str(why)
        finally:
            session.store.finish([], search.notes)
    summary.tried = search.tried()
    summary.executed, summary.reused = (
        session.attempts.executed,
        len(session.attempts.history.reused),
    )
    answers.save(db, summary.run, case.answers_key, summary.found, is_found=bool(summary.found))
    return summary


async def _answer(db: Database, session: DiagnosisSession, search: WorkaroundSearch) -> list[Row]:
    oracle = await search.prepare()
    if not (found := await search.run(oracle)):
        what = "no switch cures it" if search.tried() else "no switch applies to it"
        raise NoWorkaround(f"{what}. Add variables of your own with --try NAME=VALUE.")
    stages = len({candidate.stage for candidate in search.candidates})
    rows = [_row(one, search.problem.known_fix, name_stages=stages > 1) for one in found]
    try:
        if not search.problem.known_fix:
            await _try_later_releases(db, session, search, oracle, zip(found, rows, strict=True))
    except InfrastructureError as error:  # The workarounds stand without it.
        search.notes.append(f"Later releases could not be tried: {error}")
    return rows


async def _try_later_releases(
    db: Database,
    session: DiagnosisSession,
    search: WorkaroundSearch,
    oracle: CureOracle,
    found: Iterable[tuple[Workaround, Row]],
) -> None:
    """Fill in `fixed_in`, and `later`: the user is often stuck on a release after the first bad."""
    problem = search.problem
    if not problem.axis:
        return
    along, stored = {}, {}
    if not problem.metric:
        same = problem.bad.failures[0]["signature"]
        along = workarounds.results_along(db, problem.bad.cell, problem.axis)
        stored = {value: ended is None for value, ended in along.items() if ended in (None, same)}
    releases = LaterReleases(
        probes=search.probes,
        oracle=oracle,
        locks=session.locks,
        job=problem.case.job,
        bad=search.bad,
        axis=problem.axis,
        hooked=search.always_hooked,
    )
    with session.progress.searching(problem.axis, "the first release that needs no switch"):
        fixed_in = await releases.first_fixed(stored)
    last = await releases.last_failing([value for value in along if along[value]], fixed_in)
    for workaround, row in found:
        row["fixed_in"] = fixed_in
        if last and (is_cured := await releases.is_cured_by(last, workaround.cure)) is not None:
            row["later"] = {"release": last, "cured": is_cured}


def _row(workaround: Workaround, fixed_in: str | None, *, name_stages: bool) -> Row:
    cure, timing = sorted(workaround.cure), workaround.timing
    return {
        "switches": _switches(cure),
        "snippet": snippet_of(cure, name_stages=name_stages),
        "time_ratio": timing and timing.ratio,
        "time_range": timing and list(timing.span),
        "time_metric": timing and timing.metric,
        "fixed_in": fixed_in,
        "later": None,
        "stages": list(dict.fromkeys(candidate.stage for candidate in cure)),
        "passes": workaround.passes,
    }


def _switches(candidates: Sequence[Candidate]) -> list[Row]:
    switches = dict.fromkeys(candidate.switch for candidate in candidates)
    return [{"tool": tool, "name": name, "value": value} for tool, name, value in switches]


def _listing(title: str, switches: list[Row]) -> Iterator[str]:
    yield from [f"{title}:"] * bool(switches)
    for tool, own in groupby(sorted(switches, key=lambda s: s["tool"]), lambda s: s["tool"]):
        settings: dict[str, list[str]] = {}
        for switch in own:
            settings.setdefault(switch["name"], []).append(switch["value"])
        text = "; ".join(f"{name}={', '.join(values)}" for name, values in settings.items())
        yield printable(
            fill(
                f"{tool}: {text}",
                width=100,
                initial_indent="  ",
                subsequent_indent="    ",
                break_on_hyphens=False,
            )
        )
