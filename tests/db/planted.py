"""Databases to read: planted ones, in format 1, which never changes, and real ones."""

import json
import lzma
import sqlite3
from contextlib import closing, redirect_stdout
from io import StringIO
from pathlib import Path

from matrix.cli.app import app
from matrix.db import database

HOSTILE = (
    '=cmd|"/C x"!A0;=1+1 </script><img src=x onerror="document.title=0"> ]]> ``` `a|b` '
    "[link](https://example.invalid) @someone \x1b[2J\x00\uffff {{ 7 * 7 }} end"
)


class Planted:
    """Jobs of two stages: `build` uses the first axis, and `check` all of them."""

    def __init__(self, path):
        self.path, self.run, self.attempts = path, 0, {}
        self.db = sqlite3.connect(path, isolation_level=None)
        self.db.executescript(
            "PRAGMA synchronous = OFF;"
            + Path(database.__file__).with_name("v1.sql").read_text()
            + f"PRAGMA user_version = 1; PRAGMA application_id = {database.APPLICATION_ID};"
        )

    def begin(self, axes, *, parameters=(), job="job", verb="nightly", notes=(), finished=True):
        self.run += 1
        self.now = f"2026-03-{self.run:02}T02:00:00.000+00:00"
        kinds = {name: {"kind": "parameter" if name in parameters else "package"} for name in axes}
        stages = {
            "build": {"axes": [*axes][:1], "ancestors": []},
            "check": {"axes": [*axes][1:], "ancestors": ["build"]},
        }
        times = {"started_at": self.now, "finished_at": self.now if finished else None}
        details = {"spec": {"axes": kinds, "stages": stages}, "axes": axes, "notes": list(notes)}
        self._insert("runs", job=job, verb=verb, sandbox="process", files={}, **times, **details)

    def cell(
        self, axes, status="pass", signature=None, *, origin="sweep", expected=None, **metrics
    ):
        """An attempt that an earlier cell had, with the same ending, is reused."""
        build = self._attempt("build", [*axes.items()][:1], "pass", None, {})
        check = self._attempt("check", [*axes.items()], status, signature, metrics)
        cell = self._insert(
            "cells",
            **{"run": self.run, "target": "check", "stage": "check", "origin": origin},
            **{"axes": axes, "status": status, "attempt": check, "expected": expected},
            seconds=2.0,
            metrics={f"check.{name}": x for name, x in (metrics | {"seconds": 1.0}).items()},
        )
        for position, (stage, uid) in enumerate({"build": build, "check": check}.items()):
            self._insert(
                "cell_stages", cell=cell, position=position, stage=stage, lock=uid, attempt=uid
            )
        return cell

    def finding(self, axis, before, after, **more):
        """`before` and `after` are each a value and its cell."""
        (attempt,) = self.db.execute("SELECT attempt FROM cells WHERE id = ?", after[1:]).fetchone()
        row = {"run": self.run, "kind": "break", "axis": axis, "stage": "check", "attempt": attempt}
        row |= dict(
            zip(("before", "before_cell", "after", "after_cell"), before + after, strict=True)
        )
        row |= {"skipped": [], "requires": {}, "cause": [], "works": [], "notes": []}
        self._insert("boundaries", **row | {"confidence": 0.99, "evidence": "seen"} | more)

    def done(self):
        self.db.close()
        return self.path

    def _attempt(self, stage, axes, status, signature, metrics):
        identity = repr((stage, axes, status, signature, metrics))
        if identity not in self.attempts:
            uid = self.attempts[identity] = f"attempt-{len(self.attempts)}"
            self._insert("locks", digest=uid, python="3.11.9", packages=dict(axes[:1]))
            self._insert("logs", attempt=uid, text=f"the log of {stage}\n{signature or ''}")
            self._insert(
                "attempts",
                **{"uid": uid, "key": uid, "number": 1, "run": self.run, "stage": stage},
                **{"lock": uid, "lineage": {}, "rules": 1, "alone": 0, "started_at": self.now},
                **{"status": status, "signature": signature, "message": signature},
                metrics=metrics | {"seconds": 1.0},
            )
        return self.attempts[identity]

    def _insert(self, table, **row):
        names, slots = ", ".join(f'"{name}"' for name in row), ", ".join("?" * len(row))
        values = [json.dumps(v) if isinstance(v, dict | list) else v for v in row.values()]
        return self.db.execute(f"INSERT INTO {table} ({names}) VALUES ({slots})", values).lastrowid


def nights(path):
    """Three nights. The second repeats the first. On the third, onnx 1.16.0 is out and fails at
    opset 13, 1.9.0 is fixed, 1.10.0 fails at opset 9, and a search has tried 1.15.0."""
    planted = Planted(path)
    for night in (1, 2, 3):
        releases = ["1.9.0", "1.10.0", "1.14.1", *["1.16.0"] * (night == 3)]
        planted.begin({"onnx": releases, "opset": ["9", "13"]}, parameters=["opset"])
        failing = {("1.9.0", "13"): "KeyError: old"}
        if night == 3:
            failing = {("1.16.0", "13"): "TypeError: new", ("1.10.0", "9"): "OSError: moved"}
        for at, onnx in enumerate(releases):
            for opset in ("9", "13"):
                signature = failing.get((onnx, opset))
                ending = ("fail", signature) if signature else ()
                metrics = {} if signature else {"latency_ms": at + int(opset) / 100}
                last = planted.cell({"onnx": onnx, "opset": opset}, *ending, **metrics)
    good = planted.cell({"onnx": "1.15.0", "opset": "13"}, origin="search", latency_ms=2.5)
    planted.cell({"onnx": "1.16.0", "opset": "13"}, origin="probe", latency_ms=99.0)
    cause = [{"stage": "check", "package": "onnx", "before": "1.15.0", "after": "1.16.0"}]
    sides = (("1.15.0", good), ("1.16.0", last))
    planted.finding("onnx", *sides, requires={"opset": ["13"]}, cause=cause, works=["opset=9"])
    return planted.done()


def hostile(path):
    """Two runs with markup, formulas and control characters wherever a user's text can be."""
    planted = Planted(path)
    for signature in (None, HOSTILE):
        axes = {"lib": ["1.0", "2.0"], "mode": [HOSTILE, "-1"]}
        planted.begin(axes, parameters=["mode"], job=HOSTILE, notes=[HOSTILE])
        good = planted.cell({"lib": "1.0", "mode": HOSTILE}, **{HOSTILE: 1.0})
        ending = ("fail", signature) if signature else ()
        bad = planted.cell({"lib": "2.0", "mode": HOSTILE}, *ending, **{HOSTILE: -2.0})
        planted.cell({"lib": "1.0", "mode": "-1"}, **{HOSTILE: 3.0})
        planted.cell({"lib": "2.0", "mode": "-1"}, "crash", "SIGSEGV", expected=HOSTILE)
    texts = {"evidence": HOSTILE, "notes": [HOSTILE], "works": [HOSTILE]}
    planted.finding("lib", ("1.0", good), ("2.0", bad), requires={"mode": [HOSTILE]}, **texts)
    return planted.done()


def demo(path):
    """A real run of jobs/tf-onnx.toml, dumped without the names of its machine and folders."""
    return real(path, 1)


def real(path, version):
    """The database that a real run wrote in this format."""
    packed = Path(__file__).parents[1] / f"compatibility/format-{version}.sql.xz"
    dump = lzma.decompress(packed.read_bytes())
    with closing(sqlite3.connect(path)) as db:
        db.executescript(dump.decode())
    return path


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def printed(path, *words):
    """What a command prints, run in this process."""
    with redirect_stdout(StringIO()) as output:
        app([*map(str, words), "--db", str(path)], standalone_mode=False)
    return output.getvalue()
