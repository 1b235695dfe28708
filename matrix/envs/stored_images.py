"""Docker's images in a bundle. Each file of `docker save` is stored by content, so a layer once."""

import json
import tarfile
import tempfile
from functools import partial

from matrix.digest import digest
from matrix.envs.index_copy import IndexCopy, copy_for
from matrix.envs.index_settings import IndexSettings
from matrix.sandbox import docker
from matrix.sandbox.images import tag

PART = "image-part"


def has_image(bundle: IndexCopy, image: str) -> bool:
    """Whether the bundle has the whole of the very image that the engine has."""
    stored = bundle.json(_entry(image))
    return _is_whole(bundle, stored) and stored["layers"] == docker.image_layers(image)


def keep_image(bundle: IndexCopy, image: str) -> None:
    """Put the engine's image into the bundle."""
    files, links = {}, {}
    with tempfile.TemporaryFile(dir=bundle.folder) as saved:
        docker.save_image(image, saved)
        saved.seek(0)
        with tarfile.open(fileobj=saved) as archive:
            for member in archive:
                if member.issym():
                    links[member.name] = member.linkname
                elif content := archive.extractfile(member):
                    chunks = iter(partial(content.read, docker.CHUNK), b"")
                    files[member.name] = bundle.keep_file(PART, chunks)
    stored = {"image": tag(image), "layers": docker.image_layers(image)}
    bundle.write(_entry(image), json.dumps(stored | {"files": files, "links": links}).encode())


def restore_image(indexes: IndexSettings, image: str) -> None:
    """Give the engine an image that it lacks from the bundle, since building it needs a network."""
    if docker.image_layers(image):
        return
    bundle = copy_for(indexes)
    if not _is_whole(bundle, stored := bundle.json(_entry(image))):
        raise indexes.lacks(f"the image {image}")
    with tempfile.TemporaryFile() as saved:
        with tarfile.open(fileobj=saved, mode="w", dereference=True) as archive:
            for name, sha256 in stored["files"].items():
                archive.add(str(bundle.file(PART, sha256)), name)
            for name, target in stored["links"].items():
                link = tarfile.TarInfo(name)
                link.type, link.linkname = tarfile.SYMTYPE, target
                archive.addfile(link)
        saved.seek(0)
        docker.load_image(saved)


def _is_whole(bundle: IndexCopy, stored: dict[str, dict[str, str]] | None) -> bool:
    return stored is not None and all(bundle.file(PART, h) for h in stored["files"].values())


def _entry(image: str) -> str:
    return f"images/{digest(tag(image))}.json"
