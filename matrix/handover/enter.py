"""Becomes the command of a supervisor's brief, with its folder and variables but no limits.

In a container the stage's own interpreter runs this file, so it must work on Python 3.6.
"""

import json
import os
import signal
import sys
from pathlib import Path


def main() -> None:
    brief = json.loads(Path(sys.argv[1]).read_bytes())
    variables = {**os.environ, **brief["variables"]}
    variables["PATH"] = os.pathsep.join([*brief["path"], variables.get("PATH", os.defpath)])
    if brief["libraries"]:
        libraries = [*brief["libraries"], variables.get("LD_LIBRARY_PATH")]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    os.chdir(brief["folder"])
    # Python ignores it, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(brief["command"][0], brief["command"], variables)
    except OSError as error:
        print(f"error: cannot run {brief['command'][0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    main()
