"""A stored cell whose step came from an earlier matrix."""

import hashlib
import json
import secrets
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from matrix.cache.directory import Cache
from matrix.config import steps

JOB = """
python = "3.11"

[[stages]]
name = "model"
uses = "onnx"
packages = ["onnx==1.16.1"]
with = { model = "buried_pool.py" }

[[stages]]
name = "check"
run = ["sh", "-c", "! grep -q AveragePool $MATRIX_IN/model/model.onnx"]
packages = []
files = []
"""
NOTICE = "Today's steps are used for model:"


def as_of_an_earlier_matrix(db_path):
    """Store other bytes for two modules, and one option fewer. Returns their cached copies."""
    copies = []
    with closing(sqlite3.connect(db_path)) as db, db:
        for name in ("onnx.py", "_step.py"):
            new = (steps.FOLDER / name).read_bytes()
            old = new + f"# earlier {secrets.token_hex()}\n".encode()
            hashes = [hashlib.sha256(text).hexdigest() for text in (new, old)]
            db.execute("UPDATE parts SET value = replace(value, ?, ?)", hashes)
            copies.append(Cache.default().root / "files" / hashes[1])
            copies[-1].write_bytes(old)
        db.execute("UPDATE works SET spec = replace(spec, ?, '')", [r", \"reference\": null"])
    return copies


@pytest.mark.slow
def test_todays_step_stands_in_once_the_cache_has_lost_the_old_one(real):
    shutil.copy(Path(__file__).parents[1] / "diagnosis/models/buried_pool.py", real.folder)
    real.write("job.toml", JOB)
    cell = ("--cell", real("run", "job.toml", "--sandbox", "process").cells[0]["id"])
    copies = as_of_an_earlier_matrix(real.folder / "results/matrix.db")
    shell = ("shell", *cell, "--stage", "model", "--", "sh", "-c", "cat _matrix_steps/*.py")

    kept = real.plain(*shell)
    assert kept.stdout.count("# earlier") == 2
    assert NOTICE not in kept.stderr and '"reference"' not in kept.stderr

    copies[0].unlink()
    lost = real.plain(*shell)
    assert (steps.FOLDER / "onnx.py").read_text() in lost.stdout and "# earlier" not in lost.stdout
    assert '"reference": null' in lost.stderr
    for done in (
        lost,
        real.plain("export", *cell),
        real.plain("repro", *cell, "--output", "whole"),
        real.plain("reduce", *cell, "--max-candidates", 2),
    ):
        assert (done.code, done.stderr.count(NOTICE)) == (0, 1), done.stderr
    stage = json.loads((real.folder / "whole/repro.json").read_text())["stages"]["model"]
    for name, path in steps.sources("onnx").items():
        assert (real.folder / "whole" / stage["files"][name]).read_bytes() == path.read_bytes()
    copies[1].unlink()
