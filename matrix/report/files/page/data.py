"""What the page's scripts read. Whatever cells share is there once."""

from collections.abc import Iterator

from matrix.db import logs, read
from matrix.db.read import Row
from matrix.report.files.contents import Contents
from matrix.report.files.page.tones import GLYPHS, tone
from matrix.words import clip, error_of, printable

ALL_LOGS = 8_000_000
"""The characters that the logs may take together: half for passes, and half for the rest."""
LEAST_LOG, MOST_LOG, MOST_MESSAGE = 400, 200_000, 2000
OF_THE_RUN = "cell_stages s JOIN cells c ON c.id = s.cell WHERE c.run = ?"


class Numbering(dict[str, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: str) -> int:
        return self.setdefault(key, len(self))


def page_data(contents: Contents) -> tuple[Row, list[str]]:
    """The data, and the long texts that it names by number, which are parsed only on a click."""
    db, run, texts = contents.db, contents.run["id"], Numbering()
    attempts, locks = Numbering(), Numbering()
    stages: dict[int, list[object]] = {}
    query = f"SELECT s.cell, s.stage, s.lock, s.attempt FROM {OF_THE_RUN} ORDER BY 1, s.position"
    for cell, stage, lock, attempt in db.execute(query, [run]):
        stages.setdefault(cell, []).append([stage, locks[lock], attempt and attempts[attempt]])
    return {
        "run": run,
        "glyphs": GLYPHS,
        "axes": list(contents.axes.items()),
        "findings": [_focus(contents, finding) for finding in contents.findings],
        "marks": [
            {"stage": stage, "error": error_of(cell)}
            for (stage, _), (_, cell) in contents.marks.items()
        ],
        "cells": [_cell(contents, c, stages.get(c["cell"], []), texts) for c in contents.cells],
        "attempts": list(_attempts(contents, attempts, texts)),
        "locks": [_lock(contents, digest) for digest in locks],
    }, list(texts)


def _focus(contents: Contents, finding: Row) -> Row:
    """What the heat map and the chart start with, so that they show the finding."""
    target = next(c["target"] for c in contents.cells if c["cell"] == finding["after_cell"])
    metric = finding["metric"] and finding["metric"]["name"]
    return {"target": target, "axes": [finding["axis"], *finding["requires"]], "metric": metric}


def _cell(contents: Contents, cell: Row, stages: list[object], texts: Numbering) -> Row:
    shown = {name: cell[name] for name in ("target", "origin", "status", "stage")}
    shown |= {name: cell[name] for name in ("rate", "expected") if cell[name]}
    if cell["signature"] is not None:
        shown["mark"] = contents.marks[cell["stage"], cell["signature"]][0]
        shown["message"] = texts[clip(printable(cell["message"] or ""), MOST_MESSAGE)]
    place = {"id": cell["cell"], "axes": list(cell["axes"].items())}
    return place | shown | {"tone": tone(cell, contents.marks), "stages": stages}


def _attempts(contents: Contents, uids: Numbering, texts: Numbering) -> Iterator[Row]:
    query = f"""
        SELECT uid, run, status, started_at, node, device, metrics FROM attempts
        WHERE uid IN (SELECT s.attempt FROM {OF_THE_RUN})
    """
    found = {row.pop("uid"): row for row in read.rows(contents.db, query, [contents.run["id"]])}
    passes = sum(row["status"] == "pass" for row in found.values())
    for uid in uids:
        row = found[uid]
        share = ALL_LOGS // 2 // (passes if row["status"] == "pass" else len(found) - passes)
        log = logs.of_attempt(contents.db, uid, min(max(share, LEAST_LOG), MOST_LOG))
        yield row | {"log": texts[printable(log).rstrip()]}


def _lock(contents: Contents, digest: str) -> Row:
    query = "SELECT python, packages FROM locks WHERE digest = ?"
    return next(read.rows(contents.db, query, [digest]))
