"""Where NVIDIA's wheels put their libraries in an environment."""

from pathlib import Path


def library_path(environment: Path) -> list[Path]:
    """The folders that the dynamic loader must search: it does not look in site-packages."""
    return sorted(environment.glob("lib/python*/site-packages/nvidia/*/lib"))
