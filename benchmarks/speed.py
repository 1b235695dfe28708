"""Measures matrix against its goals for speed, and prints the table of docs/speed.md.

python -m benchmarks.speed [NAME...]     REPEATS=3 by default

Downloads stay in `.bench`, or in the folder that BENCH_CACHE names.
"""

import sys

from benchmarks import cold, diagnoses, overheads, reading, rivals, simulation

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(cold.cold_demo, cold.cold_bisection),
        *(diagnoses.workaround, diagnoses.upgrade, diagnoses.blame),
        *(rivals.tox, rivals.limit, rivals.bisection, rivals.disk, rivals.conda),
        *(overheads.waits, overheads.attempt, overheads.start, overheads.planning),
        *(overheads.many, overheads.repeat, overheads.model),
        *(reading.year, reading.page, simulation.simulation),
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"there is no {', '.join(unknown)}. Choose from: {', '.join(BENCHMARKS)}.")
    print("| measure | goal | measured | met |\n|---|---|---|---|")
    for name in sys.argv[1:] or BENCHMARKS:
        for row in BENCHMARKS[name]():
            print(row, flush=True)
