"""What every format says of a run, read once."""

from functools import cached_property

from matrix.db import read
from matrix.db.database import Database
from matrix.db.order import axis_values
from matrix.formatting import cell_tally, count
from matrix.report.comparison import Comparison
from matrix.report.grid import marks_of, newest_passing

MOST_EARLIER = 29


class ReportContents:
    """A run's cells, findings and predecessors: the input of each report format."""

    def __init__(self, db: Database, number: int) -> None:
        self.db = db
        self.run = read.run(db, number)
        self.findings = read.of_runs(db, "findings", [number])
        self.cells = read.of_runs(db, "results", [number])
        self.swept = [cell for cell in self.cells if cell["origin"] == "sweep"]
        self.axes = axis_values(db, self.run, self.cells)
        self.marks = marks_of(self.cells, self.axes)
        # A bisection sweeps its two ends only, which make no history and name nothing newest.
        self._is_sweep = self.run["verb"] != "bisect"
        self.earlier = read.predecessors(db, number, MOST_EARLIER) if self._is_sweep else []

    @property
    def summary(self) -> str:
        """One line that counts the cells and findings."""
        cells = cell_tally([cell["status"] for cell in self.swept])
        return f"{cells}, {count(len(self.findings), 'finding')}"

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
