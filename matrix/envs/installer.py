"""What a node works with: its cache, its sandbox and the indexes."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from matrix.cache.directory import Cache
from matrix.envs.index_settings import IndexSettings
from matrix.envs.uv import Uv
from matrix.host import redact
from matrix.sandbox.launch import Sandbox

if TYPE_CHECKING:
    from matrix.envs.pages import IndexPages


@dataclass(frozen=True)
class Installer:
    """The cache, sandbox and indexes with which a node installs environments and runs stages."""

    cache: Cache
    sandbox: Sandbox
    indexes: IndexSettings

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle it without `pages`, which another process reads for itself."""
        return Installer, (self.cache, self.sandbox, self.indexes)

    @property
    def platform(self) -> list[str]:
        """uv's flags for wheels that suit the image's C library, which may be older than ours."""
        return ["--python-platform=x86_64-manylinux_2_36"] if self.sandbox.is_container else []

    @cached_property
    def pages(self) -> "IndexPages":
        """What the indexes list, as the rest of this run sees it."""
        from matrix.envs.pages import pages_of

        return pages_of(self.indexes)

    def identify(self, image: str) -> str:
        """What stands for an image in a key. Offline, the engine gets it from the bundle first."""
        if self.indexes.offline and self.sandbox.is_container:
            from matrix.envs.stored_images import restore_image

            restore_image(self.indexes, image)
        return self.sandbox.identify(image)

    def reachable(self, url: str) -> str:
        """A requirement's URL as uv can read it: offline, that of the stored file."""
        is_copied = self.indexes.offline and url.startswith("http")
        if not (is_copied and (path := self.pages.client.copy.file_at(url))):
            if is_copied:
                raise self.indexes.lacks(redact(url).partition("?")[0])
            return url
        return path.as_uri()

    @property
    def uv(self) -> Uv:
        """What calls uv with these."""
        return Uv(self.cache, self.sandbox, self.indexes, self.pages)
