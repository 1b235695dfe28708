"""Prints the records of the logger `matrix` for -v and -vv."""

import logging
import sys

from matrix import host
from matrix.formatting import printable

LOGGER = logging.getLogger("matrix")


class StderrHandler(logging.Handler):
    """Prints each line as `info: text`, to whatever is stderr now: a live display replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        for line in printable(host.redact(self.format(record))).splitlines():
            print(f"{record.levelname.lower()}: {line}", file=sys.stderr, flush=True)


def log_to_stderr(verbosity: int) -> int:
    """Show INFO records for 1, and DEBUG records too for more. Returns the verbosity."""
    if verbosity:
        LOGGER.setLevel(logging.INFO if verbosity == 1 else logging.DEBUG)
        LOGGER.handlers, LOGGER.propagate = [StderrHandler()], False
    return verbosity
