"""How a result looks. Colour only repeats what the glyph, the word and the number say."""

from matrix.db.read import Row
from matrix.report.grid import Marks
from matrix.verdicts.status import Status

HUES = 6
"""page.css has the classes `failure-0` and up."""
GLYPHS = {
    **{status: "✕" if status.is_failure else "○" for status in Status},
    Status.PASS: "✓",
    Status.MISMATCH: "≠",
    Status.FLAKY: "≈",
    Status.ERROR: "!",
}


def tone(cell: Row, marks: Marks) -> str:
    """A CSS class. Each signature of this run has a hue of its own, as far as they last."""
    status = Status(cell["status"])
    if not status.is_failure:
        return "pass" if status is Status.PASS else "untested"
    mark = marks.get((cell["stage"], cell["signature"]))
    return f"failure-{(mark[0] - 1) % HUES}" if mark else "failure-past"
