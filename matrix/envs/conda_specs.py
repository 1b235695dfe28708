"""conda packages as they are written in requirements and locks: `conda:NAME==VERSION=BUILD`."""

import re
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Self

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

if TYPE_CHECKING:
    from rattler import MatchSpec

PREFIX = "conda:"
CONDA_PYTHON = f"{PREFIX}python"
PYPI_NAMES = {
    "pytorch": "torch",
    "pytorch-cpu": "torch",
    "pytorch-gpu": "torch",
    "opencv": "opencv-python",
    "py-opencv": "opencv-python",
    "py-xgboost": "xgboost",
    "msgpack-python": "msgpack",
    "brotli-python": "brotli",
    "pyqt": "pyqt5",
    "pytables": "tables",
    **{f"python-{name}": name for name in ("flatbuffers", "graphviz", "tzdata", "xxhash")},
    **{f"{name}-base": name for name in ("numpy", "matplotlib", "seaborn", "tensorflow")},
}
"""PyPI's name for each package that conda calls otherwise."""
NO_VARIANT = re.compile(r"(np\d+)?(py\d*)?(h[0-9a-f]+)?|cp\d+\w?|\d+|(linux|osx|win)(arm)?\d+")
"""The parts of a build string that name a hash, a Python, a build number or a platform."""


@dataclass(frozen=True)
class CondaSpec:
    """A requirement on a conda package. An empty version or build allows any."""

    name: str
    version: str = ""
    """In conda's words, such as `==1.26.4`, `1.26.*` or `>=1,<2`."""
    build: str = ""

    @classmethod
    @cache
    def parse(cls, text: str) -> Self:
        """Read any of conda's spellings, with or without `conda:`. Raises `ValueError`."""
        from rattler import MatchSpec
        from rattler.exceptions import InvalidMatchSpecError

        try:
            spec = MatchSpec(text.strip().removeprefix(PREFIX))
        except InvalidMatchSpecError as error:
            raise ValueError(str(error)) from None
        if spec.build_number or spec.md5 or spec.sha256 or spec.extras or spec.condition:
            raise ValueError("only a name, a version and a build are applied")
        version, build = (str(part or "") for part in (spec.version, spec.build))
        return cls(spec.name.normalized or "", version * (version != "*"), build * (build != "*"))

    def __str__(self) -> str:
        # Before a build, conda reads `==1.2.*` as `==1.2`.
        is_simple = re.fullmatch(r"==[^,|]*" if self.build else r"(==)?\w[^,|]*", self.version)
        version = f"=={self.version.removeprefix('==')}" if is_simple else self.version
        version = f" {version}" if version[:1].isalnum() else version
        if not self.build:
            return self.package + version
        return (
            f"{self.package}{version or '=*'}{'=' if is_simple or not version else ' '}{self.build}"
        )

    @property
    def package(self) -> str:
        """Its name in locks and findings."""
        return PREFIX + self.name

    @property
    def pinned(self) -> str | None:
        """The one release that it names, if it does. `=1.26.4` is one, and `=1.26` a series."""
        found = re.fullmatch(r"==([^,|*]+)|(\w+\.\w+\.[\w.]+)\.\*", self.version)
        return found and (found[1] or found[2])

    @property
    def minor(self) -> str | None:
        """The first two numbers of the releases that it allows, if all have the same."""
        found = re.fullmatch(r"(?:==)?(\d+\.\d+)[^,|]*", self.version)
        return found and found[1]

    @property
    def match_spec(self) -> "MatchSpec":
        """It as py-rattler takes it."""
        return _match_spec(f"{self.name} {self.version or '*'} {self.build}".strip())


@cache
def _match_spec(text: str) -> "MatchSpec":
    from rattler import MatchSpec

    return MatchSpec(text)


def is_conda(text: str) -> bool:
    """Whether a requirement, or a package's name in a lock, is conda's."""
    return text.startswith(PREFIX)


def package_of(line: str) -> str:
    """The name that a requirement's package has in a lock."""
    return CondaSpec.parse(line).package if is_conda(line) else Requirement(line).name


def pypi_name(package: str) -> str:
    """What PyPI would call a package of a lock."""
    name = canonicalize_name(package.removeprefix(PREFIX))
    return PYPI_NAMES.get(name, name) if is_conda(package) else name


def without_build(value: str) -> str:
    """The version in a conda package's `VERSION=BUILD`."""
    return value.partition("=")[0]


def variant(build: str) -> frozenset[str]:
    """The words of a build string that tell how it was configured, such as `mkl` or `cpu`."""
    words = (re.sub(r"(py\d+)?h[0-9a-f]{7}$", "", word) for word in build.split("_"))
    return frozenset(word for word in words if word and not NO_VARIANT.fullmatch(word))


def as_compared(package: str, *values: str | None) -> tuple[str | None, ...]:
    """A package's values in two locks, with the builds only where the versions do not tell."""
    if not is_conda(package):
        return values
    versions = [value and without_build(value) for value in values]
    variants = {variant(value.partition("=")[2]) for value in values if value}
    return values if len(set(versions)) == 1 or len(variants) > 1 else tuple(versions)
