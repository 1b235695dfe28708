"""What must not move: the keys of attempts, the JSON in the database, and `--json`.

A field may be added to `golden.json`. One that is changed or removed breaks a stored format.
"""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path

from matrix.cache.files import File
from matrix.envs.lock import Lock
from matrix.executor.devices import ResourceDemand
from matrix.executor.task import Task, TaskSpec
from tests.watching import rows

GOLDEN = Path(__file__).with_name("golden.json")
JOB = """
    name = "golden"
    axes.lib = ["1.0", "1.1"]
    axes.mode = { values = ["a", "b"] }
    exclude = [{ mode = "b" }]
    expect = [{ lib = "1.1", signature = "planted", reason = "known" }]
    indexes = [{ url = "%s", packages = ["lib"] }]

    [[stages]]
    name = "make"
    run = "true {mode}"
    packages = []
    files = []

    [[stages]]
    name = "check"
    run = "python check.py"
    files = []
    env = { LEVEL = "1" }
    fail_if_log = "never"
"""
QUERIES = {
    "runs": "SELECT * FROM runs",
    "works": "SELECT * FROM works WHERE key = (SELECT key FROM attempts WHERE status = 'fail')",
    "parts": "SELECT * FROM parts WHERE value LIKE '%1.1\"%' OR value LIKE '%check.py%' ORDER BY 2",
    "locks": "SELECT * FROM locks WHERE packages LIKE '%1.1%'",
    "attempts": "SELECT * FROM attempts WHERE status = 'fail' AND number = 1",
    "cells": "SELECT * FROM cells WHERE status = 'fail'",
    "boundaries": "SELECT * FROM boundaries",
}
VARYING = re.compile(
    r"(.*\.)?(seconds|cpu_seconds|peak_mb)|id|.*_cell|node|executed|confidence|cpu_model"
)


def make_task(lock, **inputs):
    spec = TaskSpec(
        command=("python", "check.py"),
        lock=lock,
        image="cpu",
        files=(File("check.py", "ab12"),),
        tools=((File("bin/tool", "cd34x"),),),
        variables={"MATRIX_AXIS_LIB": "1.0"},
        network=False,
        timeout=1800.0,
        memory=16 << 30,
        resources={"cpu": 1.0},
    )
    return Task(
        stage="check",
        label="",
        spec=spec,
        demand=ResourceDemand(),
        system=("docker", "matrix-cpu:0123"),
        is_step=False,
        fail_if_log="error",
        inputs=inputs,
    )


def test_keys_are_those_that_released_databases_hold():
    stored = {
        "python": "3.11",
        "interpreter": "python-3.11.9-hb806964_0_cpython",
        "packages": {"lib": "1.0"},
        "origins": ["https://pypi.org/simple"],
        "from_source": [],
        "as_of": "2024-06-16T00:00:00+00:00",
    }
    first = make_task(Lock.loads(json.dumps(stored)))
    assert first.key == "3abda50936e8e98ac700206b6de4af0a"
    assert make_task(first.spec.lock, make=first).key == "0876e09acc6b2a5a3870b1a2562f80e8"
    hashed = stored | {"hashes": {"lib": {"lib-1.0-py3-none-any.whl": "ef56"}}, "known_as": ""}
    assert make_task(Lock.loads(json.dumps(hashed))).key == "208ffecddc365abbd16924647f18078e"


def normalised(value, places):
    """With JSON text decoded, and a placeholder for all that differs between machines and runs."""
    if isinstance(value, dict):
        return {
            normalised(k, places): type(v).__name__
            if VARYING.fullmatch(k)
            else normalised(v, places)
            for k, v in value.items()
        }
    if isinstance(value, list):
        return [normalised(item, places) for item in value]
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        if value[:1] in ("[", "{"):
            return normalised(json.loads(value), places)
    for place, name in places.items():
        value = value.replace(str(place), name)
    for pattern, name in {
        r"\b[0-9a-f]{16,64}\b": "DIGEST",
        r"\b(?!2020)\d{4}-\d\d-\d\dT[\d:.+]+": "NOW",
        r"\b3\.\d+\.\d+\b": "3.X.Y",
        r"(passed|failed) \d+ of \d+": r"\1 N of N",
    }.items():
        value = re.sub(pattern, name, value)
    return value


def test_a_run_stores_and_prints_the_golden_json(matrix, index):
    index.history("lib", ["", "raise ValueError('planted')"])
    matrix.write("job.toml", JOB % index.url)
    matrix.write("check.py", "import lib")
    words = ("run", "job.toml", "--sandbox", "process")
    plan, printed = (json.loads(matrix(*words, *more).stdout) for more in (["--dry-run"], []))
    printed["cells"].sort(key=lambda cell: cell["status"])
    stored = {name: rows(matrix.folder, query) for name, query in QUERIES.items()}
    places = {sys.executable: "PYTHON", matrix.folder: "FOLDER", index.url: "INDEX"}
    found = normalised({"--dry-run": plan, "--json": printed, **stored}, places)
    assert found == json.loads(GOLDEN.read_text())
