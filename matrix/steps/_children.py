"""Child processes whose end, if it is a bad one, becomes the step's own."""

import os
import signal
import subprocess
import sys
from typing import Sequence


def call(command: Sequence[object]) -> None:
    """Run a tool with its output in the log, and end as it did unless it succeeded."""
    sys.stdout.flush()
    end_unless_zero(subprocess.call([str(word) for word in command], stdin=subprocess.DEVNULL))


def end_unless_zero(code: int) -> None:
    """End with nothing more in the log, so that the child's own error stays the last word."""
    if code == 0:
        return
    sys.stdout.flush()
    if code < 0:
        if -code != signal.SIGKILL:
            # Python handles or ignores some signals, which would let the step live on.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    # Not the child's own code, which might be one that means `skip` or `mismatch` to the driver.
    sys.exit(1)
