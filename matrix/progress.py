"""What is going on, on stderr: a live display on a terminal, and plain lines elsewhere."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from matrix.failures.status import Status

MAX_LINES = 8
LONG_WAIT_SECONDS = 10


class Progress:
    """Shows a run's notices, counts, running attempts and searches."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, soft_wrap=True)
        self._said: set[str] = set()
        self._cells = (0, 0)
        self._attempts = 0
        self._doing: list[str] = []
        self._searches: list[str] = []
        self._last_range: dict[str, str] = {}
        self._spinner = Spinner("dots")

    @contextmanager
    def live(self) -> Iterator[None]:
        """Keep the live display up for the block, if stderr is a terminal."""
        if not self._console.is_interactive:
            yield
            return
        with Live(console=self._console, get_renderable=self._render, transient=True):
            yield

    def notice(self, text: str) -> None:
        """Print a message, unless it has been printed before."""
        if text not in self._said:
            self._said.add(text)
            self._console.print(Text(text))

    def cells(self, done: int, total: int) -> None:
        """Set how many cells are done, of how many."""
        self._cells = (done, total)

    def attempt(self, what: str, status: Status, seconds: float) -> None:
        """Count a finished attempt, and print it if there is no live display."""
        self._attempts += 1
        self._line(f"{status:<12} {what} ({seconds:.1f} s)")

    @contextmanager
    def doing(self, what: str) -> Iterator[None]:
        """List an activity in the live display for the block."""
        self._doing.append(what)
        try:
            yield
        finally:
            self._doing.remove(what)

    @contextmanager
    def waiting(self, why: str) -> Iterator[None]:
        """Say why nothing seems to happen, if it goes on for long."""
        timer = asyncio.get_running_loop().call_later(LONG_WAIT_SECONDS, self.notice, why)
        try:
            yield
        finally:
            timer.cancel()

    @contextmanager
    def searching(self, axis: str, left: str) -> Iterator[None]:
        """Show for the block what range is `left` of a search along this axis."""
        text = f"{'searching':<12} {axis}: {left}"
        if self._last_range.get(axis) != left:
            self._last_range[axis] = left
            self._line(text)
        self._searches.append(text)
        try:
            yield
        finally:
            self._searches.remove(text)

    def _line(self, text: str) -> None:
        if not self._console.is_interactive:
            self._console.print(Text(text))

    def _render(self) -> Group:
        done, total = self._cells
        self._spinner.update(text=Text(f"{done}/{total} cells, {self._attempts} attempts"))
        lines = [*self._searches[:MAX_LINES], *self._doing[:MAX_LINES]]
        if len(self._doing) > MAX_LINES:
            lines.append(f"and {len(self._doing) - MAX_LINES} more")
        return Group(self._spinner, *(Text(f"  {line}", "dim", no_wrap=True) for line in lines))
