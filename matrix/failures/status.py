"""How an attempt or a cell can end."""

from enum import StrEnum
from typing import NamedTuple


class Status(StrEnum):
    """How an attempt or a cell ended."""

    PASS = "pass"
    FAIL = "fail"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OOM = "oom"
    MISMATCH = "mismatch"
    FLAKY = "flaky"
    UNRESOLVABLE = "unresolvable"
    SKIP = "skip"
    UNPLACEABLE = "unplaceable"
    ERROR = "error"

    @property
    def is_evidence(self) -> bool:
        """Whether this says anything about the versions, rather than about the machine."""
        return self not in (Status.UNRESOLVABLE, Status.SKIP, Status.UNPLACEABLE, Status.ERROR)

    @property
    def is_failure(self) -> bool:
        """Whether this is evidence, and no pass."""
        return self.is_evidence and self is not Status.PASS

    @property
    def is_limit(self) -> bool:
        """Whether a busy neighbour could have caused it."""
        return self in (Status.TIMEOUT, Status.OOM)

    @property
    def is_reusable(self) -> bool:
        """Whether the same key would end the same way on another day."""
        return self.is_evidence or self is Status.SKIP


class Failure(NamedTuple):
    """What makes two failures the same: their stage and their signature."""

    stage: str
    signature: str


Outcome = Failure | None
"""None is a pass."""


VARYING = Failure("", "a failure whose text changes from run to run")
