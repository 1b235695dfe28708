import random
import time

import pytest

from tests.watching import rows

JOB = """
    axes.lib = ["1.0", "1.3"]
    stages = [
      { name = "make", run = "sh -c 'echo model > $MATRIX_OUT/model'", packages = [] },
      { name = "use", run = "sh -c 'cat $MATRIX_IN/make/model && python -c \\"import lib\\"'" },
    ]
"""
ATTEMPTS = 7
"""Fewer than the search makes, so that it is still at work after as many."""


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 20))]
)
def test_a_driver_killed_at_any_moment_is_resumed_to_the_same_answer(matrix, index, seed):
    """Four kills come as the database is made and Ray starts; the rest after some attempts."""
    index.history("lib", [""] * 2 + ["raise ValueError('planted')"] * 2)
    matrix.write("job.toml", JOB)
    chance = random.Random(seed)
    driver = matrix.start(*matrix.words("run", "job.toml"))
    lines = iter(driver.stderr)
    next(line for line in lines if "plain processes" in line)
    reported = 0 if seed < 4 else chance.randint(1, ATTEMPTS)
    for _ in range(reported):
        next(line for line in lines if line.startswith(("pass", "fail")))
    time.sleep(chance.uniform(0, 0.05) if reported else chance.uniform(0, 0.5) * seed)
    driver.kill()
    assert driver.wait() == -9
    driver.stdout.close()
    driver.stderr.close()

    assert rows(matrix.folder, "PRAGMA integrity_check") in ([], [{"integrity_check": "ok"}])
    kept = len(rows(matrix.folder, "SELECT uid FROM attempts"))
    assert kept >= reported
    resumed = matrix("run", "job.toml")
    assert (resumed.code, resumed.boundaries) == (0, [("break", "lib", "1.1", "1.2")])
    assert resumed.reused == kept
    assert rows(matrix.folder, "PRAGMA integrity_check") == [{"integrity_check": "ok"}]
