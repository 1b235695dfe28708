"""How a step declares itself to the driver, finds its inputs and reports its result."""

import json
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Dict, Iterator, Mapping, NamedTuple, NoReturn, Optional, Sequence

MISMATCH_EXIT = 121
UNPLACEABLE_EXIT = 122
SKIP_EXIT = 125
BASELINE = "_baseline"
"""The subfolder of a judge's MATRIX_IN with the outputs that stand in for a missing reference."""
QUANTISATION = "quantisation.json"
"""Beside the outputs of a quantised TFLite model: the size of one step of each."""


class Option(NamedTuple):
    """A key of a stage's `with`. A `Path` is a user's file or folder, and arrives as text."""

    kind: type
    default: Any = None
    choices: Sequence[str] = ()
    required: bool = False


class Package(NamedTuple):
    """A place in a step's environment, which an axis on any of these names fills."""

    names: Sequence[str]
    optional: bool = False
    """With no such axis the first name is installed, unless the place is optional."""


class Step(NamedTuple):
    """What a step declares: the packages that it needs, and its options."""

    packages: Sequence[Package]
    options: Mapping[str, Option]
    makes_reference: bool = False
    """Whether it writes `reference.npz` even when the user gives none."""
    chooser: str = ""
    """The option whose value is looked up in `images` and `devices`. With none, "" is."""
    images: Mapping[str, str] = {}
    """The base image, where it is not `cpu`."""
    devices: Mapping[str, Mapping[str, float]] = {}

    def choice(self, options: Mapping[str, Any]) -> str:
        return str(options.get(self.chooser, "")).lower().replace("executionprovider", "")


TENSORFLOW = Package(["tensorflow-cpu", "tensorflow", "tensorflow-gpu", "tf-nightly"])
DATA = {"inputs": Option(Path), "reference": Option(Path)}
TOLERANCE = {"rtol": Option(float), "atol": Option(float)}
"""These go to a stage's judge, and not to the step, so that they are no part of its key."""
INFERENCE = {"threads": Option(int), **TOLERANCE}
"""The options of every step that runs a model."""


def options() -> SimpleNamespace:
    """Every declared option, checked and with its default filled in by the driver."""
    return SimpleNamespace(**json.loads(sys.argv[1]))


def threads() -> int:
    """How many threads the runtime should use: the option, or else the cores that it holds."""
    return int(getattr(options(), "threads", None) or os.environ.get("OMP_NUM_THREADS", "1"))


def granted() -> Sequence[str]:
    """The UUIDs or paths of the devices that this attempt holds."""
    return os.environ.get("MATRIX_DEVICES", "").split()


def output(name: str) -> Path:
    """The path at which to write a file for later stages."""
    return Path(os.environ["MATRIX_OUT"], name)


def find(*names: str) -> Optional[Path]:
    """The first of these names in the nearest earlier stage that wrote any of them."""
    for stage in os.environ["MATRIX_NEEDS"].split():
        for name in names:
            path = Path(os.environ["MATRIX_IN"], stage, name)
            if path.exists():
                return path
    return None


def need(*names: str) -> Path:
    """As `find`, but the stage fails if no earlier one wrote any of them."""
    path = find(*names)
    if path is None:
        fail("no earlier stage wrote " + " or ".join(names))
    return path


def record(**numbers: float) -> None:
    """Add to the attempt's metrics at once, so that they outlive a later failure."""
    path = Path(os.environ["MATRIX_METRICS"])
    metrics: Dict[str, float] = json.loads(path.read_text()) if path.exists() else {}
    metrics.update((name, float(number)) for name, number in numbers.items())
    path.write_text(json.dumps(metrics))


@contextmanager
def timed(metric: str) -> Iterator[None]:
    """Record the seconds that the block takes."""
    start = time.perf_counter()
    yield
    record(**{metric: time.perf_counter() - start})


def record_size(artefact: Path) -> None:
    """Record the size of a file or folder as `size_bytes`."""
    files = artefact.rglob("*") if artefact.is_dir() else [artefact]
    record(size_bytes=sum(file.stat().st_size for file in files if file.is_file()))


def fail(reason: str) -> NoReturn:
    """End as a failure, with the reason as its message."""
    _end("error: " + reason, 1)


def mismatch(reason: str) -> NoReturn:
    """End because the outputs differ from the reference."""
    _end("mismatch: " + reason, MISMATCH_EXIT)


def unplaceable(reason: str) -> NoReturn:
    """End because a tool or device is missing here. The reason should say how to get it."""
    _end("unplaceable: " + reason, UNPLACEABLE_EXIT)


def skip(reason: str) -> NoReturn:
    """End because this release cannot be asked the question, so that it takes no blame."""
    _end("skip: " + reason, SKIP_EXIT)


def _end(line: str, code: int) -> NoReturn:
    print(line, file=sys.stderr, flush=True)
    sys.exit(code)
