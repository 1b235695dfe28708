"""Stored workarounds in words, for the terminal and the reports."""

from matrix.db.read import Row
from matrix.formatting import printable, short


def switches_text(workaround: Row) -> str:
    """Its switches on one line."""
    return " and ".join(
        f"{switch['tool']} " * (switch["tool"] != "env") + f"{switch['name']}={switch['value']}"
        for switch in workaround["switches"]
    )


def evidence_text(workaround: Row) -> str:
    """How often it passed, where else, what it costs, and when it can be dropped."""
    span, later, fixed_in = map(workaround.get, ("time_range", "later", "fixed_in"))
    timed = "inference" if workaround.get("time_metric") == "latency_ms" else "the whole run"
    parts = (
        f"passed {workaround['passes']} of {workaround['passes']}",
        later and f"{'also cures' if later['cured'] else 'does not cure'} {later['release']}",
        span and f"{timed} takes {span[0]:.1f} to {span[1]:.1f} times as long as without the bug",
        fixed_in and f"not needed from {short(fixed_in)}",
    )
    return "; ".join(filter(None, parts))


def workaround_lines(workaround: Row) -> list[str]:
    """Its switches, its evidence, and its snippet."""
    snippet = (f"    {line}".rstrip() for line in workaround["snippet"].splitlines())
    return list(map(printable, [switches_text(workaround), evidence_text(workaround), *snippet]))


def closing_lines(finding: Row) -> list[str]:
    """A finding's best workaround; or else, if a switch could apply, the command to find one."""
    command = f"matrix workaround {finding['id']}"
    if found := finding.get("workarounds"):
        first, *rest = workaround_lines(found[0])
        return [f"workaround: {first}", *rest]
    if found is not None:
        return [f"workaround: none was found; {command} says what was tried"]
    return [f"or look for a switch: {command}"] if finding.get("has_switches") else []


def workarounds_listing(found: list[Row]) -> list[str]:
    """Each workaround under its number, after an empty line."""
    lines = []
    for number, workaround in enumerate(found, 1):
        first, *rest = workaround_lines(workaround)
        lines += ["", f"{number}. {first}", *(f"   {line}".rstrip() for line in rest)]
    return lines
