"""What matrix itself costs, on stages that do nothing or only wait."""

import os
import sys
import time

from benchmarks.measuring import CORES, DOCKER, PROCESS, Row, medians, open_desk, values
from matrix.sandbox import images
from matrix.sandbox.docker import engine

BARE_RAY = """
    import os, pathlib, tempfile, time
    from matrix.executor import ray_process
    os.environ.update(ray_process.ray_variables(ray_process.private_token()))
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        # With this file in its HOME, Ray does not ask cloud metadata addresses where it is.
        os.environ["HOME"] = home
        pathlib.Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        import ray
        ray.init("local", include_dashboard=False, resources={"TPU": 0}, _temp_dir=home,
                 object_store_memory=256 << 20, _node_ip_address="127.0.0.1")
        print(ray.get(ray.remote(lambda: time.time()).remote()))
        ray.shutdown()
"""


def grid(*sizes):
    return [word for n, size in enumerate(sizes) for word in ("--param", f"p{n}={values(size)}")]


def start():
    with open_desk() as desk:
        desk.write("bare.py", BARE_RAY)

        def ours():
            desk.forget()
            return -desk.matrix("run", *DOCKER, "--", "true").started + desk.attempts()[0][0]

        def bare():
            timed = desk.time(sys.executable, "bare.py")
            return float(timed.stdout.splitlines()[-1]) - timed.started

        ours()
        first, ray = medians(ours, bare)
        (helping,) = medians(lambda: desk.matrix("--help").seconds, repeats=9)
    yield Row("`matrix --help`", "under 0.3 s", f"{helping:.2f} s", helping < 0.3)
    measured = f"{first - ray:+.1f} s ({first:.1f} s against {ray:.1f} s)"
    yield Row(
        "first attempt, beside Ray's first task", "at most +1.5 s", measured, first - ray <= 1.5
    )


def attempt():
    """One at a time, so that the time from the first start to the last end is their sum."""
    with open_desk() as desk, engine() as client:

        def ours(sandbox):
            desk.forget()
            words = ("run", *sandbox, *grid(200), "--", "true")
            desk.time(sys.executable, "-m", "matrix", *words, MATRIX_RESOURCES="cpu=1")
            spans = desk.attempts()
            return (spans[-1][1] - spans[0][0]) / len(spans) * 1000

        def container(**options):
            began, confinement = time.perf_counter(), api.create_host_config(network_mode="none")
            for _ in range(50):
                made = api.create_container(image, "true", host_config=confinement, **options)
                api.start(made), api.wait(made), api.remove_container(made)
            return (time.perf_counter() - began) / 50 * 1000

        api, image = client.api, images.tag("cpu")
        plain, docker, usual, leanest = medians(
            *(lambda: ours(PROCESS), lambda: ours(DOCKER)),
            *(container, lambda: container(network_disabled=True)),
        )
    yield Row("an empty attempt, as a process", "at most 50 ms", f"{plain:.0f} ms", plain <= 50)
    for measure, bare in (
        ("the same in Docker, beside a bare container with `--network none`", usual),
        ("the same, beside one whose network is not set up at all, as in matrix", leanest),
    ):
        measured = f"{docker - bare:+.0f} ms ({docker:.0f} ms against {bare:.0f} ms)"
        yield Row(measure, "at most +100 ms", measured, docker - bare <= 100)


def waits():
    with open_desk() as desk:

        def ours():
            desk.forget()
            return desk.matrix("run", *PROCESS, *grid(60), "--", "sleep", "2").seconds

        ratio = medians(ours)[0] / (60 * 2 / CORES)
    yield Row("60 stages of 2 s, to their limit", "at most 1.15", f"{ratio:.2f}", ratio <= 1.15)


def planning():
    with open_desk() as desk:

        def plan(*sizes):
            timed = desk.matrix("run", "--dry-run", *PROCESS, *grid(*sizes), "--", "true")
            return timed.seconds, timed.peak_mb

        (small, _), (large, peak) = medians(lambda: plan(*[10] * 4), lambda: plan(*[10] * 5))
    measured = f"{large:.1f} s, {peak:.0f} MB, {large / small:.1f} times 10,000"
    is_met = large < 5 and peak < 500 and large / small <= 12
    yield Row("planning 100,000 cells", "5 s, 500 MB, 12 times", measured, is_met)


def many():
    with open_desk() as desk:

        def ours():
            desk.forget()
            timed = desk.matrix("run", *PROCESS, *grid(10, 10, 10, 10), "--", "true")
            ends = [end for _, end in desk.attempts()]
            return timed.peak_mb, (ends[-1] - ends[-1000]) / (ends[999] - ends[0])

        ((peak, ratio),) = medians(ours)
    measured = f"{peak:.0f} MB; the last 1,000 take {ratio:.2f} times the first"
    yield Row("10,000 cells", "500 MB, no slowing", measured, peak < 500 and ratio <= 1.1)


def repeat():
    with open_desk() as desk:
        words = ("run", "--json", *PROCESS, *grid(10, 10, 10), "--", "true")
        desk.matrix(*words)

        def again():
            timed = desk.matrix(*words)
            assert (timed.json["executed"], timed.json["reused"]) == (0, 1000)
            return timed.seconds

        (seconds,) = medians(again, repeats=5)
    yield Row("repeating 1,000 cells", "under 2 s", f"{seconds:.2f} s", seconds < 2)


def model():
    """Each stage reports the inode that it reads; strace counts what the driver reads."""
    with open_desk() as desk:
        with (desk.folder / "model.bin").open("wb") as file:
            file.writelines(os.urandom(1 << 20) for _ in range(900))
        report = 'stat -c \'{"inode": %i}\' model.bin > "$MATRIX_METRICS"'
        words = ("run", "--json", *DOCKER, *grid(10), "--", "sh", "-c", report)
        trace = ("strace", "-f", "--seccomp-bpf", "-o", desk.root / "trace", "-e", "trace=openat")
        run = desk.time(*trace, sys.executable, "-m", "matrix", *words)
        opened = (desk.root / "trace").read_text().count(f'{desk.folder}/model.bin"')
        copies = len({cell["metrics"]["command.inode"] for cell in run.json["cells"]})
    peak = run.peak_mb
    measured = f"opened {opened} times; {copies} copy for all cells; the driver has {peak:.0f} MB"
    is_met = (opened, copies) == (2, 1) and peak < 500  # To hash it, and to put it in the cache.
    yield Row("a 900 MB model, 10 cells", "hashed once, never copied or held", measured, is_met)
