"""Recipes, which say what an environment should hold, and the locks that they resolve to."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from packaging.requirements import Requirement

from matrix.digest import digest
from matrix.envs.conda_specs import is_conda, pypi_name, without_build
from matrix.formatting import clip

Versions = tuple[tuple[str, str], ...]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What an environment is asked to hold, before anything is resolved."""

    python: str
    requirements: tuple[str, ...]
    image: str
    """Where a package that has no wheel is built."""
    as_of: str | None
    """`now`, a UTC time, or None for the layered rule."""
    exact: bool = False
    """Install the pins even where they conflict, as `pip freeze` found them."""
    keep: Versions = ()
    """Versions to stay at, where the requirements allow it."""
    otherwise: Versions = ()
    """Versions for the packages that cannot stay."""
    without: tuple[str, ...] = ()
    cuda: bool = False
    """Add NVIDIA's wheels of the CUDA libraries that the tools were built for."""
    constraints: tuple[str, ...] = ()
    """Limits on the versions of packages, which add none to the environment."""
    yanked: bool = False
    """Take releases that have been yanked since, as an install before the yank did."""
    cuda_driver: str = ""
    """For conda's packages, the newest CUDA that the node's driver supports."""
    provided: Versions = ()
    """The distributions that conda has installed already, each with its metadata."""
    not_before: str = ""
    """The date of conda's pins, which counts in the layered rule as that of one more pin."""

    @property
    def has_conda(self) -> bool:
        """Whether it asks for any conda package."""
        return any(map(is_conda, self.requirements))

    def __str__(self) -> str:
        wanted = clip(" ".join(self.requirements), 200) or "no packages"
        return f"{wanted} on Python {self.python}" + f" as of {self.as_of}" * bool(self.as_of)

    @property
    def parts(self) -> tuple[object, ...]:
        """The fields that key its stored lock, in a fixed order. A new field goes at the end."""
        of_conda = (self.cuda_driver, self.provided, self.not_before)
        return (
            *(self.python, self.requirements, self.image, self.as_of, self.exact, self.keep),
            *(self.otherwise, self.without, self.cuda, self.constraints, self.yanked),
            *(of_conda if any(of_conda) else ()),
        )


@dataclass(frozen=True, kw_only=True)
class Lock:
    """A resolved environment: one build of Python, and the exact files of all its packages."""

    python: str
    """As it was asked for: a version or a path."""
    interpreter: str
    packages: dict[str, str]
    """Each package's version, or its URL if it comes from no index, or conda's `VERSION=BUILD`."""
    origins: list[str]
    """The indexes, and the digests of the local files among the packages."""
    from_source: list[str]
    as_of: str
    hashes: dict[str, dict[str, str]] | None = None
    """For each package that is downloaded, its file's name and SHA-256. Formats 1 to 3 had none."""
    known_as: str = ""
    """The digest under which a database from before hashes has attempts with these very files."""
    urls: dict[str, str] = field(default_factory=dict)
    """Where the file of each conda package was found. No digest covers this."""

    @property
    def has_conda(self) -> bool:
        """Whether it has any conda package."""
        return bool(self.urls)

    @property
    def pypi_packages(self) -> dict[str, str]:
        """The packages that are not conda's."""
        return {name: version for name, version in self.packages.items() if not is_conda(name)}

    def version_of(self, name: str) -> str | None:
        """The version of the package that PyPI calls so, whether it is PyPI's build or conda's."""
        built = (without_build(self.packages[n]) for n in self.urls if pypi_name(n) == name)
        return self.packages.get(name) or next(built, None)

    @cached_property
    def digest(self) -> str:
        """Its name in keys and in the database."""
        return self.known_as or self.content_digest

    @cached_property
    def content_digest(self) -> str:
        """A digest of its contents alone, equal for two dates or mirrors with the same files."""
        if self.hashes is None:
            return self.address_digest
        return digest(self.interpreter, self.packages, self.hashes)

    @property
    def address_digest(self) -> str:
        """Its digest before locks had hashes, when the indexes' addresses stood in for them."""
        return digest(self.interpreter, self.packages, self.origins)

    def dumps(self) -> str:
        """The JSON in which it is stored."""
        return json.dumps(
            {
                "python": self.python,
                "interpreter": self.interpreter,
                "packages": self.packages,
                "origins": self.origins,
                "from_source": self.from_source,
                "as_of": self.as_of,
                "hashes": self.hashes,
                "known_as": self.known_as,
                **({"urls": self.urls} if self.urls else {}),
            }
        )

    @classmethod
    def loads(cls, text: str) -> Self:
        """Read what `dumps` wrote, in this release or an earlier one."""
        stored = json.loads(text)
        return cls(
            python=stored["python"],
            interpreter=stored["interpreter"],
            packages=stored["packages"],
            origins=stored["origins"],
            from_source=stored["from_source"],
            as_of=stored["as_of"],
            hashes=stored.get("hashes"),
            known_as=stored.get("known_as", ""),
            urls=stored.get("urls", {}),
        )


def is_url(version: str) -> bool:
    """Whether a lock's version of a package is a URL."""
    return ":" in version


def pin(package: str, version: str) -> str:
    """The requirement for exactly this version or URL."""
    return f"{package} @ {version}" if is_url(version) else f"{package}=={version}"


def pinned_version(requirement: Requirement) -> str | None:
    """The one version that a requirement names with `==`, if it does."""
    exact = (s.version for s in requirement.specifier if s.operator == "==")
    return next((version for version in exact if "*" not in version), None)


def full_version(python: str) -> str:
    """A Python version with its patch. A bare minor stands for a late one, as conda-forge gives."""
    return python if python.count(".") > 1 else f"{python}.99"


def applies(requirement: Requirement, python: str) -> bool:
    """Whether the requirement's marker holds on this machine under this version of Python."""
    minor = ".".join(python.split(".")[:2])
    facts = {"python_version": minor, "python_full_version": full_version(python)}
    return requirement.marker is None or requirement.marker.evaluate(facts)
