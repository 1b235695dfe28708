"""What an attempt holds, and which nodes may run it."""

import json
import shutil
from itertools import pairwise

import pytest

from matrix.executor.agent import PACKAGE, code_digest
from matrix.executor.resources import usable_memory
from tests.watching import rows


@pytest.mark.slow
def test_the_memory_flag_reserves_and_the_default_limit_does_not(matrix):
    def attempts(*flags):
        words = ("--param", "n=1,2", *flags, "--", "sh", "-c", "sleep 1 # {n}")
        run = matrix("run", *words, MATRIX_RESOURCES="cpu=2")
        assert set(run.statuses("n").values()) == {"pass"}, run
        found = rows(matrix.folder, "SELECT * FROM attempts ORDER BY started_at")[-2:]
        return found, [json.loads(attempt["held"]).get("memory") for attempt in found]

    assert attempts()[1] == [None, None]
    most = usable_memory() * 2 // 3 >> 20
    for size, reserved in [(f"{most}MB", most << 20), ("4000GB", usable_memory())]:
        found, held = attempts("--memory", size)
        assert held == [reserved, reserved]
        assert all(a["finished_at"] <= b["started_at"] for a, b in pairwise(found))


def test_a_change_to_any_module_makes_another_release(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "matrix", ignore=shutil.ignore_patterns("*.pyc"))
    digests = [code_digest(copy)]
    assert digests == [code_digest()]
    one_of_each_folder = {file.parent: file for file in copy.rglob("*.py")}.values()
    for file in {*copy.glob("*.py"), *one_of_each_folder}:
        file.write_text(file.read_text() + "\n")
        digests.append(code_digest(copy))
    assert len(set(digests)) == len(digests)
