"""The stored answers of `matrix upgrade` and `matrix bounds` in words, and for the terminal."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from matrix.db.read import Row
from matrix.formatting import clip, count, printable

MAX_MESSAGE = 240


def held_reason(row: Row) -> str:
    """Why a package goes no further, on one line."""
    release = row.get("next") or row.get("previous")
    message = clip(" ".join(printable(row["message"]).split()), MAX_MESSAGE)
    if not release:
        return "no older release can be installed on this Python"
    if row["reason"] == "fails":
        beside = " and ".join(f"{name} {version}" for name, version in row["with"].items())
        return f"{release} fails{f' with {beside}' * bool(beside)}: {message}"
    if row["reason"] == "untestable":
        return f"{release} could not be tested: {message}"
    if (row.get("declared") and "next" in row) or row["by"] == ["python"]:
        return message
    return f"{release} conflicts with {', '.join(row['by'])}"


def verdicts(answer: Row) -> list[str]:
    """What an answer comes to, in a few sentences."""
    if "bounds" in answer:
        low = [row for row in answer["bounds"] if row["verdict"] == "too low"]
        pins = ", ".join(f"{row['package']} {row['lowest']}" for row in answer["bounds"])
        wrong = (
            f"{row['package']}>={row['declared']} is too low: {held_reason(row)}" for row in low
        )
        return [f"These pass together: {pins}.", *wrong]
    return [
        line
        for name, stage in stages_of(answer)
        for line in (
            summary_line(name, stage),
            *(
                f"{row['package']} is held at {row['version']}: {held_reason(row)}"
                for row in stage["held"]
            ),
        )
    ]


def answer_report(answer: Row) -> Iterator[RenderableType]:
    """Yield an answer for the terminal."""
    if "bounds" in answer:
        yield from _bounds_report(answer)
        return
    for name, stage in stages_of(answer):
        yield Text(summary_line(name, stage), "bold")
        if stage["changes"]:
            yield _table(
                [],
                [
                    [r["package"], r["before"] or "absent", "->", r["after"] or "absent"]
                    for r in stage["changes"]
                ],
            )
        yield from [Text("Held back", "bold")] * bool(stage["held"])
        for row in stage["held"]:
            more = f"   more: matrix show {row['finding']}" * bool(row["finding"])
            held = f"  {row['package']} {row['version']} (newest {row['newest']})"
            yield Text.assemble(f"{held}: {held_reason(row)}", (more, "dim"))
        if constraints := constraint_lines(stage):
            yield Text("Constraints to paste", "bold")
            yield from (f"  {line}" for line in constraints)
        if stage["changes"] and stage["uv_lock"]:
            yield from (Text("The same set in a uv project", "bold"), f"  {stage['uv_lock']}")
        yield ""


def stages_of(answer: Row) -> list[tuple[str, Row]]:
    """Each stage's name and part of an answer. A command's one stage has no name."""
    return list(answer["stages"].items()) if "stages" in answer else [("", answer)]


def summary_line(name: str, stage: Row) -> str:
    """A stage's upgrade in one sentence."""
    changed, held = count(len(stage["changes"]), "change"), len(stage["held"]) or "none"
    where = f" for {name}" * bool(name) + f", on Python {stage['python']}"
    return f"The newest set that passes{where}: {changed}, {held} held back."


def constraint_lines(stage: Row) -> list[str]:
    """The limits that keep the failing releases out, each with its reason."""
    return [f"{r['constraint']}  # {held_reason(r)}" for r in stage["held"] if r["constraint"]]


def bounds_rows(answer: Row) -> list[list[str]]:
    """The table of bounds, with its header first."""
    return [
        ["package", "declared", "lowest", "bound", "below that"],
        *(
            [
                row["package"] + (f" in {row['stage']}" if "stage" in row else ""),
                *(row["declared"] or "none", row["lowest"], row["verdict"], held_reason(row)),
            ]
            for row in answer["bounds"]
        ),
    ]


def _bounds_report(answer: Row) -> Iterator[RenderableType]:
    pythons = ", ".join(dict.fromkeys(stage["python"] for _, stage in stages_of(answer)))
    header, *rows = bounds_rows(answer)
    yield Text(f"The oldest releases that pass together, on Python {pythons}", "bold")
    yield _table(header, rows)
    if wrong := [row for row in answer["bounds"] if row["verdict"] in ("too low", "missing")]:
        yield Text("Bounds to paste", "bold")
        yield from (f"  {row['package']}>={row['lowest']}" for row in wrong)
    yield ""


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(box=None, padding=(0, 0, 0, 2), show_header=bool(header))
    for title in header or rows[0]:
        table.add_column(Text(title), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table
