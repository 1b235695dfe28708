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
    job: str
    exit_code: int
    document: Row
    """The run as JSON."""
    night: Night | None = None
    """None if the job could not be run."""
    findings: list[Row] = field(default_factory=list)

    @property
    def completed(self) -> Night | None:
        """A night with a fault is compared with nothing later, so all its news comes again."""
        return self.night if self.exit_code in (0, 1) else None

    @property
    def has_news(self) -> bool:
        return bool(self.findings or (self.night and self.night.changes))

    def lines(self) -> list[Text]:
        return [
            Text(printable(f"{self.job}: {self._verdict()}"), "bold"),
            *map(finding_text, self.findings),
            *(Text(printable(note)) for note in self.document["notes"]),
            *([Text(self._tally(), "dim")] if self.night else []),
        ]

    def text(self) -> str:
        return "\n".join(line.plain for line in self.lines())

    def changes(self) -> list[Row]:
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
        news = [f"{count(amount, 'cell')} {kind.phrase}" for kind, amount in kinds.items()]
        news += [count(len(self.findings), "finding")] * bool(self.findings)
        if self.exit_code == 3:
            return ", ".join(["INCOMPLETE", *news])
        return ", ".join(news) or "nothing new" + " so far" * bool(self.night.left)

    def _tally(self) -> str:
        run = self.document
        statuses = [cell["status"] for cell in run["cells"] if cell["origin"] == "sweep"]
        return (
            f"Run {run['run']}: {cell_tally(statuses)}; "
            f"{count(run['executed'], 'attempt')} executed, {run['reused']:,} reused."
        )


def exit_code(entries: Sequence[NightSummary]) -> int:
    """2 promises that nothing was run, so one bad job among others is a fault of the night."""
    codes = {entry.exit_code for entry in entries}
    return 3 if 2 in codes and len(codes) > 1 else max(codes)


def document(entries: Sequence[NightSummary], notes: Sequence[str]) -> Row:
    """The JSON of `run` over all the jobs, with what changed, and each job's own part in it."""
    runs = [entry.document for entry in entries]
    return {
        "run": max(filter(None, (run["run"] for run in runs)), default=None),
        **{name: sum(run[name] for run in runs) for name in ("executed", "reused")},
        **{
            name: [row | {"job": entry.job} for entry in entries for row in entry.document[name]]
            for name in ("cells", "findings")
        },
        "changes": [change for entry in entries for change in entry.changes()],
        "notes": [*(note for run in runs for note in run["notes"]), *notes],
        "jobs": [
            {
                "job": entry.job,
                "run": entry.document["run"],
                "exit_code": entry.exit_code,
                "left": entry.night.left if entry.night else 0,
            }
            for entry in entries
        ],
    }
