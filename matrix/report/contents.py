"""What every format says of a run, read once."""

from functools import cached_property

from matrix.db import answers, figures, read
from matrix.db.database import Database
from matrix.db.order import axis_values
from matrix.failures.status import Status
from matrix.formatting import cell_tally, count, short
from matrix.report import upgrade
from matrix.report.baseline import baseline_tables
from matrix.report.comparison import Comparison
from matrix.report.figures import CellFigures, tolerance_text
from matrix.report.finding import metric_text
from matrix.report.grid import marks_of, newest_passing

MOST_EARLIER, MOST_VERDICTS = 29, 8


class ReportContents:
    """A run's cells, findings and predecessors: the input of each report format."""

    def __init__(self, db: Database, number: int) -> None:
        self.db = db
        self.run = read.run(db, number)
        self.findings = answers.findings_of_run(db, number)
        self.cells = read.of_runs(db, "results", [number])
        self.swept = [cell for cell in self.cells if cell["origin"] == "sweep"]
        self.axes = axis_values(db, self.run, self.cells)
        self.marks = marks_of(self.cells, self.axes)
        self.figures = CellFigures.of(db, number, self.findings)
        self.baseline_tables = baseline_tables(figures.comparisons(db, number))
        self.tolerance = tolerance_text(self.cells)
        # A bisection sweeps its two ends only, which make no history and name nothing newest.
        self._is_sweep = self.run["verb"] not in ("bisect", "upgrade", "bounds")
        self.earlier = read.predecessors(db, number, MOST_EARLIER) if self._is_sweep else []

    @property
    def summary(self) -> str:
        """One line that counts the cells and findings."""
        cells = cell_tally([cell["status"] for cell in self.swept])
        return f"{cells}, {count(len(self.findings), 'finding')}"

    @property
    def verdicts(self) -> list[str]:
        """What the run comes to, in a few sentences with which a report opens."""
        found = [note for note in self.run["notes"] if note.startswith("No answer: ")]
        found += [verdict for table in self.baseline_tables for verdict in table.verdicts()]
        if answer := answers.of_run(self.db, self.run["id"]):
            return upgrade.verdicts(answer)
        found += map(_finding_verdict, self.findings)
        if more := len(found[MOST_VERDICTS:]):
            return [*found[:MOST_VERDICTS], f"And {more:,} more, below."]
        return found or [self._cells_verdict()]

    def _cells_verdict(self) -> str:
        statuses = [Status(cell["status"]) for cell in self.swept]
        tested = [status for status in statuses if status.is_evidence]
        if not self.run["finished_at"]:
            return "There is no verdict yet."
        if not tested:
            return "No cell could be tested."
        untested = len(statuses) - len(tested)
        rest = f" {count(untested, 'cell')} could not be tested." * bool(untested)
        if failed := sum(status.is_failure for status in tested):
            share = f"{failed:,} of {count(len(tested), 'cell')}"
            return f"{share} failed, and no release or value was found to cause it.{rest}"
        return f"Every {'tested ' * bool(untested)}cell passes.{rest}"

    @cached_property
    def cell_explanations(self) -> dict[int, read.Row]:
        """The answers of `matrix explain --cell` about the run's swept cells, by their ids."""
        if not answers.has_any(self.db, "explain"):
            return {}
        subjects = {c["cell"]: answers.subject_of_cell(self.db, c["cell"]) for c in self.swept}
        found = {
            n: answers.latest(self.db, subject)["explanation"] for n, subject in subjects.items()
        }
        return {cell: one for cell, one in found.items() if one and one["suspects"]}

    @property
    def explanations(self) -> dict[str, read.Row]:
        """Every answer of `matrix explain` that has suspects, by the name of what it is about."""
        found = {f"finding {finding['id']}": finding["explanation"] for finding in self.findings}
        found |= {f"cell {cell}": one for cell, one in self.cell_explanations.items()}
        return {subject: one for subject, one in found.items() if one and one["suspects"]}

    @property
    def newest_passing(self) -> list[read.Row]:
        """The newest passing cell of each target."""
        return newest_passing(self.db, self.run, self.cells) if self._is_sweep else []

    @cached_property
    def comparison(self) -> Comparison | None:
        """The differences from the previous run, if there is one."""
        for earlier in self.earlier[-1:]:
            cells = read.of_runs(self.db, "results", [earlier["id"]]) + self.cells
            return Comparison.of((earlier["id"], self.run["id"]), cells, cells)
        return None


def _finding_verdict(finding: read.Row) -> str:
    before, after = short(finding["before"]), short(finding["after"])
    if finding["metric"]:
        return f"From {finding['axis']} {before} to {after}, {metric_text(finding['metric'])}."
    does = {"break": "breaks", "fix": "fixes"}.get(finding["kind"], "changes the failure of")
    needs = " and ".join(f"{name} {' or '.join(v)}" for name, v in finding["requires"].items())
    only = f", only with {short(needs)}" * bool(needs)
    return f"Going from {finding['axis']} {before} to {after} {does} {finding['stage']}{only}."
