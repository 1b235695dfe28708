"""What is going on, on stderr: a live display on a terminal, and plain lines elsewhere."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from matrix.failures.status import Status
from matrix.formatting import count, printable

MAX_LINES = 8
STATUS_SECONDS = 20.0
"""How often a log gets the lines that a terminal shows all the time."""


class Progress:
    """Shows a run's notices, counts, activities and searches."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, soft_wrap=True)
        # Rich takes FORCE_COLOR for a terminal. A CI log would then get nothing that stays.
        self._is_live = self._console.is_interactive and self._console.file.isatty()
        self._started = time.monotonic()
        self._said: set[str] = set()
        self._cells = (0, 0)
        self._attempts = self._queued = 0
        self._doing: list[str] = []
        self._searches: list[str] = []
        self._last_range: dict[str, str] = {}
        self._spinner = Spinner("dots")

    @contextmanager
    def live(self) -> Iterator[None]:
        """Show the status for the block: all the time on a terminal, and else now and then."""
        if self._is_live:
            with Live(console=self._console, get_renderable=self._render, transient=True):
                yield
            return
        # A thread, since the work may block the event loop or have none.
        threading.Thread(target=self._log, args=[ended := threading.Event()], daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def notice(self, text: str) -> None:
        """Print a message, unless it has been printed before."""
        if text not in self._said:
            self._said.add(text)
            self._console.print(Text(text))

    def announce(self, label: str, text: str) -> None:
        """Print part of the answer as soon as it is known."""
        self._console.print(Text.assemble((f"{label:<12} ", "bold"), printable(text)))

    def cells(self, done: int, total: int) -> None:
        """Set how many cells are done, of how many."""
        self._cells = (done, total)

    def attempt(self, what: str, status: Status, seconds: float) -> None:
        """Count a finished attempt, and print it if there is no live display."""
        self._attempts += 1
        self._line(f"{status:<12} {what} ({seconds:.1f} s)")

    @contextmanager
    def queued(self) -> Iterator[None]:
        """Count an attempt as still to finish, for the block."""
        self._queued += 1
        try:
            yield
        finally:
            self._queued -= 1

    @contextmanager
    def doing(self, what: str) -> Iterator[None]:
        """List an activity in the status for the block."""
        self._doing.append(what)
        try:
            yield
        finally:
            self._doing.remove(what)

    @contextmanager
    def searching(self, axis: str, left: str) -> Iterator[None]:
        """Show for the block what range is `left` of a search along this axis."""
        if self._last_range.get(axis) != left:
            self._last_range[axis] = left
            self._line(f"{'searching':<12} {axis}: {left}")
        self._searches.append(text := f"searching {axis}: {left}")
        try:
            yield
        finally:
            self._searches.remove(text)

    def _line(self, text: str) -> None:
        if not self._is_live:
            self._console.print(Text(text))

    def _log(self, ended: threading.Event) -> None:
        while not ended.wait(STATUS_SECONDS):
            self._line(f"{'status':<12} {'; '.join([self._counts(), *self._activities()])}")

    def _counts(self) -> str:
        done, total = self._cells
        parts = [
            str(timedelta(seconds=int(time.monotonic() - self._started))),
            f"{done:,} of {count(total, 'cell')}" * bool(total),
            f"{count(self._attempts, 'attempt')} done" * bool(self._attempts),
            f"{self._queued:,} running or waiting" * bool(self._queued),
        ]
        return ", ".join(filter(None, parts))

    def _activities(self) -> list[str]:
        searches, doing = (list(dict.fromkeys(some[:])) for some in (self._searches, self._doing))
        doing.sort(key=lambda what: not what.startswith("running"))
        more = [f"and {len(doing) - MAX_LINES} more"] * (len(doing) > MAX_LINES)
        return [*searches[:MAX_LINES], *doing[:MAX_LINES], *more]

    def _render(self) -> Group:
        self._spinner.update(text=Text(self._counts()))
        lines = (Text(f"  {line}", "dim", no_wrap=True) for line in self._activities())
        return Group(self._spinner, *lines)
