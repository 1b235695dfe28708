"""Packs modules of `steps/` as a wheel that starts them in every Python of an environment."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

from matrix.cache.directory import Cache
from matrix.cache.files import snapshot
from matrix.envs import sources


def hook_wheel(
    cache: Cache, distribution: str, modules: Mapping[str, Path], *, start: str, request: str
) -> str:
    """The URL of such a wheel, for a lock. Its bytes never vary, since attempts' keys cover them.

    `modules` are by their paths in its package. Where the variable `request` is set, the function
    `start` of the module `start` is called.
    """
    name = distribution.replace("-", "_")
    files = {f"_{name}/{place}": path.read_bytes() for place, path in modules.items()}
    call = f"__import__('_{name}.{start}').{start}.start()"
    info = f"{name}-1.dist-info"
    texts = {
        f"_{name}.pth": f"import os; os.environ.get({request!r}) and {call}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{info}/RECORD"
    texts[record] = "".join(f"{place},,\n" for place in [*files, *texts, record])
    files |= {place: text.encode() for place, text in texts.items()}
    with cache.scratch() as scratch:
        wheel = scratch / f"{name}-1-py3-none-any.whl"
        with zipfile.ZipFile(wheel, "w") as archive:
            for place, content in files.items():
                entry = zipfile.ZipInfo(place)
                entry.external_attr = 0o100644 << 16
                archive.writestr(entry, content)
        return sources.keep_local(cache, snapshot(cache, {wheel.name: wheel}))
