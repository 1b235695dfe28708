"""The rule for what is new, on histories that would take many real nights to play."""

from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from matrix.config.job import Axis
from matrix.config.load import build
from matrix.config.options import Options
from matrix.failures.judge import Fault
from matrix.failures.status import Status
from matrix.nightly.changes import PastNights, change_lines, changes
from matrix.records import Cell, Finding, FindingKind, Origin, Result
from matrix.runner import exit_code
from matrix.runner.baseline import Baseline

STAGES = [{"name": "convert", "run": "true"}, {"name": "infer", "run": "true"}]
JOB = build({"axes": {"a": "all", "b": "all"}, "stages": STAGES}, Path("job.toml"), Options())
VALUES = tuple("123456789")
AXES = {name: Axis(spec, VALUES, {}) for name, spec in JOB.axes.items()}


def result(place, text):
    """`12` is a=1, b=2. A text is `STATUS [STAGE [SIGNATURE]]`, and `!` marks it as expected."""
    status, stage, signature = (*text.rstrip("!").split(), "infer", "X")[:3]
    return Result(
        cell=Cell("infer", tuple(zip("ab", place, strict=True))),
        origin=Origin.SWEEP,
        status=Status(status),
        stage=stage,
        fault=None if status == "pass" else Fault(*[signature if " " in text else "X"] * 2),
        attempts={},
        expected="known" if text.endswith("!") else None,
    )


@dataclass
class Nights:
    rows: list = field(default_factory=list)
    alarms: list = field(default_factory=list)
    numbers: count = field(default_factory=lambda: count(1))

    def play(self, cells):
        """Judge a night, then record it as completed. A cell of None was left by the budget."""
        results = [result(place, text) for place, text in cells.items() if text]
        self.session = SimpleNamespace(
            job=JOB,
            axes=AXES,
            runner=SimpleNamespace(results={r.cell: r for r in results}),
            swept_results=lambda: results,
            left=len(cells) - len(results),
        )
        self.baseline = Baseline(JOB, AXES, self.rows)
        past = PastNights(
            reported=self.baseline, searched=self.baseline, alarms=self.alarms, findings=set()
        )
        self.changed, run = changes(self.session, past), next(self.numbers)
        self.rows += [
            {"run": run, "target": "infer", "axes": r.cell.values, "status": r.status}
            | {"stage": r.stage, "signature": r.fault and r.fault.signature, "expected": r.expected}
            for r in results
        ]
        axes = {name: [place[i] for place in cells] for i, name in enumerate("ab")}
        raised = {change.result.outcome for change in self.changed if change.is_alarm}
        self.alarms.append({"run": run, "axes": axes, "raised": raised})
        return " ".join(
            f"{''.join(c.result.cell.values.values())}:{c.kind}{'!' * c.is_alarm}"
            for c in self.changed
        )


HISTORIES = {
    "a first night raises what differs from an older neighbour, and nothing else": [
        ({"11": "fail infer Y", "21": "pass", "31": "fail", "41": "skip"}, "31:failing!"),
    ],
    "a failure is raised once, and again when it changes or comes back": [
        ({"11": "pass"}, ""),
        ({"11": "fail"}, "11:failing!"),
        ({"11": "fail"}, ""),
        ({"11": "fail infer Y"}, "11:failing!"),
        ({"11": "pass"}, "11:fixed"),
        ({"11": "fail infer Y"}, "11:failing!"),
    ],
    "a further release that fails alike is no news": [
        ({"11": "fail"}, ""),
        ({"21": "fail"}, ""),
        ({"31": "pass"}, "31:fixed"),
    ],
    "a failure is not lost when two windows move on one night": [
        ({"11": "pass"}, ""),
        ({"22": "fail"}, "22:failing!"),
    ],
    "every cell of a bad release is listed": [
        ({"11": "pass", "12": "pass"}, ""),
        ({"21": "fail", "22": "fail"}, "21:failing! 22:failing!"),
    ],
    "a failure that spreads with a release is not excused by the release's other cells": [
        ({"11": "fail", "12": "pass", "13": "pass"}, ""),
        ({"21": "fail", "22": "fail", "23": "fail"}, "22:failing! 23:failing!"),
    ],
    "an untestable cell is raised once, and hides nothing behind it": [
        ({"11": "pass"}, ""),
        ({"21": "unresolvable"}, "21:untestable!"),
        ({"21": "unresolvable", "31": "unresolvable"}, ""),
        ({"21": "fail"}, "21:failing!"),
        ({"21": "skip"}, "21:untestable!"),
        ({"21": "fail"}, ""),
    ],
    "flakiness is an alarm only where the failure is new": [
        ({"11": "pass", "12": "pass"}, ""),
        ({"11": "flaky", "12": "fail infer Y"}, "11:flaky! 12:failing!"),
        ({"11": "flaky", "12": "flaky infer Y"}, "12:flaky"),
    ],
    "an expected failure is no alarm, and its pass is said once": [
        ({"11": "pass"}, ""),
        ({"21": "fail!"}, ""),
        ({"31": "pass!"}, "31:unexpected_pass"),
        ({"31": "pass!", "41": "pass!"}, ""),
    ],
    "a failure that a budget spreads over nights is raised once": [
        ({"11": "pass", "21": "pass"}, ""),
        ({"11": None, "21": "fail", "31": None, "41": "fail"}, "21:failing! 41:failing!"),
        ({"11": "fail", "21": "fail", "31": "fail", "41": "fail"}, ""),
    ],
    "a cell that a budget left still raises a failure of its own": [
        ({"11": "pass", "21": "pass"}, ""),
        ({"11": None, "21": "fail"}, "21:failing!"),
        ({"11": "fail infer Y", "21": "fail"}, "11:failing!"),
    ],
    "a first night that is cut short raises what it cannot compare": [
        ({"11": None, "21": "fail"}, "21:failing!"),
        ({"11": "pass", "21": "fail"}, ""),
    ],
}


@pytest.mark.parametrize("history", HISTORIES.values(), ids=HISTORIES)
def test_what_each_night_says(history):
    nights = Nights()
    assert [nights.play(cells) for cells, _ in history] == [said for _, said in history]


@pytest.mark.parametrize(
    ("before", "is_lost"),
    [("pass", True), ("fail infer", True), ("fail convert", False), ("unplaceable", False)],
)
def test_a_device_is_lost_only_if_its_stage_was_reached_before(before, is_lost):
    nights = Nights()
    nights.play({"11": before, "12": "pass"})
    nights.play({"21": "unplaceable", "12": "pass"})
    assert bool(exit_code.fault_notes(nights.session, nights.baseline)) is is_lost


def test_cells_that_changed_alike_share_a_line_and_alarms_come_first():
    nights = Nights()
    nights.play({"11": "fail infer Y", "21": "pass", "22": "pass"})
    nights.play({"11": "pass", "21": "fail", "22": "fail"})
    assert change_lines(nights.changed) == [
        "Newly failing: infer a=2 b=2 and 1 more; fail at infer: X",
        "Fixed: infer a=1 b=1",
    ]


@pytest.mark.parametrize(
    ("last_night", "after", "is_announced"),
    [("fail", "2", False), ("fail", "3", True), ("pass", "2", True)],
)
def test_a_finding_is_announced_again_only_if_it_came_back(last_night, after, is_announced):
    nights = Nights()
    nights.play({"11": None, "12": "pass", "22": last_night})
    known = Baseline(JOB, AXES, nights.rows)
    told = {("break", "a", "1", "2", "infer", "X")}
    past = PastNights(reported=known, searched=known, alarms=[], findings=told)
    good, bad = result("11", "pass"), result("22", "fail")
    ends = {"axis": "a", "before": "1", "after": after, "cells": (good.cell, bad.cell)}
    proof = {"confidence": 1, "evidence": "", "attempt": SimpleNamespace(fault=bad.fault)}
    found = Finding(kind=FindingKind.BREAK, stage="infer", **ends, **proof)
    assert past.unannounced([found], [good, bad]) == [found] * is_announced
