"""What `--offline`, `--no-index` and `--bundle` make of a job's index settings."""

import json
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import get_args

from matrix.config.options import Options
from matrix.envs.index_settings import IndexSettings, uv_is_set_to, without_token
from matrix.errors import InputError

MARK = "bundle.json"
FORMAT = 1
NOT_FOR_A_BUNDLE = ("offline", "bundle", "address", "rerun", "db", "json", "verbose", "dry_run")
"""The flags that have no part in what a bundle needs."""


def with_network_flags(indexes: IndexSettings, options: Options, no_index: bool) -> IndexSettings:
    """The settings with what the flags, uv's settings and a requirements file rule out."""
    offline = options.offline or options.bundle is not None or uv_is_set_to("offline")
    return replace(
        indexes,
        no_index=options.no_index or no_index or uv_is_set_to("no-index"),
        offline=offline,
        bundle="" if options.bundle is None else str(checked_bundle(options.bundle)),
        arguments=() if options.bundle is None else _arguments(options),
    )


def checked_bundle(folder: Path) -> Path:
    """The absolute path of a bundle that this release can read."""
    found = None
    with suppress(OSError, ValueError, LookupError, TypeError):
        found = json.loads((folder.expanduser() / MARK).read_bytes())["format"]
    if found is None:
        raise InputError(
            f"{folder} is no bundle: it has no {MARK} that can be read. "
            "Give the whole folder that `matrix bundle --output` made."
        )
    if found != FORMAT:
        raise InputError(f"the bundle {folder} is from a newer matrix. Use that release here too.")
    return folder.expanduser().resolve()


def _arguments(options: Options) -> tuple[str, ...]:
    """The run's arguments as `matrix bundle` takes them, less `--env`, which may hold secrets."""
    words = [*filter(None, [options.job]), *options.ends]
    for field in fields(Options):
        value, declared = getattr(options, field.name), get_args(field.type)[1:]
        if field.name in ("job", "command", "ends", "env", *NOT_FOR_A_BUNDLE):
            continue
        for one in [] if value == field.default else value if type(value) is list else [value]:
            flag = declared[0].default  # In an annotation, Typer takes this for the flag's name.
            words += [flag] if one is True else [flag, str(one)]
    command = ["--", *options.command] if options.command else []
    return tuple(map(without_token, [*words, *command]))
