"""What `matrix compare` found, as a table against the baseline, as sentences and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from matrix.db.read import Row
from matrix.failures.status import Status
from matrix.formatting import clip, count, describe, error_of, short
from matrix.records import USAGE
from matrix.report.figures import MAX_OWN_METRICS, column_title, quantity
from matrix.steps.judging.names import METRICS as JUDGED

TIME_WORDS = {"same": "same", "lower": "faster", "higher": "slower", "unclear": "cannot tell"}
OTHER_WORDS = TIME_WORDS | {"lower": "lower", "higher": "higher"}
OUTPUT_VERDICTS = ("identical", "close", "different")
MAX_ERROR_CHARACTERS = 200
LEGEND = "Figures are medians. A ratio is to the baseline, round by round, with its 95% interval."


@dataclass(frozen=True)
class BaselineTable:
    """One target's baseline and the cells that were compared with it, as rows of text."""

    comparisons: Sequence[Row]

    @property
    def baseline(self) -> Row:
        """The cell that the others are compared with."""
        cell: Row = self.comparisons[0]["baseline"]
        return cell

    @property
    def varied(self) -> list[str]:
        """The axes that have several values."""
        return [
            name
            for name, value in self.baseline["axes"].items()
            if any(one["cell"]["axes"][name] != value for one in self.comparisons)
        ]

    @property
    def title(self) -> str:
        """The target, and the axes that have one value."""
        held = {n: value for n, value in self.baseline["axes"].items() if n not in self.varied}
        return f"{self.baseline['target']}  {describe(held)}".strip()

    @property
    def metric(self) -> str | None:
        """The metric that the verdicts are about."""
        return next((one["metric"] for one in self.comparisons if one["rounds"]), None)

    @property
    def header(self) -> list[str]:
        """The titles of the columns."""
        target = self.baseline["target"]
        main = [column_title(self.metric, target), "ratio", "verdict"] if self.metric else []
        others = (column_title(name, target) for name in self._others)
        return [*self.varied, "status", *main, *others, *["outputs"] * self._has_outputs]

    @property
    def rows(self) -> list[list[str]]:
        """The baseline's row, and then each comparison's."""
        # A cell that settled early saw only the first of the baseline's rounds.
        levels = {
            name: quantity(name, found["baseline"])
            for one in sorted(self.comparisons, key=lambda one: one["rounds"])
            for name, found in one["metrics"].items()
        }
        main = [levels.get(self.metric, ""), "1", "baseline"] if self.metric else []
        first = [*main, *map(levels.__getitem__, self._others), *[""] * self._has_outputs]
        return [self._place(self.baseline) + first, *map(self._row, self.comparisons)]

    def verdicts(self) -> list[str]:
        """For each comparison, what it comes to."""
        return [" ".join(self._sentences(one)) for one in self.comparisons]

    @property
    def _has_outputs(self) -> bool:
        return any(one["outputs"] for one in self.comparisons)

    @property
    def _others(self) -> list[str]:
        present = list(dict.fromkeys(name for one in self.comparisons for name in one["metrics"]))
        sizes = [name for name in present if name.endswith(".size_bytes")]
        own = [n for n in present if n.partition(".")[2] not in (*USAGE, *JUDGED, "size_bytes")]
        # Every inference step has a time to load the model, which is news only if it changed.
        own = [n for n in own if not n.endswith(".compile_seconds") or self._differs(n)]
        own = [name for name in own if name != self.metric][:MAX_OWN_METRICS]
        memory = [name for name in present if name.endswith(".peak_mb")]
        return [name for name in (*own, *memory[-1:], *sizes[-1:]) if name != self.metric]

    def _differs(self, metric: str) -> bool:
        found = (one["metrics"].get(metric, {}).get("verdict") for one in self.comparisons)
        return not {"lower", "higher"}.isdisjoint(found)

    def _place(self, cell: Row) -> list[str]:
        return [*(short(cell["axes"][name]) for name in self.varied), cell["status"]]

    def _row(self, one: Row) -> list[str]:
        row, metrics = self._place(one["cell"]), one["metrics"]
        if self.metric and (main := metrics.get(self.metric)):
            word = _words(self.metric)[main["verdict"]]
            row += [quantity(self.metric, main["value"]), ratio_text(main), word]
        elif self.metric:
            row += ["", "", ""]
        row += [_beside(name, metrics[name]) if name in metrics else "" for name in self._others]
        return row + [_outputs_text(one["outputs"])] * self._has_outputs

    def _name(self, cell: Row) -> str:
        return describe({name: cell["axes"][name] for name in self.varied})

    def _sentences(self, one: Row) -> Iterator[str]:
        cell, metric = one["cell"], one["metric"]
        name, first = self._name(cell), self._name(self.baseline)
        if main := one["rounds"] and one["metrics"].get(metric):
            figures = (
                f"{quantity(metric, main['value'])} against {quantity(metric, main['baseline'])}"
            )
            ratio = f", ratio {ratio_text(main)}" * (main["ratio"] is not None)
            rounds = count(one["rounds"], "round")
            yield f"{_claim(name, first, metric, main)}: {metric} is {figures}{ratio}, in {rounds}."
            name = "It"
        elif cell["signature"] is None:
            yield f"{name} passes, but was not timed against {first}."
        if cell["signature"] is not None:
            status = Status(cell["status"])
            how = "fails" if status.is_failure else "cannot be tested"
            error = clip(error_of(cell), MAX_ERROR_CHARACTERS).rstrip(".")
            kind = f" ({status})" * (status is not Status.FAIL and not error.startswith(status))
            yield f"{name} {how} at {cell['stage']}{kind}: {error}."
        for other in self._others:
            if (found := one["metrics"].get(other)) and found["verdict"] in ("lower", "higher"):
                yield f"Its {other.partition('.')[2]} is {found['verdict']}."
        if one["outputs"]:
            yield f"Its outputs are {_worst(one['outputs'])}."


def baseline_tables(comparisons: Sequence[Row]) -> list[BaselineTable]:
    """A table for each target that has comparisons."""
    by_baseline = groupby(comparisons, lambda one: one["baseline"]["cell"])
    return [BaselineTable(list(group)) for _, group in by_baseline]


def comparisons_document(comparisons: Sequence[Row]) -> Row:
    """The fields `baseline` and `comparisons` of `--json`."""
    tables = baseline_tables(comparisons)
    return {
        "baseline": {name: value for t in tables for name, value in t.baseline["axes"].items()},
        "comparisons": [
            {
                "cell": one["cell"]["cell"],
                **{name: one["cell"][name] for name in ("target", "axes", "status")},
                **{name: one[name] for name in ("rounds", "metrics", "outputs")},
                "summary": summary,
            }
            for table in tables
            for one, summary in zip(table.comparisons, table.verdicts(), strict=True)
        ],
    }


def ratio_text(found: Row) -> str:
    """Such as "0.96 (0.93 to 0.99)"."""
    if found["ratio"] is None:
        return ""
    if not found["interval"]:
        return f"{found['ratio']:.2f} (no interval yet)"
    low, high = found["interval"]
    # An interval that excludes 1 must not seem to reach it.
    digits = 3 if any(end != 1 and round(end, 2) == 1 for end in (low, high)) else 2
    digits = 4 if low < 0.05 else digits
    ratio = f"{found['ratio']:.{digits}f}"
    return f"{ratio} ({low:.{digits}f} to {high:.{digits}f})" if low < high else ratio


def _words(metric: str) -> dict[str, str]:
    return TIME_WORDS if metric.endswith(("seconds", "_ms")) else OTHER_WORDS


def _claim(name: str, first: str, metric: str, found: Row) -> str:
    verdict, words, bare = found["verdict"], _words(metric), metric.partition(".")[2]
    if words is TIME_WORDS:
        return {
            "same": f"{name} has the same speed as {first}, within 5%",
            "unclear": f"Cannot tell whether {name} is slower or faster than {first}",
        }.get(verdict, f"{name} is {words[verdict]} than {first}")
    is_equal = found["interval"] in (None, [1, 1])
    return {
        "same": f"{name} has the same {bare} as {first}" + ", within 5%" * (not is_equal),
        "unclear": f"Cannot tell whether {name} has a higher or a lower {bare} than {first}",
    }.get(verdict, f"{name} has a {verdict} {bare} than {first}")


def _beside(metric: str, found: Row) -> str:
    """A lesser figure, with its ratio only if it is known to differ."""
    differs = found["verdict"] in ("lower", "higher") and found["ratio"] is not None
    return quantity(metric, found["value"]) + (f" ({found['ratio'] - 1:+.1%})" if differs else "")


def _worst(outputs: Sequence[Row]) -> str:
    return str(max((output["verdict"] for output in outputs), key=OUTPUT_VERDICTS.index))


def _outputs_text(outputs: Sequence[Row]) -> str:
    if not outputs or _worst(outputs) == "identical":
        return "identical" * bool(outputs)
    errors, cosines = ([o[n] for o in outputs if o[n] is not None] for n in ("max_error", "cosine"))
    figures = [f"error {max(errors):.2g}"] if errors else []
    figures += [f"cosine {min(cosines):.6f}"] if cosines else []
    return ", ".join([_worst(outputs), *figures])
