"""Turns metrics, as the database holds them, into columns. A year of nights has millions."""

import json
from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from pydantic_core import from_json

Names = tuple[str, ...]


def spread(objects: Iterable[str]) -> pd.DataFrame:
    """A row for each JSON object of numbers, and a column for each name that any of them has."""
    rows: defaultdict[Names, list[int]] = defaultdict(list)
    values: defaultdict[Names, array[float]] = defaultdict(lambda: array("d"))
    for at, metrics in enumerate(map(_loads, objects)):
        rows[names := tuple(metrics)].append(at)
        values[names].fromlist([*metrics.values()])
    parts = [
        pd.DataFrame(np.reshape(values[names], (len(places), len(names))), places, list(names))
        for names, places in rows.items()
    ]
    return pd.concat(parts).sort_index() if parts else pd.DataFrame()


def _loads(text: str) -> Any:
    """pydantic's parser is twice as fast, but refuses a name that is not sound Unicode."""
    try:
        return from_json(text)
    except ValueError:
        return json.loads(text)
