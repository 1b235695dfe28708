"""`--good` and `--bad`: axis values, or two `pip freeze` files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from matrix.cache.git import GIT_URL
from matrix.errors import InputError
from matrix.spec import requirements
from matrix.spec.flags import Raw
from matrix.spec.job import Job, find_axis
from matrix.spec.load import build, draft, load
from matrix.spec.options import Options

FORMS = "NAME==VALUE, NAME @ git+URL@REVISION, or a file from `pip freeze`"


@dataclass(frozen=True)
class Pins:
    """Values by axis, as they were typed. With no good end, the search goes outwards."""

    good: dict[str, str]
    bad: dict[str, str]


@dataclass(frozen=True)
class Freeze:
    name: str
    requirements: tuple[str, ...]


@dataclass(frozen=True)
class Freezes:
    good: Freeze
    bad: Freeze


def load_bisection(
    options: Options, good: Sequence[str], bad: Sequence[str]
) -> tuple[Job, Pins | Freezes]:
    if not bad:
        raise InputError(f"--bad is required. Give {FORMS}.")
    if options.metric and not good:
        raise InputError("--metric needs --good as well: a number alone is neither good nor bad.")
    if any(Path(end).is_file() or not re.search("[=@]", end) for end in (*good, *bad)):
        return _freezes(options, good, bad)
    sides = [_side("--good", good), _side("--bad", bad)]
    raw, file = draft(options, more_axes=tuple(name for side in sides for name in side))
    keys = {name: _axis_key(raw, name, *end) for side in sides for name, end in side.items()}
    job = build(raw, file, options)
    names = {name: find_axis(key.partition("[")[0], job.axes) or key for name, key in keys.items()}
    given_good, given_bad = ({names[name]: end[0] for name, end in side.items()} for side in sides)
    # An axis that only one end names is held at that value for both.
    pins = Pins(given_bad | given_good if good else {}, given_good | given_bad)
    axes = {
        name: replace(
            axis, ends=tuple(side[name] for side in (pins.good, pins.bad) if name in side)
        )
        for name, axis in job.axes.items()
    }
    return replace(job, axes=axes), pins


def _side(flag: str, ends: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Each name's value, and its repository if it has one."""
    side: dict[str, tuple[str, str]] = {}
    for end in ends:
        source = re.fullmatch(r"\s*([^\s=@]+)\s*@\s*(git\+\S+)\s*", end)
        if source and (url := GIT_URL.fullmatch(source[2])):
            found = {source[1]: (url["revision"] or "HEAD", url["url"] + (url["fragment"] or ""))}
        elif pins := [
            re.fullmatch(r"([^<>=!~]+)==?(.+)", w)
            for w in re.split(r"[\s,]+(?=\S+==)", end.strip())
        ]:
            if not all(pins):
                raise InputError(f'{flag} "{end}": write {FORMS}.')
            found = {match[1].strip(): (match[2].strip(), "") for match in pins if match}
        for name in found:
            if find_axis(name, side):
                raise InputError(f'{flag}: "{name}" is given twice. Give each name one value.')
        side |= found
    return side


def _axis_key(raw: Raw, name: str, value: str, repository: str) -> str:
    """The job's axis of this name or on this package; failing that, a new one."""
    axes = raw.setdefault("axes", {})
    packages = {t["package"]: n for n, t in axes.items() if isinstance(t, dict) and "package" in t}
    key: str = find_axis(name, axes) or packages.get(find_axis(name, packages)) or name
    table = axes.get(key)
    if repository:
        if isinstance(table, dict) and table.get("git", repository) != repository:
            raise InputError(f'"{name}": the two ends are in different repositories. Give one.')
        axes[key] = {"git": repository, "revisions": [value]}
    elif table is None:
        axes[key] = [value]
    return key


def _freezes(options: Options, good: Sequence[str], bad: Sequence[str]) -> tuple[Job, Freezes]:
    for end in (*good, *bad):
        if not Path(end).is_file():
            raise InputError(f'"{end}" is no file. Give two files, or pins on both sides: {FORMS}.')
    if len(good) != 1 or len(bad) != 1:
        raise InputError("give one freeze file as --good and one as --bad.")
    job = load(options)
    if job.axes or len(job.stages) > 1:
        raise InputError(
            "two freeze files go with a command after --, and with no --axis or --param."
        )
    ends = Freezes(*(Freeze(end, tuple(requirements.read(Path(end)))) for end in (good[0], bad[0])))
    if set(ends.good.requirements) == set(ends.bad.requirements):
        raise InputError(
            f"{good[0]} and {bad[0]} hold the same packages. There is nothing to search."
        )
    return job, ends
