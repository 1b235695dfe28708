"""The base images of `images/`. Each is tagged by its recipe: a new recipe is a new image."""

import logging
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from matrix import host
from matrix.digest import digest
from matrix.errors import InfrastructureError, Unplaceable

if TYPE_CHECKING:
    from docker import DockerClient

logger = logging.getLogger(__name__)
BASES = {
    "cpu": None,
    "compilers": "cpu",
    "vulkan": "cpu",
    "cuda": "compilers",
    "libedgetpu": "cpu",
    "edgetpu": "libedgetpu",
}
"""Each base and the one that it is built on."""
CORAL = ("edgetpu", "libedgetpu")
"""These come from Google's repository, so only on request, and may take a `:VERSION`."""
DEBIAN = "bookworm"


def is_ours(image: str) -> bool:
    """Whether matrix has a recipe for this image."""
    return image in BASES or image.partition(":")[0] in CORAL


@cache
def tag(image: str) -> str:
    """The image's name in the engine. For one of ours, that holds a digest of its recipe."""
    if not is_ours(image):
        return image
    name = image.partition(":")[0]
    parent = BASES[name]
    recipe = (host.shipped("images") / name / "Dockerfile").read_text()
    return f"matrix-{name}:{digest(image, recipe, tag(parent) if parent else DEBIAN)[:12]}"


def identify(client: "DockerClient", image: str) -> str:
    """What stands for an image in a key: its tag, or its id if no recipe fixes its contents."""
    if is_ours(image) and not image.startswith(CORAL):
        return tag(image)
    if found := _find(client, tag(image)):
        return found
    # Neither is fetched unasked: one adds Google's repository, the other could be anything.
    remedy = f"`matrix images build {image}`" if is_ours(image) else "`docker pull` or `build`"
    raise Unplaceable(f"the engine has no image {image}. Get it with {remedy}.")


def provide(client: "DockerClient", image: str) -> None:
    """Build an image of ours, and those that it is built on, unless the engine has it."""
    if not is_ours(image) or _find(client, tag(image)):
        return
    name, _, version = image.partition(":")
    if parent := BASES[name]:
        provide(client, parent)
    logger.info("building the image %s", tag(image))
    arguments = {"BASE": tag(parent) if parent else _debian(client)}
    steps = client.api.build(
        path=str(host.shipped("images") / name),
        tag=tag(image),
        buildargs=arguments | ({"VERSION": version} if version else {}),
        network_mode="host",
        forcerm=True,
        decode=True,
    )
    output = list(steps)
    if error := next((step["error"] for step in output if "error" in step), None):
        said = "".join(step.get("stream", "") for step in output)[-1500:]
        raise InfrastructureError(f"cannot build the image {image}: {error}\n{said}")


def _debian(client: "DockerClient") -> str:
    """A Debian root: made from its packages where mmdebstrap is, else one for the build to pull."""
    made = f"matrix-debian:{DEBIAN}"
    if _find(client, made):
        return made
    if not shutil.which("mmdebstrap"):
        return f"debian:{DEBIAN}-slim"
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "root.tar")
        done = host.call(["mmdebstrap", "--variant=apt", DEBIAN, archive])
        if done.returncode:
            raise InfrastructureError(f"mmdebstrap failed: {done.stderr[-1500:]}")
        client.api.import_image_from_file(str(archive), *made.split(":"))
    return made


def _find(client: "DockerClient", image: str) -> str | None:
    from docker.errors import ImageNotFound

    try:
        return client.images.get(image).id
    except ImageNotFound:
        return None
