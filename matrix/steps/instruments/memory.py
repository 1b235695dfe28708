"""Counts resident memory by Python function, and gives it in the form of cProfile's entries.

Unlike tracemalloc it sees native libraries, and what is freed again. cProfile itself cannot have
such a clock: from Python 3.12 it is corrupted if a thread switch falls within its timer.
"""

import os
import resource
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from types import FrameType, SimpleNamespace
from typing import Any, DefaultDict, List, Tuple

PAGE_MB = resource.getpagesize() / 2**20


class MemoryProfile:
    """At each call and return in any thread, charges the running code with the change."""

    def __init__(self, *, is_peak: bool) -> None:
        """With `is_peak` it reads the most that the process has ever had, and else what it has."""
        self._statm = None if is_peak else os.open("/proc/self/statm", os.O_RDONLY)
        self._last = 0.0
        self._last = self._read()
        self._stacks: DefaultDict[int, List[List[Any]]] = defaultdict(list)
        """For each thread's open calls: the code, its own growth, and that with its callees'."""
        self._calls: DefaultDict[Tuple[Any, Any], List[float]] = defaultdict(lambda: [0, 0, 0])

    def enable(self) -> None:
        """Begin, in this thread and in those that start later."""
        threading.setprofile(self._event)
        sys.setprofile(self._event)

    def disable(self) -> None:
        """End, in this thread."""
        sys.setprofile(None)

    def getstats(self) -> List[Any]:
        """An entry for each function, with the calls that it made. Its "times" are MB."""
        for stack in list(self._stacks.values()):
            while stack:
                self._leave(stack)
        entries: DefaultDict[Any, Any] = defaultdict(
            lambda: SimpleNamespace(inlinetime=0, totaltime=0, calls=[])
        )
        for (caller, code), (number, own, whole) in list(self._calls.items()):
            entries[code].code = code
            entries[code].inlinetime += own
            entries[code].totaltime += whole
            call = SimpleNamespace(code=code, callcount=number, inlinetime=own, totaltime=whole)
            entries[caller].calls.append(call)
        return [entry for entry in entries.values() if hasattr(entry, "code")]

    def _event(self, frame: FrameType, event: str, _: Any) -> None:
        if event in ("call", "return"):
            stack, now = self._stacks[threading.get_ident()], self._read()
            growth, self._last = now - self._last, now
            if stack:
                stack[-1][1] += growth
                stack[-1][2] += growth
            if event == "call":
                stack.append([frame.f_code, 0, 0])
            elif stack:
                self._leave(stack)

    def _leave(self, stack: List[List[Any]]) -> None:
        code, own, whole = stack.pop()
        sums = self._calls[stack[-1][0] if stack else None, code]
        sums[:] = sums[0] + 1, sums[1] + own, sums[2] + whole
        if stack:
            stack[-1][2] += whole

    def _read(self) -> float:
        if self._statm is None:
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        with suppress(OSError, IndexError, ValueError):  # A script may close every descriptor.
            return int(os.pread(self._statm, 64, 0).split()[1]) * PAGE_MB
        return self._last
