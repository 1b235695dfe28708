"""The length of a budget."""

import re

from matrix.errors import InputError

UNITS = {"h": 3600, "m": 60, "s": 1, "": 1}
PART = r"(\d+(?:\.\d+)?)([hms]|$)"


def seconds(budget: str) -> float:
    total = sum(float(amount) * UNITS[unit] for amount, unit in re.findall(PART, budget))
    if not (re.fullmatch(f"({PART})+", budget) and total):
        raise InputError(f'--budget "{budget}": write a time above zero, such as 2h, 1h30m or 90s.')
    return total
