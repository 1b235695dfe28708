"""A run as a file to hand on. The file's suffix chooses the format."""

from pathlib import Path

from matrix.cache import written
from matrix.cache.layout import Cache
from matrix.db.connection import Database
from matrix.errors import InputError
from matrix.report.files.contents import Contents
from matrix.report.files.junit import junit
from matrix.report.files.markdown import markdown
from matrix.report.files.page import page

FORMATS = {".html": page, ".md": markdown, ".xml": junit}


def write_report(db: Database, run: int, path: Path) -> None:
    if not (render := FORMATS.get(path.suffix.lower())):
        raise InputError(f"--output {path}: end the name in .html, .md or .xml, for its format.")
    text = render(Contents(db, run))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"--output {path}: {error.strerror}. Give another path.") from error
    written.remember(Cache.default(), [path])
