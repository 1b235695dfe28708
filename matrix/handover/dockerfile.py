"""A repro's Dockerfile: the system of its stages, and a Python to run its script."""

import json
import re
from collections.abc import Iterable, Sequence

from matrix import host
from matrix.sandbox.images import BASES, DEBIAN, is_ours

PYTHON = """\
RUN apt-get update \\
 && apt-get install -y --no-install-recommends python3 python3-venv \\
 && rm -rf /var/lib/apt/lists/*
ENV PIP_CERT=/etc/ssl/certs/ca-certificates.crt
"""


def dockerfile(images: Iterable[str], arguments: Sequence[str]) -> str:
    """`arguments` are for the script. A user's own image is the base, and must have Python."""
    wanted = sorted(set(images))
    own = [image for image in wanted if not is_ours(image)]
    layers = dict.fromkeys(layer for image in wanted if is_ours(image) for layer in _layers(image))
    command = json.dumps(["python3", "repro.py", *arguments])
    return "".join(
        [
            f"ARG BASE={own[0] if own else f'debian:{DEBIAN}-slim'}\nFROM $BASE\n",
            *([] if own else [*layers, PYTHON]),
            f"COPY . /repro\nWORKDIR /repro\nENTRYPOINT []\nCMD {command}\n",
        ]
    )


def is_fixed(image: str) -> bool:
    """Whether it is one particular system, and not a base that others can be added to."""
    return image not in BASES


def _layers(image: str) -> list[str]:
    """The instructions of a base image's recipe, after those of the bases under it."""
    name, _, version = image.partition(":")
    recipe = (host.shipped("images") / name / "Dockerfile").read_text()
    own = re.split(r"(?m)^FROM .*\n", recipe)[-1]
    if version:
        own = re.sub(r"(?m)(?<=^ARG VERSION=).*", version, own)
    parent = BASES[name]
    return [*(_layers(parent) if parent else []), own]
