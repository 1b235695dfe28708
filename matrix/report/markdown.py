"""A run as Markdown. Users' text is always code, where no markup, link or @mention works."""

import re
from collections.abc import Iterable, Iterator

from matrix.db.read import Row
from matrix.formatting import clip, count, describe, error_of, printable, short
from matrix.report.baseline import LEGEND
from matrix.report.contents import ReportContents
from matrix.report.explanations import explanation_lines
from matrix.report.figures import CellFigures
from matrix.report.finding import finding_text
from matrix.report.grid import MOST_MARKS, MOST_ROWS, Grid, Marks, lay_out, mark, tally_marks

MOST_CHARACTERS = 65_000
"""GitHub refuses a comment of more than 65,536."""
WIDEST = 500
CUT_SHORT = "The rest is too long for a comment: `matrix report` writes it all as a page."


def markdown(contents: ReportContents) -> str:
    """Return a run for a pull request or a job summary, cut to fit a comment."""
    kept, room = [], MOST_CHARACTERS
    for block in _blocks(contents):
        room -= len(block) + 2
        kept.append(block if room > 0 else CUT_SHORT)
        if room <= 0:
            break
    return "\n\n".join(kept) + "\n"


def code(text: str) -> str:
    """Return any text as inline code, on one line."""
    line = " ".join(printable(text).split()) or " "
    fence, space = _fence(line, 1), " " * ("`" in line)
    return f"{fence}{space}{line}{space}{fence}"


def block(text: str, language: str = "text") -> str:
    """Return any text as a fenced block."""
    lines = printable(text).rstrip()
    return f"{_fence(lines, 3)}{language}\n{lines}\n{_fence(lines, 3)}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _blocks(contents: ReportContents) -> Iterator[str]:
    run = contents.run
    unfinished = "" if run["finished_at"] else " **It has not finished.**"
    yield f"## matrix: {_code(run['job'])}"
    yield from _list(f"**{_code(verdict)}**" for verdict in contents.verdicts)
    yield f"Run {run['id']} of {run['started_at'][:10]}: {contents.summary}.{unfinished}"
    yield from map(_code, filter(None, [contents.tolerance]))
    for table in contents.baseline_tables:
        rows = [[text and _code(text) for text in row] for row in (table.header, *table.rows)]
        body = [_rows(rows), *[LEGEND] * bool(table.metric)]
        yield from _section(f"{_code(table.title)} against the baseline", body)
    yield from _section("Findings", (_block(finding_text(f).plain) for f in contents.findings))
    for subject, explanation in contents.explanations.items():
        text = "\n".join(explanation_lines(explanation))
        yield from _section(f"Where the two sides of {subject} differ", [_block(text)])
    newest = [
        f"Newest that passes {cell['target']}: {describe(cell['axes'])}"
        for cell in contents.newest_passing
    ]
    yield from _section("Notes", _list(map(_code, [*run["notes"], *newest])))
    if comparison := contents.comparison:
        changes = (
            f"**{kind}**, {count(len(cells), 'cell')}: {_code(description)}"
            for (kind, description), cells in comparison.groups.items()
        )
        summary = f"{comparison.summary.capitalize()}."
        yield from _section(f"Since run {comparison.before}", [summary, *_list(changes)])
    for grid in () if contents.baseline_tables else lay_out(contents.swept, contents.axes):
        held = [_code(describe(grid.held))] if grid.held else []
        body = [*held, _table(grid, contents.marks, contents.figures)]
        body += map(_code, filter(None, [grid.caption(contents.figures)]))
        yield from _section(f"Cells of {_code(grid.target)}", body)
    yield from _list(
        f"[{number}] at {_code(stage)}: {_code(error_of(cell))}"
        + (f" (expected: {_code(cell['expected'])})" if cell["expected"] else "")
        for (stage, _), (number, cell) in contents.marks.items()
        if cell["origin"] == "sweep"
    )


def _section(title: str, blocks: Iterable[str]) -> list[str]:
    body = list(blocks)
    return [f"### {title}", *body] if body else []


def _list(items: Iterable[str]) -> list[str]:
    lines = [f"- {item}" for item in items]
    more = [f"- and {len(lines) - MOST_MARKS:,} more"] if lines[MOST_MARKS:] else []
    return ["\n".join(lines[:MOST_MARKS] + more)] if lines else []


def _table(grid: Grid, marks: Marks, figures: CellFigures) -> str:
    if len(grid.rows) > MOST_ROWS:
        return tally_marks(grid, marks)
    titles = [_code(f"{grid.across} {short(v)}") if grid.across else "status" for v in grid.columns]
    beside, columns = grid.figures(figures)

    def square(cell: Row) -> str:
        text, figure = mark(cell, marks), figures.text(cell, beside) if beside else ""
        return f"{text if text == 'pass' else f'**{text}**'} {figure}".rstrip()

    rows = [[*map(_code, grid.down), *titles, *map(_code, columns)]]
    for key, cells in grid.rows.items():
        shown = [square(cell) if cell else "" for cell in cells]
        shown += [figures.text(cell, name) for cell in filter(None, cells) for name in columns]
        rows.append([*(_code(short(value)) for value in key), *shown])
    return _rows(rows)


def _rows(rows: list[list[str]]) -> str:
    """A table whose first row is its header."""
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    # A pipe ends a column even inside code.
    escaped = ([text.replace("|", "\\|") for text in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in escaped)


def _code(text: str) -> str:
    return code(clip(" ".join(text.split()), WIDEST))


def _block(text: str) -> str:
    return block("\n".join(clip(line, WIDEST) for line in text.splitlines()))
