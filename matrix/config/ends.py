"""Reads a bisection's `--good` and `--bad`: axis values, or two freeze or lock files."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from matrix.cache.git import GIT_URL
from matrix.config.axes.listed import CORAL_IMAGES
from matrix.config.axes.values import find_label, terms
from matrix.config.flags import Raw, axis_key
from matrix.config.formats.read import PackageList, is_distribution, read_package_list
from matrix.config.job import Job, find_axis
from matrix.config.load import build, draft
from matrix.config.options import Options
from matrix.config.requirements import RequirementsReader
from matrix.errors import InputError

FORMS = "NAME==VALUE, NAME @ git+URL@REVISION, or a freeze or lock file"
EndValues = dict[str, tuple[str, str]]
"""Each name's value, and its repository if it has one."""


@dataclass(frozen=True)
class PinnedEnds:
    """A bisection's ends as typed values by axis. With no good end, the search goes outwards."""

    good: dict[str, str]
    bad: dict[str, str]


@dataclass(frozen=True)
class FileEnds:
    """A bisection's ends as two lists of packages."""

    good: PackageList
    bad: PackageList
    notes: tuple[str, ...] = ()
    """What had to be changed in them."""
    has_chosen_python: bool = False
    """Whether the user's own choice of Python takes the place of the lists'."""


def load_bisection(
    options: Options, good: Sequence[str], bad: Sequence[str]
) -> tuple[Job, PinnedEnds | FileEnds]:
    """The job of `matrix bisect`, and its two ends."""
    if not bad:
        raise InputError(f"--bad is required. Give {FORMS}.")
    if options.sample:
        raise InputError("--sample goes with `matrix run`: a bisection sweeps only its two ends.")
    if options.metric and not good:
        raise InputError("--metric needs --good as well: a number alone is neither good nor bad.")
    if any(_is_file(end) or not re.search("[=@]", end) for end in (*good, *bad)):
        return _load_file_ends(options, good, bad)
    sides = [_parse_side("--good", good), _parse_side("--bad", bad)]
    raw, file = draft(options, more_axes=tuple(name for side in sides for name in side))
    keys = {name: _provide_axis(raw, name, *end) for side in sides for name, end in side.items()}
    job = build(raw, file, options)
    names = {name: find_axis(key.partition("[")[0], job.axes) or key for name, key in keys.items()}
    given_good, given_bad = ({names[name]: end[0] for name, end in side.items()} for side in sides)
    # An axis that only one end names is held at that value for both.
    pins = PinnedEnds(given_bad | given_good if good else {}, given_good | given_bad)
    ends = {name: tuple(s[name] for s in (pins.good, pins.bad) if name in s) for name in job.axes}
    axes = {name: replace(axis, ends=ends[name]) for name, axis in job.axes.items()}
    return replace(job, axes=axes), pins


def _parse_side(flag: str, ends: Sequence[str]) -> EndValues:
    side: EndValues = {}
    for end in ends:
        found = _parse_commit(end) or _parse_pins(flag, end)
        for name in found:
            if find_axis(name, side):
                raise InputError(f'{flag}: "{name}" is given twice. Give each name one value.')
        side |= found
    return side


def _parse_commit(end: str) -> EndValues:
    source = re.fullmatch(r"\s*([^\s=@]+)\s*@\s*(git\+\S+)\s*", end)
    if not (source and (url := GIT_URL.fullmatch(source[2]))):
        return {}
    return {source[1]: (url["revision"] or "HEAD", url["url"] + (url["fragment"] or ""))}


def _parse_pins(flag: str, end: str) -> EndValues:
    found = {}
    for word in re.split(r"[\s,]+(?=\S+==)", end.strip()):
        if not (match := re.fullmatch(r"([^<>=!~]+)==?(.+)", word)):
            raise InputError(f'{flag} "{end}": write {FORMS}.')
        found[match[1].strip()] = (match[2].strip(), "")
    return found


def _provide_axis(raw: Raw, name: str, value: str, repository: str) -> str:
    """Give the job an axis for this end if it has none, and return its key."""
    axes = raw.setdefault("axes", {})
    key = axis_key(axes, name)
    if key not in axes and not repository:
        key = next((axis for axis in axes if _lists_pin(axes[axis], f"{name}=={value}")), key)
    table = axes.get(key)
    if repository:
        if isinstance(table, dict) and table.get("git", repository) != repository:
            raise InputError(f'"{name}": the two ends are in different repositories. Give one.')
        if not (isinstance(table, dict) and "git" in table):
            axes[key] = {"git": repository, "revisions": [value]}
    elif table is None:
        axes[key] = [value]
    elif canonicalize_name(key) in CORAL_IMAGES:
        # No index lists its versions, so the axis has only those that are named.
        listed = table.get("versions") if isinstance(table, dict) else table
        versions = list(map(str, listed)) if isinstance(listed, list) else terms(str(listed))
        if listed and (value == "latest" or not find_label(value, versions)):
            axes[key] = [*versions, value]
    return key


def _lists_pin(table: object, pin: str) -> bool:
    listed = table.get("requirements") if isinstance(table, dict) else None
    return isinstance(listed, list) and find_label(pin, listed) is not None


def _load_file_ends(
    options: Options, good: Sequence[str], bad: Sequence[str]
) -> tuple[Job, FileEnds]:
    for end in (*good, *bad):
        if not _is_file(end):
            raise InputError(f'"{end}" is no file. Give two files, or pins on both sides: {FORMS}.')
    if len(good) != 1 or len(bad) != 1:
        raise InputError("give one freeze file as --good and one as --bad.")
    reader = RequirementsReader()
    both = [read_package_list(name, reader) for name in (good[0], bad[0])]
    ends = FileEnds(both[0], both[1], tuple(dict.fromkeys(reader.notes)))
    reader.notes.clear()
    if _contents(both[0]) == _contents(both[1]):
        same = f"{good[0]} and {bad[0]} hold the same packages. There is nothing to search."
        raise InputError("\n".join([same, *_unsearched_differences(ends)]))
    job = build(*draft(options), options, reader)
    if job.axes or len(job.stages) > 1:
        raise InputError(
            "two freeze files go with a command after --, and with no --axis or --param."
        )
    python = job.python or ends.good.python or ends.bad.python
    return replace(job, python=python), replace(ends, has_chosen_python=bool(job.python))


def _contents(end: PackageList) -> tuple[set[object], ...]:
    return {*end.requirements}, {*end.constraints}, {*(end.conda.packages if end.conda else ())}


def _unsearched_differences(ends: FileEnds) -> Iterator[str]:
    """Where two files may differ though their requirements do not."""
    if ends.good.python != ends.bad.python:
        yield "Their Pythons differ. To search those: --good python==3.X --bad python==3.Y."
    yield from ends.notes


def _is_file(end: str) -> bool:
    """Whether an end is a file or a distribution's URL. A pipe counts: `<(git show v1:uv.lock)`."""
    is_url = "://" in end and is_distribution(end)
    return is_url or (os.access(end, os.F_OK) and not Path(end).is_dir())
