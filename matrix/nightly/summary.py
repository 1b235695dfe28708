"""What is said of one job's night: on the terminal, to a webhook and as JSON."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from rich.text import Text

from matrix.db.read import Row
from matrix.formatting import cell_tally, count, printable
from matrix.nightly.night import Night
from matrix.report.finding import finding_text


@dataclass(frozen=True, kw_only=True)
class NightSummary:
    """One job's night as it is reported, or why the job could not be run."""

    job: str
    exit_code: int
    document: Row
    """The run as JSON."""
    night: Night | None = None
    """None if the job could not be run."""
    findings: list[Row] = field(default_factory=list)

    @property
    def completed(self) -> Night | None:
        """The night, unless it had a fault: then its changes are all reported again later."""
        return self.night if self.exit_code in (0, 1) else None

    @property
    def has_changes(self) -> bool:
        """Whether there is a finding or a changed cell to report."""
        return bool(self.findings or (self.night and self.night.changes))

    def lines(self) -> list[Text]:
        """Return the lines for the terminal."""
        return [
            Text(printable(f"{self.job}: {self._verdict()}"), "bold"),
            *map(finding_text, self.findings),
            *(Text(printable(note)) for note in self.document["notes"]),
            *([Text(self._tally(), "dim")] if self.night else []),
        ]

    def text(self) -> str:
        """Return the lines as plain text, for a webhook."""
        return "\n".join(line.plain for line in self.lines())

    def changes(self) -> list[Row]:
        """Return the `changes` of the JSON."""
        ids = {
            (cell["target"], *cell["axes"].items()): cell["id"]
            for cell in self.document["cells"]
            if cell["origin"] == "sweep"
        }
        return [
            {"kind": change.kind, "cell": ids[cell.target, *cell.axes]}
            for change in (self.night.changes if self.night else ())
            for cell in [change.result.cell]
        ]

    def _verdict(self) -> str:
        if not self.night:
            return "NOT RUN"
        kinds = Counter(change.kind for change in self.night.changes)
        changed = [f"{count(amount, 'cell')} {kind.phrase}" for kind, amount in kinds.items()]
        changed += [count(len(self.findings), "finding")] * bool(self.findings)
        if self.exit_code == 3:
            return ", ".join(["INCOMPLETE", *changed])
        return ", ".join(changed) or "nothing new" + " so far" * bool(self.night.left)

    def _tally(self) -> str:
        run = self.document
        statuses = [cell["status"] for cell in run["cells"] if cell["origin"] == "sweep"]
        return (
            f"Run {run['run']}: {cell_tally(statuses)}; "
            f"{count(run['executed'], 'attempt')} executed, {run['reused']:,} reused."
        )


def exit_code(summaries: Sequence[NightSummary]) -> int:
    """Return the code for all jobs. 2 promises that none ran, so one bad job of several gives 3."""
    codes = {summary.exit_code for summary in summaries}
    return 3 if 2 in codes and len(codes) > 1 else max(codes)


def document(summaries: Sequence[NightSummary], notes: Sequence[str]) -> Row:
    """Return the JSON of `run` over all the jobs, with what changed and each job's part."""
    runs = [summary.document for summary in summaries]
    return {
        "run": max(filter(None, (run["run"] for run in runs)), default=None),
        **{name: sum(run[name] for run in runs) for name in ("executed", "reused")},
        **{
            name: [
                row | {"job": summary.job}
                for summary in summaries
                for row in summary.document[name]
            ]
            for name in ("cells", "findings")
        },
        "changes": [change for summary in summaries for change in summary.changes()],
        "notes": [*(note for run in runs for note in run["notes"]), *notes],
        "jobs": [
            {
                "job": summary.job,
                "run": summary.document["run"],
                "exit_code": summary.exit_code,
                "left": summary.night.left if summary.night else 0,
            }
            for summary in summaries
        ],
    }
