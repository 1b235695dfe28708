"""How these stages are called, and how they answer the driver."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import Callable, Optional

from .._step import find, options, output

ANSWER = "answer: "
"""Begins a line of the log, which the database keeps even when the artefact is gone."""
INPUTS, REFERENCE, VALUES = "inputs.npz", "reference.npz", "values.npz"


def serve(*verbs: Callable[[SimpleNamespace], None]) -> None:
    """Call the function that the option `verb` names."""
    given = options()
    {verb.__name__: verb for verb in verbs}[given.verb](given)


def answer(**facts: object) -> None:
    """Print facts for the driver to read from the log."""
    print("\n" + ANSWER + json.dumps(facts), flush=True)


def locate(model: str, name: str) -> Optional[Path]:
    """A file that goes with the model: an earlier stage's, or one that lies beside it."""
    beside = Path(model).with_name(name)
    return find(name) or (beside if beside.exists() else None)


def hand_on(*names: str) -> None:
    """Copy those of the stage's own files that exist to its outputs."""
    for name in names:
        if Path(name).exists():
            shutil.copyfile(name, str(output(name)))
