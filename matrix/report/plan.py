"""What `--dry-run` prints."""

from collections.abc import Iterator, Mapping, Sequence

from matrix.config.job import Job
from matrix.formatting import count, describe, format_bytes
from matrix.records import Cell
from matrix.runner.estimate import Estimate

LISTED = 200


def plan_report(
    job: Job, cells: Sequence[Cell], attempts: Mapping[str, int], likely: Estimate
) -> Iterator[str]:
    """Yield the planned cells, the attempts that they take, and an estimate of the time."""
    for cell in cells[:LISTED]:
        yield f"{cell.target}  {describe(cell.values)}".rstrip()
    if len(cells) > LISTED:
        yield f"and {len(cells) - LISTED:,} more, which --json lists"
    stages = ", ".join(f"{number:,} {stage}" for stage, number in attempts.items())
    unshared = sum(len(job.stages[cell.target].ancestors) + 1 for cell in cells)
    yield (
        f"{count(len(cells), 'cell')} in {count(sum(attempts.values()), 'attempt')} ({stages}); "
        f"without sharing there would be {unshared:,}."
    )
    new = f"{likely.attempts:,} {'seems' if likely.attempts == 1 else 'seem'} new"
    if not likely.attempts:
        yield "All of them seem to be stored already."
    elif likely.seconds is None:
        yield f"{new}. No earlier run tells how long that takes."
    else:
        yield f"{new}: about {_duration(likely.seconds)}, before any search."
    if likely.download_bytes:
        size = format_bytes(likely.download_bytes)
        yield f"Downloads: {size} of new releases, plus dependencies."


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
