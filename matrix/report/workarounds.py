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
    """How often it passed, what it costs, and when it can be dropped."""
    ratio, fixed_in = workaround["time_ratio"], workaround["fixed_in"]
    parts = (
        f"passed {workaround['passes']} of {workaround['passes']}",
        ratio and f"takes {ratio:.2f} times the good side's time",
        fixed_in and f"not needed from {short(fixed_in)}",
    )
    return "; ".join(filter(None, parts))


def workaround_lines(workaround: Row) -> list[str]:
    """Its switches, its evidence, and its snippet."""
    snippet = (f"    {line}".rstrip() for line in workaround["snippet"].splitlines())
    return list(map(printable, [switches_text(workaround), evidence_text(workaround), *snippet]))
