"""Runs one command in a real sandbox, without Ray, and judges it as a run would."""

import sys
import tempfile
import venv
from pathlib import Path

from matrix.cache.directory import Cache
from matrix.envs.interpreters import interpreter
from matrix.failures.judge import fault_for, status_of
from matrix.sandbox.kinds import open_sandbox
from matrix.sandbox.launch import Launch
from matrix.sandbox.process import SYSTEM_PATH


class Stage:
    """An empty environment, and a folder `system` that is on PATH as the system's programs are."""

    def __init__(self, folder, kind="process"):
        self.folder, self.kind = folder, kind
        self.python = interpreter(Cache(folder), sys.executable)
        self.environment, self.system = folder / "environment", folder / "system"
        venv.create(self.environment, symlinks=True)
        (self.packages,) = self.environment.glob("lib/*/site-packages")
        self.system.mkdir()

    def launch(self, *command, files=None, **settings):
        scratch = Path(tempfile.mkdtemp(dir=self.folder))
        for name, text in (files or {}).items():
            program(scratch / "work" / name, text)
        usual = {
            "image": "cpu",
            "timeout": 120,
            "memory": 1 << 30,
            "variables": {"PATH": f"{self.system}:{SYSTEM_PATH}"},
            "path": (self.environment / "bin",),
            "readable": (self.python.prefix, self.environment, self.system),
        }
        python = self.python.executable
        return Launch(command=command, scratch=scratch, python=python, **usual | settings)

    def run(self, *command, **settings):
        with open_sandbox(self.kind, Cache(self.folder).folder("runs"), print) as sandbox:
            sandbox.provide("cpu")
            return sandbox.run(self.launch(*command, **settings))

    def verdict(self, *command, **settings):
        """The status, and the message or for a pass the log."""
        ending = self.run(*command, **settings)
        status = status_of(ending, is_step=False, fail_if_log=None)
        fault = fault_for(status, ending, None)
        return status, fault.message if fault else ending.log


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
