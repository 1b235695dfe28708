"""Turns metrics, as the database holds them, into columns. A year of nights has millions."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from pydantic_core import from_json


def spread(objects: Iterable[str]) -> pd.DataFrame:
    """A row for each JSON object of numbers, and a column for each name that any of them has."""
    alike: defaultdict[tuple[str, ...], tuple[list[int], list[float]]] = defaultdict(
        lambda: ([], [])
    )
    for at, metrics in enumerate(map(_loads, objects)):
        rows, values = alike[tuple(metrics)]
        rows.append(at)
        values += metrics.values()
    parts = [
        pd.DataFrame(np.array(values, float).reshape(len(rows), len(names)), rows, list(names))
        for names, (rows, values) in alike.items()
    ]
    return pd.concat(parts).sort_index() if parts else pd.DataFrame()


def _loads(text: str) -> Any:
    """pydantic's parser is twice as fast, but refuses a name that is not sound Unicode."""
    try:
        return from_json(text)
    except ValueError:
        return json.loads(text)
