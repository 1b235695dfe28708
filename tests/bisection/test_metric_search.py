"""Metric searches with no step to find, on a machine whose load is planted."""

import pytest

from tests.watching import rows

# From its 16th attempt on, the machine is 1.55 times as slow.
MEASURE = """
    import json, os, random, lib
    with open({clock!r}, "a") as clock:
        clock.write("x")
        load = 1.55 if clock.tell() > 15 else 1
    numbers = {{"latency_ms": 10 * load * random.uniform(0.99, 1.01), "nodes": lib.NODES}}
    json.dump(numbers, open(os.environ["MATRIX_METRICS"], "w"))
"""


@pytest.fixture
def measure(matrix, index, tmp_path_factory):
    index.history("lib", [f"NODES = {100 + at}" for at in range(5)])
    matrix.write("measure.py", MEASURE.format(clock=str(tmp_path_factory.mktemp("clock") / "n")))
    return "--", "python", "measure.py"


def test_a_slow_spell_is_no_step_and_the_medians_are_given(matrix, measure):
    result = matrix("run", "--axis", "lib=1.0,1.1,1.2", "--metric", "latency_ms", *measure)
    assert result.findings == []
    assert result.notes[0].startswith("The medians of command.latency_ms are 15.")
    assert "at lib 1.2 (" in result.notes[0] and "drift" not in result.notes[0]
    assert " ms (n=" in matrix.plain("results").stdout
    query = "SELECT * FROM metrics WHERE metric = 'command.nodes' ORDER BY value"
    found = [(row["value"], bool(row["measured_at"])) for row in rows(matrix.folder, query)]
    assert found == [(100, True), (101, True), (102, True)]


def test_a_drift_is_told_from_noise(matrix, measure):
    result = matrix(
        "bisect", "--good", "lib==1.0", "--bad", "lib==1.4", "--metric", "nodes", *measure
    )
    assert (result.code, result.findings) == (1, [])
    assert "is 100 at lib 1.0 and 104 at lib 1.4, in every run. That is a drift" in result.notes[0]
