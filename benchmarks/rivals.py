"""matrix beside tox, micromamba and a script of virtual environments, and beside its own limit."""

import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from benchmarks.measuring import BIN, CORES, DOWNLOADS, Row, medians, open_desk
from matrix import host
from matrix.cache.directory import remove

PEERS = Path(__file__).with_name("peers")
TENSORFLOWS = ["2.13.1", "2.14.1", "2.15.1"]
RUNTIMES = ["1.15.1", "1.16.3", "1.17.3", "1.18.1", "1.19.2", "1.20.1", "1.21.1", "1.22.1"]
OPSETS = [13, 17]
REFERENCE = (
    *("run", "tf-onnx", "--json", "--no-bisect", "--param", "route=saved_model"),
    *("--axis", f"tensorflow={','.join(TENSORFLOWS)}"),
    *("--axis", f"onnxruntime={','.join(RUNTIMES)}"),
)
BUILT = ("environments", "files")


def tox_ini(python):
    """The two opsets share an environment, and onnx is pinned so that every cell passes."""
    lines = [
        "[tox]",
        f"env_list = tf{_factors(TENSORFLOWS)}-ort{_factors(RUNTIMES)}",
        "[testenv]",
        f"base_python = {python}",
        "skip_install = true",
        "set_env = OMP_NUM_THREADS=1",
        "deps =\n  tf2onnx==1.16.1\n  onnx==1.16.1\n  numpy<2",
        *(f"  tf{_factor(v)}: tensorflow-cpu=={v}" for v in TENSORFLOWS),
        *(f"  ort{_factor(v)}: onnxruntime=={v}" for v in RUNTIMES),
        "commands =",
        *(f"  python cell.py {opset}" for opset in OPSETS),
    ]
    return "\n".join(lines)


def reference(desk, *flags, **variables):
    timed = desk.time(BIN / "matrix", *REFERENCE, *flags, **variables)
    assert [cell["status"] for cell in timed.json["cells"]] == ["pass"] * 48
    assert timed.json["executed"] >= 57  # The stages, and then those that judge their outputs.
    return timed


def tox():
    """Both sides begin with their downloads, and with no environment, lock or result."""
    with open_desk(DOWNLOADS) as desk:

        def ours(*forgotten):
            desk.forget(*BUILT, *forgotten)
            return reference(desk, "--sandbox=docker").seconds

        def theirs(*flags):
            remove(desk.folder / ".tox")
            parallel = ("run-parallel", f"--parallel={CORES}", "--parallel-no-spinner")
            uv = str(desk.cache / "uv")
            return desk.time(BIN / "tox", *parallel, *flags, UV_CACHE_DIR=uv).seconds

        desk.write("tox.ini", tox_ini(desk.cache / "pythons/3.11/bin/python"))
        shutil.copy(PEERS / "cell.py", desk.folder)
        shutil.copy(host.shipped("jobs") / "models/cnn.py", desk.folder)
        desk.start_nodes("tox", lambda: (ours(), theirs("--notest")))
        uncompiled, usual, rival = medians(lambda: ours("bytecode"), ours, theirs)
    for measure, seconds in (
        ("the reference matrix, times faster than tox", usual),
        ("the same, with no wheel's bytecode yet", uncompiled),
    ):
        measured = f"{rival / seconds:.1f} ({seconds:.0f} s against {rival:.0f} s)"
        yield Row(measure, "6", measured, rival / seconds >= 6)


def limit():
    """With its locks stored and its environments built, against its stages' own times."""
    with open_desk(DOWNLOADS) as desk:

        def ours():
            return reference(desk, "--rerun", "--sandbox=docker").seconds

        def bare():
            """With no container around them, and nothing beside them."""
            run = reference(desk, "--rerun", "--sandbox=process", MATRIX_RESOURCES="cpu=1").json
            query = "SELECT sum(json_extract(metrics, '$.seconds')) FROM attempts WHERE run = ?"
            with closing(sqlite3.connect(desk.root / "matrix.db")) as db:
                return db.execute(query, [run["run"]]).fetchone()[0] / CORES

        # Each sandbox has locks and environments of its own.
        ours(), reference(desk, "--sandbox=process")
        built, least = medians(ours, bare)
    measure = "the reference matrix with its environments built, to its limit"
    measured = f"{built / least:.2f} ({built:.0f} s against {least:.0f} s)"
    yield Row(measure, "at most 1.25", measured, built <= 1.25 * least)


def bisection():
    releases = ["1.12.0", "1.12.1", "1.13.1", "1.14.0", "1.14.1", "1.15.0", "1.15.1", "1.16.0"]
    with open_desk(DOWNLOADS) as desk:
        shutil.copy(PEERS / "providers.py", desk.folder)

        def ours():
            desk.forget(*BUILT)
            timed = desk.matrix(
                *("bisect", "--json", "--python", "3.10", "--with", "onnx==1.12.0"),
                *("--good", f"onnxruntime=={releases[0]}", "--bad", f"onnxruntime=={releases[-1]}"),
                *("--", "python", "providers.py"),
            )
            assert [[f["before"], f["after"]] for f in timed.json["findings"]] == [releases[-2:]]
            return timed.seconds

        def by_hand():
            python = desk.cache / "pythons/3.10/bin/python"
            timed = desk.time(python, PEERS / "by_hand.py", *releases)
            assert timed.stdout.split()[-2:] == releases[-2:]
            return timed.seconds

        desk.start_nodes("bisection", lambda: (ours(), by_hand()))
        mine, theirs = medians(ours, by_hand)
    measured = f"{theirs / mine:.1f} ({mine:.0f} s against {theirs:.0f} s)"
    yield Row("a bisection, times faster than venv and pip", "8", measured, theirs / mine >= 8)


def disk():
    """Twenty releases of a small package beside one TensorFlow."""
    with open_desk() as desk:

        def size(releases):
            desk.matrix(
                *("run", "--python", "3.11", "--as-of", "2025-01-01", "--axis", f"tqdm={releases}"),
                *("--with", "tensorflow-cpu==2.15.1", "--", "true"),
            )
            folders = [desk.cache / kind for kind in ("environments", "bytecode", "uv")]
            return int(desk.time("du", "-scm", *folders).stdout.split()[-2])

        one, twenty = size("4.66"), size(",".join(f"4.{minor}" for minor in range(47, 67)))
    measured = f"{twenty / one:.2f} ({twenty:,} MB against {one:,} MB)"
    yield Row("disk for 20 environments, to one", "at most 1.3", measured, twenty <= 1.3 * one)


def conda():
    """Each side solves and installs the same builds in a new process, from its own warm cache."""
    if not (micromamba := shutil.which("micromamba")):
        print("There is no micromamba on PATH, so its row is left out.", file=sys.stderr)
        return
    with open_desk(DOWNLOADS) as desk:

        def ours():
            desk.forget("environments")
            wanted = ("3.11", "conda:numpy==1.26.4")
            return desk.time(sys.executable, PEERS / "conda_environment.py", *wanted)

        def theirs(*more):
            remove(prefix := desk.root / "prefix")
            where = (f"--root-prefix={desk.cache / 'micromamba'}", f"--prefix={prefix}")
            flags = ("--yes", "--quiet", "--no-rc", "--channel=conda-forge")
            return desk.time(micromamba, "create", *where, *flags, *more, *builds).seconds

        builds = ours().stdout.split()
        theirs()
        mine, usual, bare = medians(lambda: ours().seconds, theirs, lambda: theirs("--no-pyc"))
    for measure, rival in (
        ("a warm conda environment, to micromamba's", usual),
        ("the same, if micromamba compiles no bytecode", bare),
    ):
        measured = f"{mine / rival:.1f} ({mine:.1f} s against {rival:.1f} s)"
        yield Row(measure, "under 2", measured, mine < 2 * rival)


def _factors(versions):
    return "{" + ",".join(map(_factor, versions)) + "}"


def _factor(version):
    return version.replace(".", "_")
