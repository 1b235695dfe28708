"""Carries an image from one engine to another, since two builds of one recipe can differ."""

from typing import IO

from docker.errors import ImageNotFound

from matrix.errors import InfrastructureError
from matrix.sandbox.docker import engine
from matrix.sandbox.images import tag

CHUNK = 1 << 20


def layers(image: str) -> list[str]:
    """Unlike its id, these and its time of making are the same under every kind of image store."""
    with engine() as client:
        try:
            about = client.images.get(tag(image)).attrs
        except ImageNotFound:
            return []
    return [*about["RootFS"]["Layers"], about.get("Created", "")]


def save(image: str, stream: IO[bytes]) -> None:
    with engine() as client:
        stream.writelines(client.api.get_image(tag(image), CHUNK))


def load(stream: IO[bytes]) -> None:
    with engine() as client:
        for step in client.api.load_image(iter(lambda: stream.read(CHUNK), b"")):  # type: ignore[no-untyped-call]
            if "error" in step:
                raise InfrastructureError(f"the engine refused an image: {step['error']}")
