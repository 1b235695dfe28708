"""A finding in words, how the locks of its two cells differ, and their releases' notes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date

from rich.text import Text

from matrix.db.read import Row
from matrix.executor.task import is_judge
from matrix.formatting import error_of, printable, short
from matrix.records import Difference
from matrix.report.blame import blame_lines
from matrix.report.explanations import where_lines
from matrix.report.workarounds import closing_lines

COLOURS = {"break": "red", "fix": "green", "change": "yellow", "metric": "magenta"}
INDENT = "\n" + " " * 7


def finding_text(finding: Row, *, more: bool = True) -> Text:
    """Return a finding for the terminal: the answer, the evidence, the cause, what works."""
    needs = " and ".join(f"{name} {' or '.join(v)}" for name, v in finding["requires"].items())
    answer = f"{finding['axis']} {short(finding['before'])} -> {short(finding['after'])}"
    place = f"at {finding['stage']}" + (f", only with {short(needs)}" if needs else "")
    rate = f"; fails in about {finding['rate']:.0%} of runs" if finding["rate"] else ""
    works = "as before" if finding["metric"] else "works"
    lines = [
        metric_text(finding["metric"]) if finding["metric"] else error_of(finding),
        f"{finding['evidence']}{rate}; confidence {finding['confidence']:.1%}",
        *finding["notes"],
        f"cause: {_cause(finding)}",
        *where_lines(finding),
        f"{works}: {', or '.join(finding['works']) or 'nothing that was tried'}",
        *blame_lines(finding),
        *closing_lines(finding),
    ]
    return Text.assemble(
        (f"{finding['kind'].upper():<7}", f"bold {COLOURS[finding['kind']]}"),
        (answer, "bold"),
        "   (a range)" * bool(finding["skipped"]),
        f"   {place}",
        printable("".join(INDENT + line for line in lines)),
        (f"{INDENT}more: matrix show {finding['id']}" * more, "dim"),
    )


def metric_text(metric: Row) -> str:
    """Say how a metric has changed."""
    ratio = f" ({metric['ratio'] - 1:+.1%})" if metric["ratio"] is not None else ""
    went = f"{metric['name']} goes {metric['direction']}"
    return f"{went}, from {metric['before']:.4g} to {metric['after']:.4g}{ratio}"


def _cause(finding: Row) -> str:
    changes = (
        change + f" in {' and '.join(stages)}" * (stages != [finding["stage"]])
        for change, stages in by_change(finding["cause"])
    )
    return "; ".join(changes) or "not narrowed down to a package"


def by_change(cause: list[Row], arrow: str = "->") -> list[tuple[str, list[str]]]:
    """Return each difference between the locks in words, with the stages that it is in."""
    stages: dict[str, list[str]] = {}
    for item in cause:
        before, after = (short(item[side] or "absent") for side in ("before", "after"))
        stages.setdefault(f"{item['package']} {before} {arrow} {after}", []).append(item["stage"])
    return list(stages.items())


@dataclass(frozen=True)
class ReleaseNotes:
    """The dates and the release notes that could be found for a finding's packages."""

    dates: Mapping[tuple[str, str], date] = field(default_factory=dict)
    """When each package and version was released."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """The address of each package's release notes."""

    def dated(self, package: str, version: str | None) -> str:
        """Return a version with its date, if that is known."""
        day = self.dates.get((package, version or ""))
        return short(version or "absent") + f" ({day})" * bool(day)


def differences(before: Row, after: Row) -> list[Difference]:
    """Return how two cells' locks differ in shared stages. `python` counts as a package."""
    found = []
    # The cell that is the reference has no judge, which would put the two lists out of step.
    own = ([s for s in cell["stages"] if not is_judge(s["stage"])] for cell in (before, after))
    for stages in zip(*own, strict=False):
        one, other = ({"python": stage["python"], **stage["packages"]} for stage in stages)
        found += [
            Difference(stages[0]["stage"], name, one.get(name), other.get(name))
            for name in sorted({*one, *other})
            if one.get(name) != other.get(name)
        ]
    return found


def is_cause(difference: Difference, finding: Row) -> bool:
    """Whether a difference between the locks was shown to cause the finding."""
    place = (difference.stage, difference.package)
    return any((item["stage"], item["package"]) == place for item in finding["cause"])
