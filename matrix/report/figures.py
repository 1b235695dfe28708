"""The measured figures of a run's cells: which are worth showing, and how they are written."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import comb
from statistics import median

from matrix.db import figures
from matrix.db.database import Database
from matrix.db.read import Row
from matrix.failures.status import Status
from matrix.records import USAGE
from matrix.steps.judging.names import METRICS as JUDGED

MAX_OWN_METRICS = 3
COVERAGE = 0.95


@dataclass(frozen=True)
class CellFigures:
    """What a run measured for each of its cells."""

    samples: Mapping[int, Mapping[str, Sequence[float]]]
    """The values of each cell's metrics that were measured more than once."""
    searched: Sequence[str]
    """The metrics that findings are about."""

    @classmethod
    def of(cls, db: Database, run: int, findings: Iterable[Row] = ()) -> "CellFigures":
        """Read the figures of a run."""
        searched = [finding["metric"]["name"] for finding in findings if finding["metric"]]
        return cls(figures.samples(db, run), searched)

    def metrics(self, cells: Sequence[Row]) -> list[str]:
        """The metrics to show for some cells of one target, the most telling first."""
        present = list(
            dict.fromkeys(n for cell in cells if _has_run(cell) for n in cell["metrics"])
        )
        prefix = f"{cells[0]['target']}."
        names = [name.removeprefix(prefix) for name in present if name.startswith(prefix)]
        time = "latency_ms" if "latency_ms" in names else "seconds"
        own = [n for n in names if n not in (*USAGE, *JUDGED, time, "size_bytes")][:MAX_OWN_METRICS]
        first = [time, *own] if time == "latency_ms" else [*own, time]
        sizes = [name for name in present if name.endswith(".size_bytes")]
        wanted = [*self.searched, *(prefix + name for name in (*first, "peak_mb")), *sizes[-1:]]
        return [name for name in dict.fromkeys([*wanted, f"{prefix}max_error"]) if name in present]

    def values(self, cell: Row, metric: str) -> Sequence[float]:
        """Each measurement of a metric. A failure's time is no speed, so it has none."""
        if not (_has_run(cell) and metric in cell["metrics"]):
            return []
        return self.samples.get(cell["cell"], {}).get(metric) or [cell["metrics"][metric]]

    def text(self, cell: Row, metric: str) -> str:
        """The median with its unit, and the number of measurements if they differ."""
        if not (values := self.values(cell, metric)):
            return ""
        return quantity(metric, median(values)) + f" (n={len(values)})" * (len(set(values)) > 1)

    def span(self, cells: Sequence[Row]) -> str:
        """The least and the greatest of each metric, for cells that are too many to list."""
        spans = []
        for metric in self.metrics(cells):
            levels = [median(values) for cell in cells if (values := self.values(cell, metric))]
            low, high = (quantity(metric, level) for level in (min(levels), max(levels)))
            spans.append(f"{metric} {low} to {high}")
        return ", ".join(spans)


def _has_run(cell: Row) -> bool:
    return cell["status"] in (Status.PASS, Status.MISMATCH)


def column_title(metric: str, target: str) -> str:
    """A metric's name in a table of one target's cells, which has one size at most."""
    return "size" if metric.endswith(".size_bytes") else metric.removeprefix(f"{target}.")


def quantity(metric: str, value: float) -> str:
    """A metric's value, with the unit that its name implies."""
    if metric.endswith("_bytes"):
        for unit, size in (("GB", 1 << 30), ("MB", 1 << 20), ("kB", 1 << 10)):
            if value >= size:
                return f"{value / size:,.1f} {unit}"
        return f"{value:.0f} B"
    for ending, unit in (("_ms", "ms"), ("seconds", "s"), ("_mb", "MB")):
        if metric.endswith(ending):
            return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """The 95% interval of the median of independent measurements. Six are the fewest for one."""
    ordered, rank, tail = sorted(values), 0, 0
    while (tail := tail + comb(len(values), rank)) / 2 ** len(values) <= (1 - COVERAGE) / 2:
        rank += 1
    return (ordered[rank - 1], ordered[-rank]) if rank else None


def tolerance_text(cells: Iterable[Row]) -> str | None:
    """The tolerances with which these cells' outputs were judged, if any were."""
    applied: dict[str, list[tuple[float, float]]] = {}
    for metrics in (cell["metrics"] for cell in cells):
        for stage in (name.removesuffix(".rtol") for name in metrics if name.endswith(".rtol")):
            if f"{stage}.atol" in metrics:
                both = (metrics[f"{stage}.rtol"], metrics[f"{stage}.atol"])
                applied.setdefault(stage, []).append(both)
    stages = [
        f"rtol {_range(rtols)} and atol {_range(atols)} at {stage}"
        for stage, pairs in applied.items()
        for rtols, atols in [zip(*pairs, strict=True)]
    ]
    return f"Outputs were judged with {'; '.join(stages)}." if stages else None


def _range(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{value:.2g}" for value in (min(values), max(values))))
