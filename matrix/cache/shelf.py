"""A folder of index pages that uv reads before any index.

uv can neither tie a dependency to an index nor borrow upload times from another. But it asks no
further index for a package that it finds here, and a page here can say when each file appeared.
"""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from html import escape
from pathlib import Path

from pypi_simple import DistributionPackage

from matrix.cache.layout import Cache
from matrix.cache.lock import Indexes
from matrix.cache.pages import Pages
from matrix.digest import digest
from matrix.host import redact


class Shelf:
    def __init__(self, cache: Cache, indexes: Indexes) -> None:
        self._cache, self._indexes, self._pages = cache, indexes, Pages(indexes)
        self._fresh: set[str] = set()
        # uv keeps downloads by index, so the folder's name must outlast its contents.
        self.folder = cache.folder("pages") / digest(indexes.identity)
        self.folder.mkdir(exist_ok=True)
        # An explicit index lends uv its login, and is asked for nothing.
        entries = (
            f'[[index]]\nname = "own{number}"\nurl = {json.dumps(registry.url)}\nexplicit = true\n'
            for number, registry in enumerate(indexes.registries)
            if registry.packages
        )
        self._write(self.folder / "uv.toml", "".join(entries))
        self.stock([*indexes.tied, *(page.parent.name for page in self.folder.glob("*/*.html"))])

    @property
    def variables(self) -> dict[str, str]:
        logins = {
            f"UV_INDEX_OWN{number}_{part}": value
            for number, registry in enumerate(self._indexes.registries)
            if registry.login
            for part, value in zip(("USERNAME", "PASSWORD"), registry.login, strict=True)
        }
        return {"UV_CONFIG_FILE": str(self.folder / "uv.toml"), **logins}

    def stock(self, packages: Iterable[str]) -> None:
        """Write the pages of these packages, once in each run."""
        wanted = sorted(set(packages) - self._fresh)
        with ThreadPoolExecutor(8) as threads:
            for name, files in zip(
                wanted, threads.map(self._pages.of_indexes, wanted), strict=True
            ):
                self._write(self.folder / name / "index.html", "\n".join(map(_link, files)))
        self._fresh.update(wanted)

    def _write(self, path: Path, text: str) -> None:
        path.parent.mkdir(exist_ok=True)
        with self._cache.scratch() as scratch:
            (scratch / "new").write_text(text)
            (scratch / "new").replace(path)


def _link(file: DistributionPackage) -> str:
    checksum = f"#sha256={file.digests['sha256']}" if "sha256" in file.digests else ""
    attributes = {
        "href": redact(file.url) + checksum,
        "data-requires-python": file.requires_python,
        "data-upload-time": file.upload_time and file.upload_time.isoformat(),
        "data-yanked": file.is_yanked and "true",
        "data-core-metadata": file.has_metadata and "true",
    }
    written = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items() if value)
    return f"<a {written}>{escape(file.filename)}</a>"
