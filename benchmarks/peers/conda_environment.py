"""Solves and builds one conda environment as a run would, and prints its packages."""

import os
import sys
from datetime import UTC, datetime

from matrix.cache.directory import Cache
from matrix.envs.conda_resolver import CondaResolution
from matrix.envs.environments import environment
from matrix.envs.index_settings import IndexSettings
from matrix.envs.installer import Installer
from matrix.envs.lock import Recipe
from matrix.envs.releases import ReleaseIndex
from matrix.sandbox.kinds import open_sandbox

python, *specs = sys.argv[1:]
cache, indexes = Cache.default(), IndexSettings()
with open_sandbox("process", cache.folder("runs"), lambda _: None) as sandbox:
    installer = Installer(cache, sandbox, indexes)
    recipe = Recipe(python=python, requirements=tuple(specs), image="cpu", as_of="now")
    lock, _ = CondaResolution(recipe, installer, ReleaseIndex(indexes), datetime.now(UTC)).lock()
    environment(installer, lock, "cpu")
print(*(f"{name.removeprefix('conda:')}=={v}" for name, v in lock.packages.items()), flush=True)
os._exit(0)
