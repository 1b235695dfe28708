"""The switches to try: those that tools offered, the variables of a lock, and the user's own."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from matrix.db.read import Row
from matrix.envs.lock import is_url
from matrix.errors import InputError
from matrix.executor.execute import THREAD_COUNTS
from matrix.executor.task import Task
from matrix.steps.switches import TOOLS, variables
from matrix.steps.switches._switch import OPTION, Switch


@dataclass(frozen=True, order=True)
class Candidate:
    """A switch in one stage."""

    stage: str
    switch: Switch
    breadth: int = field(default=OPTION, compare=False)
    is_additive: bool = field(default=False, compare=False)
    is_confirmed: bool = field(default=True, compare=False)
    """False if the tool may ignore it without a word."""
    is_users: bool = field(default=False, compare=False)
    needs: str = field(default="", compare=False)
    """A requirement to add to the stage's environment."""

    @property
    def setting(self) -> Hashable:
        """Equal for the candidates that cannot be applied together."""
        return self.stage, self.switch if self.is_additive else self.switch[:2]


def parse_tries(given: Sequence[str]) -> list[Switch]:
    """The variables of `--try`, checked."""
    switches = []
    for text in given:
        name, equals, value = text.partition("=")
        if not (equals and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
            raise InputError(f'--try: "{text}" is no variable. Write NAME=VALUE.')
        if name.startswith("MATRIX_") or name == "VIRTUAL_ENV":
            raise InputError(f"--try: matrix sets {name} itself. Try another variable.")
        switches.append(Switch(variables.NAME, name, value))
    return list(dict.fromkeys(switches))


def offered(stage: str, events: Iterable[Row]) -> list[Candidate]:
    """The switches that the start-up hook found in an attempt of the stage."""
    found: dict[Switch, Candidate] = {}
    standing: Counter[Switch] = Counter()
    for event in events:
        if event["event"] in ("offered", "withdrawn"):
            switch = Switch(*event["switch"])
            standing[switch] += 1 if event["event"] == "offered" else -1
        if event["event"] == "offered":
            facts = {name: event[name] for name in ("breadth", "is_additive", "is_confirmed")}
            found.setdefault(switch, Candidate(stage, switch, **facts))
    return [candidate for switch, candidate in found.items() if standing[switch] > 0]


def known_variables(task: Task) -> Iterator[Candidate]:
    """The variables of the packages in a task's lock, less those that it already has."""
    spec = task.spec
    given = {
        **dict.fromkeys(THREAD_COUNTS, str(math.ceil(spec.resources["cpu"]))),
        **spec.variables,
    }
    for variable in variables.VARIABLES:
        installed = filter(None, map(spec.lock.version_of, variable.packages))
        if not (version := next((v for v in installed if _fits(v, variable.versions)), None)):
            continue
        needs = variable.needs and variable.needs.format(series=_series(version))
        for value in variable.values:
            if given.get(variable.name) != value:
                switch = Switch(variables.NAME, variable.name, value)
                yield Candidate(task.stage, switch, variable.breadth, needs=needs)


def in_tiers(candidates: Sequence[Candidate]) -> list[list[list[Candidate]]]:
    """Groups of one stage and tool, in tiers of one breadth, the narrowest first."""

    def group_of(candidate: Candidate) -> tuple[bool, str, str]:
        return not candidate.is_users, candidate.stage, candidate.switch.tool

    return [
        [list(group) for _, group in groupby(sorted(tier, key=group_of), group_of)]
        for breadth in sorted({candidate.breadth for candidate in candidates})
        for tier in [[candidate for candidate in candidates if candidate.breadth == breadth]]
    ]


def snippet_of(cure: Iterable[Candidate], *, name_stages: bool) -> str:
    """What a user would write to get these switches."""
    lines = []
    for stage, own in groupby(sorted(cure), lambda candidate: candidate.stage):
        lines += [f"# in the stage {stage}"] * name_stages
        for tool, members in groupby(own, lambda candidate: candidate.switch.tool):
            group = list(members)
            lines += [f"pip install --no-deps '{c.needs}'" for c in group if c.needs]
            lines.append(TOOLS[tool].snippet([candidate.switch for candidate in group]))
    return "\n".join(lines)


def _fits(version: str, versions: str) -> bool:
    if not versions or is_url(version):
        return not versions
    return SpecifierSet(versions).contains(version, prereleases=True)


def _series(version: str) -> str:
    return ".".join(map(str, Version(version).release[:2]))
