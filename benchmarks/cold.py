"""Runs from an empty cache, beside those of the release of format 3 and beside their limit."""

import json
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from functools import cache
from pathlib import Path

from benchmarks.measuring import BIN, DOWNLOADS, Row, medians, open_desk
from benchmarks.rivals import PEERS

RELEASE = "cba2dfe"
BISECTION = (
    *("bisect", "--json", "--sandbox=docker", "--with", "onnx==1.12.0"),
    *("--good", "onnxruntime==1.12.0", "--bad", "onnxruntime==1.16.0"),
)


@cache
def commands():
    """Today's command and the release's, each with its image built: an engine is not a cache."""
    if not (released := DOWNLOADS / RELEASE / ".venv/bin/matrix").exists():
        (folder := DOWNLOADS / RELEASE).mkdir(parents=True, exist_ok=True)
        tree = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parents[1])
        subprocess.run(["tar", "-x"], input=tree, cwd=folder, check=True)
        uv, python = BIN / "uv", f"--python={released.with_name('python')}"
        subprocess.run([uv, "venv", "-q", f"--python={sys.executable}"], cwd=folder, check=True)
        subprocess.run([uv, "pip", "install", "-q", "--compile", python, folder], check=True)
    for command in (BIN / "matrix", released):
        subprocess.run([command, "images", "build", "cpu"], check=True, stdout=sys.stderr)
    return BIN / "matrix", released


def cold_demo():
    def seconds(command):
        with open_desk() as desk:
            timed = desk.time(command, "run", "tf-onnx", "--json", "--sandbox=docker")
            (found,) = timed.json["findings"]
            assert (found["before"], found["after"]) == ("2.15.1", "2.16.1")
            assert {item["package"] for item in found["cause"]} == {"tensorflow-cpu"}
            return timed.seconds

    today, released = commands()
    ours, theirs = medians(lambda: seconds(today), lambda: seconds(released))
    measured = f"{ours / theirs:.2f} ({ours:.0f} s against {theirs:.0f} s)"
    yield Row(f"the cold demo, to `{RELEASE}`", "at most 0.6", measured, ours <= 0.6 * theirs)


def cold_bisection():
    """The interpreter is given by its path, since the limit counts only wheels and attempts."""
    today, released = commands()
    with open_desk(DOWNLOADS) as desk:
        desk.matrix("run", "--python=3.10", "--", "true")
    python = DOWNLOADS / "pythons/3.10/bin/python"

    def bisect(desk, command):
        shutil.copy(PEERS / "providers.py", desk.folder)
        timed = desk.time(command, *BISECTION, f"--python={python}", "--", "python", "providers.py")
        assert [(f["before"], f["after"]) for f in timed.json["findings"]] == [("1.15.1", "1.16.0")]
        return timed.seconds

    def with_limit():
        with open_desk() as desk:
            return bisect(desk, today), _bare(desk, python)

    def of_release():
        with open_desk() as desk:
            return bisect(desk, released)

    (ours, least), theirs = medians(with_limit, of_release)
    measured = f"{ours / least:.2f} ({ours:.1f} s against {least:.1f} s)"
    yield Row("a cold bisection, to its limit", "at most 1.5", measured, ours <= 1.5 * least)
    measured = f"{ours / theirs:.2f} ({ours:.1f} s against {theirs:.1f} s)"
    yield Row(f"the same, to `{RELEASE}`", "under 1", measured, ours < theirs)


def _bare(desk, python):
    """The seconds in which uv alone installs a run's locks, and processes make its attempts."""
    query = "SELECT packages, count(*) FROM attempts JOIN locks ON digest = lock GROUP BY lock"
    with closing(sqlite3.connect(desk.root / "matrix.db")) as db:
        locks = db.execute(query).fetchall()
    started = time.time()
    for number, (packages, attempts) in enumerate(locks):
        pins = [f"{name}=={version}" for name, version in json.loads(packages).items()]
        folder, uv = desk.root / f"bare-{number}", (BIN / "uv", f"--cache-dir={desk.root / 'uv'}")
        subprocess.run([*uv, "venv", "-q", f"--python={python}", folder], check=True)
        install = ("pip", "install", "-q", "--no-deps", f"--python={folder / 'bin/python'}")
        subprocess.run([*uv, *install, *pins], check=True)
        for _ in range(attempts):
            command = [folder / "bin/python", "-E", "providers.py"]  # So that it keeps bytecode.
            subprocess.run(command, cwd=desk.folder, capture_output=True)
    return time.time() - started
