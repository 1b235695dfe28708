"""How a tool declares its switches, learns which are wanted, and records what became of them."""

import json
import os
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Callable, Iterator, List, Mapping, NamedTuple, Sequence, Set

REQUEST = "MATRIX_SWITCHES"
"""The variable with the JSON of what is wanted: `switches`, and whether to `discover` more."""
RECORD = "switches.jsonl"
"""The file beside MATRIX_METRICS to which each process adds its events."""
PASS, OPTION, LEVEL = range(3)
"""How much a switch changes: one pass or rule, one setting, or a whole level of optimisation."""

# Read once, since a script may change its own environment.
_request = json.loads(os.environ.get(REQUEST) or "{}")
_record = Path(os.environ.get("MATRIX_METRICS", "")).parent / RECORD
_written: Set[str] = set()


class Switch(NamedTuple):
    """One value for one setting of a tool."""

    tool: str
    name: str
    value: str


class Tool(NamedTuple):
    """How the start-up hook patches a tool, for its switches or for an instrument."""

    name: str
    packages: Sequence[str]
    """The switches can apply in an environment that has any of these."""
    after_import: Mapping[str, Callable[[Any], None]]
    """For the name of a module, the function that is given it as soon as it has been imported."""
    before_import: Mapping[str, Callable[[Any], None]] = {}
    snippet: Callable[[Sequence[Switch]], str] = lambda _: ""
    """What a user would write to get these switches of the tool."""


def is_discovering() -> bool:
    """Whether this attempt is to list the switches that there are. Others need not pay for that."""
    return bool(_request.get("discover"))


def wanted(tool: str) -> List[Switch]:
    """The switches of a tool that this attempt is to apply."""
    return [Switch(*fields) for fields in _request.get("switches", ()) if fields[0] == tool]


def offer(
    switch: Switch, breadth: int, *, is_additive: bool = False, is_confirmed: bool = True
) -> None:
    """Tell the driver of a switch that is worth trying. Offer a setting's best value first.

    A setting `is_additive` if it takes many values at once. A switch is not confirmed if the tool
    may ignore it without a word.
    """
    if is_discovering():
        facts = {"breadth": breadth, "is_additive": is_additive, "is_confirmed": is_confirmed}
        record("offered", once=True, switch=switch, **facts)


def applied(switch: Switch) -> None:
    """Tell the driver that a switch has reached its tool."""
    record("applied", switch=switch)


@contextmanager
def unless_unsupported(tool: str) -> Iterator[None]:
    """For looking into a tool. A release that we do not understand must still run as it did."""
    try:
        yield
    except Exception as error:
        record("unsupported", tool=tool, reason=f"{type(error).__name__}: {error}")


def record(event: str, *, once: bool = True, **facts: object) -> None:
    """Write an event at once, so that it outlives a crash."""
    line = json.dumps({"event": event, **facts}) + "\n"
    if not (once and line in _written):
        _written.add(line)
        # A child that runs as another user must not fail for our sake.
        with suppress(OSError), _record.open("a") as file:
            file.write(line)
