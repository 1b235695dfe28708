"""A run as a file to hand on. The file's suffix chooses the format."""

from pathlib import Path

from matrix import host
from matrix.cache import written
from matrix.cache.directory import Cache
from matrix.db.database import Database
from matrix.errors import InputError
from matrix.report.contents import ReportContents
from matrix.report.html import page
from matrix.report.junit import junit
from matrix.report.markdown import markdown

FORMATS = {".html": page, ".md": markdown, ".xml": junit}
MARK = "<!-- Written by `matrix report`, which may replace it. -->"
"""The second line of every report: XML allows nothing before its first."""


def write_report(db: Database, run: int, path: Path) -> None:
    """Write a run's report, but never over a file that is not one."""
    is_summary = str(path) == host.VARIABLES.get("GITHUB_STEP_SUMMARY")
    if not (render := markdown if is_summary else FORMATS.get(path.suffix.lower())):
        suffixes = " or ".join(", ".join(FORMATS).rsplit(", ", 1))
        raise InputError(f"--output {path}: end the name in {suffixes}, for its format.")
    try:
        if not (is_summary or _is_replaceable(path)):
            raise InputError(f"--output {path}: that file is not a report. Give another path.")
        text = render(ReportContents(db, run)).replace("\n", f"\n{MARK}\n", 1)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a" if is_summary else "w", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"--output {path}: {error.strerror}. Give another path.") from error
    written.remember(Cache.default(), [path])


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return True
    with path.open(errors="replace") as file:
        lines = file.read(4096).splitlines()
    return not lines or lines[1:2] == [MARK]
