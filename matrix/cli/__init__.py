"""The command line: parse, call, print. Each command imports the heavy modules that it needs."""

import gc
import logging
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from matrix.errors import MatrixError, require_linux

INTERRUPTED = 130


def main() -> NoReturn:
    try:
        require_linux()
    except MatrixError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # `nohup` ignores SIGHUP, and means it.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    # Imports and plans make many objects that live on, and collecting among them is a waste.
    gc.set_threshold(100_000)
    code = _run(sys.argv[1:])
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
        _remember_output()
    if code != INTERRUPTED:
        with suppress(KeyboardInterrupt):  # After the answer, which must not wait for this.
            _limit_cache()
    # An interrupted download may still hold a thread, for which a normal exit would wait.
    os._exit(code)


def _run(arguments: list[str]) -> int:
    from matrix.cli.app import app, command

    if arguments in ([], ["--help"]):
        app.rich_markup_mode = None  # Importing Rich would triple the time for a short list.
    # Click drops the `--`, and with it the difference between a job and a command.
    at = arguments.index("--") if "--" in arguments else len(arguments)
    try:
        command()(arguments[:at], prog_name="matrix", obj=arguments[at + 1 :])
    except SystemExit as end:
        if end.code == INTERRUPTED:
            print("Interrupted. The same command resumes from what is stored.", file=sys.stderr)
        return int(end.code or 0)
    except KeyboardInterrupt:
        return INTERRUPTED
    except MatrixError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 3
    except Exception as error:
        from matrix.host import redact

        logging.getLogger(__name__).debug("unexpected exception", exc_info=True)
        print(
            f"error: unexpected {type(error).__name__}: {redact(str(error))}\n"
            "This is a bug in matrix. `matrix -vv` before the same arguments prints its traceback.",
            file=sys.stderr,
        )
        return 3
    return 0


def _interrupt(*_: object) -> None:
    """Only the first signal counts, so that an impatient second cannot cut the clean-up short."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def _remember_output() -> None:
    from matrix.cache import written

    if paths := written.redirected_output():
        from matrix.cache.directory import Cache

        written.remember(Cache.default(), paths)


def _limit_cache() -> None:
    if "matrix.cache.size_limit" in sys.modules:  # Or nothing has run, and the import is a waste.
        from matrix.cache.gc import enforce_limit

        enforce_limit()
