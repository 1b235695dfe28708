"""The flags that `run` and `bisect` share. Light to import, since `--help` needs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from matrix.log import log_to_stderr
from matrix.sandbox.kinds import SANDBOXES

DEFAULT_TIMEOUT = 1800.0
DEFAULT_MEMORY = 16 << 30
DEFAULT_DB = Path("results/matrix.db")
INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")


if TYPE_CHECKING:
    SandboxKind = str
else:
    SandboxKind = StrEnum("SandboxKind", ["auto", *SANDBOXES])
AUTO = SandboxKind("auto")


class Sample(StrEnum):
    """The values of `--sample`."""

    PAIRWISE = "pairwise"


class FailOn(StrEnum):
    """The values of `--fail-on`: which failures make the exit code non-zero."""

    ANY = "any"
    NEW = "new"


def _flag(panel: str | None, name: str, metavar: str | None, text: str, **more: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel=panel, **more)


WHAT, WHERE, STAGE, HOW = "What to vary", "Environments", "Stages", "The run"
Many = list[str] | None
DbOption = Annotated[Path, _flag(None, "--db", "PATH", "The results database.", envvar="MATRIX_DB")]
JsonFlag = Annotated[bool, _flag(None, "--json", None, "Print JSON, and all else on stderr.")]
VerboseFlag = Annotated[
    int,
    typer.Option(
        "--verbose",
        "-v",
        count=True,
        metavar="",
        show_default=False,
        callback=log_to_stderr,
        help="Say what is resolved, built, reused and run. -vv adds commands and tracebacks.",
    ),
]
IndexUrl = Annotated[
    str | None, _flag(WHERE, "--index-url", "URL", "Default: PyPI.", envvar=list(INDEX_VARIABLES))
]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `run` and `bisect`, each annotated with its flag."""

    axes: Annotated[
        Many,
        _flag(
            WHAT,
            "--axis",
            "NAME=VALUES",
            "A package, conda:NAME, python or date: 1.2,1.4 | >=1,<2 | latest:3 | all.",
        ),
    ] = None
    parameters: Annotated[Many, _flag(WHAT, "--param", "NAME=A,B", "A parameter axis.")] = None
    pre: Annotated[bool, _flag(WHAT, "--pre", None, "Count pre-releases and yanked ones.")] = False
    sample: Annotated[
        Sample | None, _flag(WHAT, "--sample", None, "Sweep only enough to cover every pair.")
    ] = None
    metric: Annotated[
        str | None, _flag(WHAT, "--metric", "NAME", "Search for a step in this metric.")
    ] = None

    further: Annotated[
        Many, _flag(WHERE, "--with", "REQUIREMENT", "A further requirement for every stage.")
    ] = None
    further_files: Annotated[Many, _flag(WHERE, "-r", "FILE", "A file of such requirements.")] = (
        None
    )
    groups: Annotated[
        Many, _flag(WHERE, "--group", "NAME", "A dependency group of ./pyproject.toml.")
    ] = None
    python: Annotated[
        str | None,
        _flag(WHERE, "--python", "VERSION|PATH", "Default: the newest that most releases support."),
    ] = None
    as_of: Annotated[
        str | None,
        _flag(WHERE, "--as-of", "DATE|now", "Resolve as of this date, not each release's own."),
    ] = None
    index_url: IndexUrl = None
    extra_index_urls: Annotated[
        Many, _flag(WHERE, "--extra-index-url", "URL", "An index that is asked first.")
    ] = None
    find_links: Annotated[
        Many, _flag(WHERE, "--find-links", "FOLDER|URL", "Wheels beside those of the indexes.")
    ] = None
    no_index: Annotated[bool, _flag(WHERE, "--no-index", None, "Use only --find-links.")] = False
    offline: Annotated[
        bool, _flag(WHERE, "--offline", None, "Use only what the cache holds.", envvar="UV_OFFLINE")
    ] = False
    bundle: Annotated[
        Path | None, _flag(WHERE, "--bundle", "FOLDER", "Use only what `matrix bundle` gathered.")
    ] = None
    channels: Annotated[
        Many, _flag(WHERE, "--channel", "NAME|URL|FOLDER", "For conda:NAME. Default: conda-forge.")
    ] = None

    settings: Annotated[
        Many, _flag(STAGE, "--set", "STAGE.OPTION=VALUE", "Change an option of a stage.")
    ] = None
    inputs: Annotated[
        str | None, _flag(STAGE, "--inputs", "NPZ", "Or a folder of batches. Default: seeded.")
    ] = None
    reference: Annotated[
        str | None, _flag(STAGE, "--reference", "NPZ", "Default: the source model's outputs.")
    ] = None
    rtol: Annotated[float | None, _flag(STAGE, "--rtol", "X", "Relative tolerance.", min=0)] = None
    atol: Annotated[float | None, _flag(STAGE, "--atol", "X", "Absolute tolerance.", min=0)] = None
    check: Annotated[
        Many,
        _flag(
            STAGE, "--check", "CONDITION", "Judge outputs by cosine>=0.999, or FILE.py:FUNCTION."
        ),
    ] = None
    env: Annotated[Many, _flag(STAGE, "--env", "NAME=VALUE", "Set a variable.")] = None
    files: Annotated[
        Many, _flag(STAGE, "--file", "GLOB", "What the command may read. Default: this folder.")
    ] = None
    network: Annotated[bool, _flag(STAGE, "--network", None, "Allow the network.")] = False
    gpu: Annotated[float | None, _flag(STAGE, "--gpu", "N", "GPUs for the command.")] = None
    device: Annotated[
        str | None, _flag(STAGE, "--device", "MODEL", "Of those GPUs, such as A100 or {axis}.")
    ] = None
    image: Annotated[
        str | None, _flag(STAGE, "--image", "NAME", "A base such as compilers, or your own image.")
    ] = None
    fail_if_log: Annotated[
        str | None, _flag(STAGE, "--fail-if-log", "REGEX", "Output that matches is a failure.")
    ] = None
    timeout: Annotated[
        float | None,
        _flag(STAGE, "--timeout", "SECONDS", f"For each attempt. Default: {DEFAULT_TIMEOUT:.0f}."),
    ] = None
    memory: Annotated[
        str | None,
        _flag(
            STAGE,
            "--memory",
            "SIZE",
            f"Reserved for each attempt. Default: a limit of {DEFAULT_MEMORY >> 30}GB.",
        ),
    ] = None

    sandbox: Annotated[
        SandboxKind, _flag(HOW, "--sandbox", None, "auto is Docker where an engine answers.")
    ] = AUTO
    address: Annotated[
        str | None, _flag(HOW, "--address", "HOST:PORT", "A Ray cluster. Default: this machine.")
    ] = None
    dry_run: Annotated[bool, _flag(HOW, "--dry-run", None, "Print the plan only.")] = False
    rerun: Annotated[bool, _flag(HOW, "--rerun", None, "Run again what is stored.")] = False
    db: DbOption = DEFAULT_DB
    json: JsonFlag = False
    verbose: VerboseFlag = 0

    job: str | None = None
    command: Sequence[str] = ()
    ends: Sequence[str] = ()
    """A bisection's `--good` and `--bad`, as they were typed."""
