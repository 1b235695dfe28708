"""The answer of `matrix upgrade` or `matrix bounds` as the text of a pull request."""

from collections.abc import Sequence

from matrix.db import answers, read
from matrix.db.database import Database
from matrix.report.markdown import block, code
from matrix.report.upgrade import (
    bounds_rows,
    constraint_lines,
    held_reason,
    stages_of,
    summary_line,
)


def pull_request(db: Database, run: int) -> str:
    """The answer of a run as the text of a pull request, or why it has none."""
    answer, notes, blocks = answers.of_run(db, run), read.run(db, run)["notes"], []
    if not answer:
        blocks.append("## No set was found")
    elif "bounds" in answer:
        header, *rows = bounds_rows(answer)
        blocks += ["## Lower bounds", "The lowest releases were run together, and passed."]
        blocks.append(_markdown_table(header, rows))
    else:
        blocks.append("## Upgrade dependencies")
    for name, stage in stages_of(answer) if answer and "bounds" not in answer else ():
        blocks += [f"### {code(name)}"] * bool(name) + [summary_line("", stage)]
        if changes := stage["changes"]:
            rows = [
                [r["package"], r["before"] or "absent", r["after"] or "absent"] for r in changes
            ]
            blocks.append(_markdown_table(["package", "from", "to"], rows))
        if held := stage["held"]:
            rows = [[r["package"], r["version"], r["newest"], held_reason(r)] for r in held]
            blocks.append(_markdown_table(["held back", "at", "newest", "why"], rows))
        if constraints := constraint_lines(stage):
            blocks += [
                "Constraints that keep the failing releases out:",
                block("\n".join(constraints)),
            ]
        if changes and stage["uv_lock"]:
            blocks += ["The same set in a uv project:", block(stage["uv_lock"], "sh")]
    return (
        "\n\n".join(
            [*blocks, *(f"- {code(note)}" for note in notes if not note.startswith("Wrote "))]
        )
        + "\n"
    )


def _markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = ([code(text).replace("|", "\\|") for text in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *cells))
