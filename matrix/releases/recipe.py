"""What an environment is asked to hold, before anything is resolved."""

from dataclasses import dataclass

Versions = tuple[tuple[str, str], ...]


@dataclass(frozen=True, kw_only=True)
class Recipe:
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

    @property
    def parts(self) -> tuple[object, ...]:
        """What names its stored lock, in an order that must stay. A new field goes at the end."""
        return (
            *(self.python, self.requirements, self.image, self.as_of, self.exact, self.keep),
            *(self.otherwise, self.without, self.cuda, self.constraints, self.yanked),
        )
