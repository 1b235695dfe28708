"""How fast results are read: a year of nights in pandas, and a large report in Chromium."""

import json
import random
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import product
from math import prod

from benchmarks.measuring import Row, medians, open_desk
from matrix import results
from matrix.db.database import open_database, read_database
from matrix.report.formats import write_report
from tests.report.browser import chromium

STAGES = {"export": ["tensorflow"], "convert": ["tf2onnx"], "infer": ["onnxruntime"]}
PACKAGES = json.dumps({f"package-{number}": f"1.{number}.0" for number in range(60)})
LOG = "W external/runtime.cc:{} the kind of warning that a real tool prints\n" * 15
PAINTED = """new Promise(done => requestAnimationFrame(() => setTimeout(
    () => done(document.querySelectorAll(".heat button").length))))"""
"""The number of squares, once a frame with them has been drawn."""


def build(path, *, nights, sizes, renewed):
    """A database of nights that sweep the same cells. `renewed` of them run again each night.

    It is written directly, since really running it would take a year.
    """
    names = [name for used in STAGES.values() for name in used]
    axes = {n: [f"1.{minor}.0" for minor in range(s)] for n, s in zip(names, sizes, strict=True)}
    with open_database(path, create=True):
        pass
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("PRAGMA cache_size = -500000")
        nightly = Nightly(db, axes)
        for night in range(1, nights + 1):
            nightly.sweep(night, renewed)


class Nightly:
    def __init__(self, db, axes):
        self.db, self.axes, self.random = db, axes, random.Random(0)
        self.latest = {}

    def sweep(self, run, renewed):
        self.run, self.now = run, datetime(2025, 1, 1, tzinfo=UTC) + timedelta(days=run)
        stages = {
            s: {"axes": STAGES[s], "ancestors": [*STAGES][:at]} for at, s in enumerate(STAGES)
        }
        spec = {"axes": {name: {"kind": "package"} for name in self.axes}, "stages": stages}
        self.insert(
            "runs",
            **{"id": run, "job": "year", "verb": "nightly", "sandbox": "docker", "files": {}},
            **{"spec": spec, "axes": self.axes, "started_at": self.tick()},
            finished_at=self.tick(),
        )
        for values in product(*self.axes.values()):
            if self.random.random() < renewed:
                self.latest.pop(values, None)
            self.cell(values)

    def cell(self, values):
        used = {stage: self.attempt(stage, values[: at + 1]) for at, stage in enumerate(STAGES)}
        cell = self.insert(
            "cells",
            **{"run": self.run, "target": "infer", "stage": "infer", "origin": "sweep"},
            **{"attempt": used["infer"]["uid"], "status": used["infer"]["status"]},
            axes=dict(zip(self.axes, values, strict=True)),
            seconds=sum(attempt["metrics"]["seconds"] for attempt in used.values()),
            metrics={f"{s}.{n}": x for s, a in used.items() for n, x in a["metrics"].items()},
        )
        for position, (stage, attempt) in enumerate(used.items()):
            place = {"cell": cell, "position": position, "stage": stage}
            self.insert("cell_stages", **place, lock=attempt["lock"], attempt=attempt["uid"])

    def attempt(self, stage, values):
        if values not in self.latest:
            uid, lock = (f"{self.random.getrandbits(128):032x}", f"{stage} {values[-1]}")
            fails = stage == "infer" and self.axes["onnxruntime"].index(values[-1]) % 7 == 6
            signature = f"ValueError: {values[-1]} cannot load the model" if fails else None
            names = ["seconds", "cpu_seconds", "peak_mb"] + ["latency_ms"] * (stage == "infer")
            self.latest[values] = row = {
                **{"uid": uid, "key": uid, "number": 1, "run": self.run, "stage": stage},
                **{"lock": lock, "lineage": {}, "rules": 0, "alone": 0, "node": "worker"},
                **{"status": "fail" if fails else "pass", "started_at": self.tick()},
                **{"signature": signature, "message": signature},
                "metrics": {name: round(self.random.uniform(1, 9), 3) for name in names},
            }
            self.insert("attempts", **row)
            self.insert("locks", digest=lock, python="3.11.9", packages=PACKAGES)
            self.insert("logs", attempt=uid, text=LOG.replace("{}", uid[:6]))
        return self.latest[values]

    def tick(self):
        self.now += timedelta(seconds=1)
        return self.now.isoformat(timespec="milliseconds")

    def insert(self, table, **row):
        slots = ", ".join("?" * len(row))
        statement = f"INSERT OR IGNORE INTO {table} ({', '.join(row)}) VALUES ({slots})"
        values = [json.dumps(v) if isinstance(v, dict) else v for v in row.values()]
        return self.db.execute(statement, values).lastrowid


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def year():
    """`matrix.results()` on 365 runs of 1,000 cells, and on the latest alone."""
    for renewed in (0.1, 1):
        with open_desk() as desk:
            build(path := desk.root / "year.db", nights=365, sizes=(10, 10, 10), renewed=renewed)
            whole, latest = medians(
                *(partial(timed, partial(results, path, run)) for run in ("all", "latest"))
            )
        measure = f"reading a year, {renewed:.0%} of cells new each night; the latest run"
        measured = f"{whole:.1f} s; {latest:.2f} s"
        yield Row(measure, "5 s; 0.5 s", measured, whole < 5 and latest < 0.5)


def page():
    for sizes in ((25, 20, 20), (100, 1, 100)):
        squares = prod(sorted(sizes)[1:])
        with open_desk() as desk, chromium() as browser:
            build(desk.root / "large.db", nights=1, sizes=sizes, renewed=0)
            with read_database(desk.root / "large.db") as db:
                write_report(db, 1, desk.root / "large.html")
            (seconds,) = medians(partial(opened, browser, desk.root / "large.html", squares))
        measure = f"opening a report of 10,000 cells, as {squares:,} squares"
        yield Row(measure, "about 2 s", f"{seconds:.1f} s", seconds < 2.5)


def opened(browser, page, squares):
    with closing(browser.new_page()) as tab:

        def load():
            tab.goto(page.as_uri(), timeout=0)
            assert tab.evaluate(PAINTED) == squares

        return timed(load)
