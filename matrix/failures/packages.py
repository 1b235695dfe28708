"""Guesses which packages a failure names. This orders a search: a wrong guess costs one probe."""

import re
from collections.abc import Iterable

IMPORT_NAMES = {
    "scikit-learn": "sklearn",
    "scikit-image": "skimage",
    "pillow": "pil",
    "opencv": "cv2",
    "pyyaml": "yaml",
    "pytorch": "torch",
    "beautifulsoup4": "bs4",
    "setuptools": "pkg-resources",
}
AFFIXES = re.compile(r"^(conda:)?(python-|apache-)?|(-(cpu|gpu|python|headless|nightly|weekly))+$")
INSTALLED_FILE = re.compile(r"(?:site|dist)-packages/(?:google/)?(\w+)")


def named_packages(message: str, log: str, packages: Iterable[str]) -> list[str]:
    """Those of the packages that the error names, and then those of its frames, innermost first."""
    frames = INSTALLED_FILE.findall(log)
    words = [*re.findall(r"[A-Za-z]\w+", message), *reversed(frames)]
    by_import: dict[str, list[str]] = {}
    for package in packages:
        stem = AFFIXES.sub("", package)
        by_import.setdefault(IMPORT_NAMES.get(stem, stem), []).append(package)
    named = (by_import.get(word.lower().replace("_", "-"), ()) for word in words)
    return [
        package
        for package in dict.fromkeys(p for some in named for p in some)
        if package != "python"
    ]
