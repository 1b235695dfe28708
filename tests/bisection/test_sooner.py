"""What a search does to answer sooner, and what it says on the way."""

import signal
from pathlib import Path

import pytest

from matrix.bisection.algorithms.observations import Observation
from matrix.bisection.algorithms.transitions import likely_probes
from matrix.failures.packages import named_packages
from matrix.failures.status import Failure
from tests.conftest import finish
from tests.watching import rows, wait_until

BROKEN = "raise ValueError('planted')"
ENDS = ("--good", "lib==1.0", "--bad", "lib==2.0")


def test_the_package_in_the_traceback_is_tried_before_the_twenty_others(matrix, index):
    needs = [f"p{number:02}" for number in range(20)]
    for name in needs:
        index.add(name, "1.0", day="2020-01-01")
        index.add(name, "2.0", BROKEN * (name == "p13"), day="2021-01-01")
    for version, day in (("1.0", "2020-02-01"), ("2.0", "2021-02-01")):
        index.add("lib", version, "import p13", needs, day=day)
    done = matrix("bisect", *ENDS, "--", "python", "-c", "import lib")
    assert [item["package"] for item in done.findings[0]["cause"]] == ["p13"]
    assert len([cell for cell in done.cells if cell["origin"] == "probe"]) == 2
    labels = [line.split()[0] for line in done.stderr.splitlines()]
    assert labels.index("found") < labels.index("cause") == len(labels) - 1
    assert "(probe)" not in done.stderr.partition("found")[0]
    assert "found        BREAK lib 1.0 -> 2.0 at command: ValueError: planted" in done.stderr
    assert "cause        BREAK lib 1.0 -> 2.0 at command: p13 1.0 -> 2.0" in done.stderr


@pytest.mark.parametrize("guilty", ["lib", "p3"])
def test_the_packages_that_a_release_forces_along_are_cleared_at_once(matrix, index, guilty):
    needs = [f"p{number}" for number in range(8)]
    for name in needs:
        index.add(name, "1.0", day="2020-01-01")
        index.add(name, "2.0", day="2021-01-01")
    index.add("lib", "1.0", "", [f"{name}<2" for name in needs], day="2020-02-01")
    index.add("lib", "2.0", "", needs, day="2021-02-01")
    check = f"import {guilty} as found; assert found.VERSION < '2'"
    done = matrix("bisect", *ENDS, "--", "python", "-c", check)
    assert [item["package"] for item in done.findings[0]["cause"]] == [guilty]
    probes = [cell for cell in done.cells if cell["origin"] == "probe"]
    assert guilty != "lib" or len(probes) == 2


def test_confirming_a_cause_repeats_no_stage_that_it_leaves_alone(matrix, index):
    index.add("helper", "1.0", day="2020-01-01")
    index.add("helper", "2.0", BROKEN, day="2021-01-01")
    index.add("lib", "1.0", day="2020-02-01")
    index.add("lib", "2.0", day="2021-02-01")
    matrix.write(
        "job.toml",
        """
        axes.lib = "all"
        stages = [
          { name = "make", run = "true", packages = ["lib"] },
          { name = "use", run = "python -c 'import helper'", packages = ["lib", "helper"] },
        ]
        """,
    )
    done = matrix("bisect", "job.toml", *ENDS)
    assert [(c["stage"], c["package"]) for c in done.findings[0]["cause"]] == [("use", "helper")]
    after_the_boundary = done.stderr.partition("found")[2].splitlines()
    stages = [line.split()[1] for line in after_the_boundary if line.startswith("pass")]
    assert stages == ["use"] * 3


@pytest.mark.parametrize(("size", "built"), [("20GB", 3), ("0", 2)])
def test_the_next_probe_is_built_while_the_ends_run_if_the_cache_has_room(
    matrix, index, size, built
):
    """Without room nothing can be waited for, so there the ends go on after three seconds."""
    index.history("lib", ["", "", BROKEN])
    environments = Path(matrix.variables["MATRIX_CACHE"], "environments")
    matrix.write(
        "check.py",
        f"""
        import glob, time
        def built():
            return len(glob.glob("{environments}/*.whole"))
        deadline = time.time() + {120 if built == 3 else 3}
        while built() < 3 and time.time() < deadline:
            time.sleep(0.1)
        print("built", built())
        import lib
        """,
    )
    ends = ("--good", "lib==1.0", "--bad", "lib==1.2")
    done = matrix("bisect", *ends, "--", "python", "check.py", MATRIX_CACHE_SIZE=size)
    assert done.boundaries == [("break", "lib", "1.1", "1.2")]
    logs = [row["text"] for row in rows(matrix.folder, "SELECT text FROM logs ORDER BY rowid")]
    assert f"built {built}" in logs[1]


def test_a_log_gets_the_status_while_nothing_ends(matrix, index, tmp_path_factory):
    began = tmp_path_factory.mktemp("signals") / "began"
    index.history("lib", ["", f"import time; open('{began}', 'w'); time.sleep(900)", BROKEN])
    words = matrix.words("run", "--axis=lib=1.0,1.2", "--", "python", "-c", "import lib")
    driver = matrix.start(*words, FORCE_COLOR="1", NO_COLOR="1", TERM="xterm")
    wait_until(began.exists, driver)
    line = next(line for line in driver.stderr if "running command lib=1.1" in line)
    driver.send_signal(signal.SIGINT)
    assert finish(driver).code == 130
    assert "2 of 2 cells, 2 attempts done, 1 running or waiting" in line
    assert "searching lib: 1.0..1.2 (1 between)" in line


def test_the_likely_probes_are_the_middles_of_what_the_running_ones_leave():
    failure = Failure("command", "planted")
    seen = {0: Observation((None,)), 8: Observation((None,)), 24: Observation((failure,))}
    assert likely_probes(seen, [14]) == [19, 11]
    assert likely_probes(seen, [8, 24]) == []


@pytest.mark.parametrize(
    ("message", "log", "named"),
    [
        ("module 'numpy' has no attribute 'float'", "site-packages/onnx/a.py", ["numpy", "onnx"]),
        ("", "site-packages/sklearn/a.py\nsite-packages/PIL/b.py", ["pillow", "scikit-learn"]),
        ("", "site-packages/google/protobuf/a.py", ["protobuf"]),
        ("No module named 'tensorflow.python'", "", ["tensorflow-cpu"]),
        ("ml_dtypes has no float4", "/work/onnx.py", ["conda:ml-dtypes"]),
    ],
)
def test_a_failure_names_packages_as_they_are_imported(message, log, named):
    packages = "numpy onnx pillow scikit-learn protobuf tensorflow-cpu conda:ml-dtypes python"
    assert named_packages(message, log, packages.split()) == named
