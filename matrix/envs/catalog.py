"""The releases and Pythons that axes can take their values from."""

import os
import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from shutil import which

from matrix import host
from matrix.cache.directory import Cache
from matrix.envs import interpreters
from matrix.envs.releases import ReleaseIndex
from matrix.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Catalog:
    """The releases and interpreters that exist, from which axes take their values."""

    index: ReleaseIndex
    cache: Cache
    pre: bool
    now: datetime

    def python(self, request: str, place: str) -> str:
        """Check a requested Python. Returns a version that conda-forge has, or an absolute path."""
        if request == "latest":
            return self.minors()[-1]
        if not re.fullmatch(r"[\d.]+", request):
            if found := which(os.path.expanduser(request), path=host.VARIABLES.get("PATH")):  # noqa: PTH111
                return str(Path(found).absolute())
            raise InputError(f'{place}: "{request}" is no version such as 3.11, and no program.')
        if not interpreters.is_installed(self.cache, request):
            known = [*self.minors(), *map(str, interpreters.available(self.index.indexes))]
            if request not in known:
                choices = ", ".join(self.minors())
                raise InputError(f"{place}: there is no Python {request}. Choose from: {choices}.")
        return request

    def python_version(self, request: str) -> str:
        """The version of what `python` returned, found without installing anything."""
        is_path = interpreters.is_path(request)
        return interpreters.interpreter(self.cache, request).version if is_path else request

    def minors(self) -> list[str]:
        """The minor versions of Python that conda-forge has, oldest first."""
        known = interpreters.available(self.index.indexes)
        return list(dict.fromkeys(f"{version.major}.{version.minor}" for version in known))
