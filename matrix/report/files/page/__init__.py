"""A run as one HTML file that asks for nothing outside itself."""

import base64
import hashlib
from collections import Counter
from functools import partial
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from matrix import words
from matrix.report.files.contents import Contents
from matrix.report.files.page.data import page_data
from matrix.report.files.page.history import history
from matrix.report.files.page.strips import strip
from matrix.report.files.page.tones import GLYPHS, tone
from matrix.report.finding import by_change, shift_text

FOLDER = Path(__file__).parent
SCRIPTS = ("common.js", "cell.js", "heatmap.js", "metrics.js", "main.js")


def page(contents: Contents) -> str:
    script = "\n".join((FOLDER / name).read_text(encoding="utf-8") for name in SCRIPTS)
    data, texts = page_data(contents)
    template = _environment().get_template("page.html")
    return template.render(
        contents=contents,
        run=contents.run,
        shares=Counter((c["status"], tone(c, contents.marks)) for c in contents.swept),
        strips={finding["id"]: strip(contents, finding) for finding in contents.findings},
        history=history(contents),
        tone=lambda cell: tone(cell, contents.marks),
        glyphs=GLYPHS,
        data=data,
        texts=texts,
        style=(FOLDER / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(FOLDER),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    helpers = (words.short, words.describe, words.clip, shift_text)
    environment.filters |= {helper.__name__: helper for helper in helpers}
    environment.filters |= {"counted": words.count, "by_change": partial(by_change, arrow="→")}
    return environment


def _printable(value: object) -> object:
    """Markup is a subclass of str, and stays as it is."""
    return words.printable(value) if type(value) is str else value
