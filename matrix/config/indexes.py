"""Where a job's packages come from: its `[[indexes]]`, the flags, and requirements files."""

import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.utils import canonicalize_name

from matrix import host
from matrix.config.options import Options
from matrix.config.requirements import RequirementsReader, expand_variables, parse, path_from
from matrix.config.schema import IndexTable, JobTable
from matrix.envs.channels import SUBDIRS, archives_in
from matrix.envs.index_settings import (
    NO_DEFAULTS,
    CondaChannel,
    IndexEntry,
    IndexSettings,
    Token,
    configured_indexes,
    without_token,
)
from matrix.errors import InputError


def indexes(
    job: JobTable, options: Options, reader: RequirementsReader, folder: Path, place: str
) -> IndexSettings:
    """The job's indexes. Its own and the flags' win over those of read files, uv and pip."""
    entries = [_index_entry(table, f"{place}, [[indexes]]") for table in job.indexes]
    for name, count in Counter(p for entry in entries for p in entry.packages).items():
        if count > 1:
            raise InputError(f'{place}, [[indexes]]: two of them have "{name}". Keep it in one.')
    configured, others = configured_indexes()
    default = options.index_url or reader.index_url or configured or IndexSettings.default
    extra = dict.fromkeys([*(options.extra_index_urls or ()), *reader.extra_index_urls, *others])
    if not (entries or options.index_url or options.extra_index_urls):
        entries = [IndexEntry(url, tuple(sorted(names))) for url, names in reader.origins.items()]
    links = dict.fromkeys(map(_link, [*(options.find_links or ()), *reader.find_links]))
    channels = [
        *(_channel(given, Path.cwd(), "--channel") for given in options.channels or ()),
        *(_channel(given, folder, f"{place}, channels") for given in job.channels),
    ]
    return IndexSettings(
        _url(default),
        tuple(map(_url, extra)),
        tuple(links),
        tuple(entries),
        tuple(dict.fromkeys(channels)),
    )


def _channel(given: str, start: Path, place: str) -> CondaChannel:
    """The channel of a name on anaconda.org, a URL or a folder."""
    text, shown = expand_variables(given.strip()), without_token(given)
    if unset := re.search(r"\$\{(\w+)\}", text):
        raise InputError(f'{place}: "{shown}" needs the variable {unset[1]}, which is not set.')
    if re.fullmatch(r"https?://[^\s/]+(/\S*)?", text):
        return CondaChannel.at(text, template=given.strip() if text != given.strip() else "")
    path = path_from(start, unquote(text[7:]) if text.startswith("file://") else text)
    has_index = any(os.path.isfile(path / subdir / "repodata.json") for subdir in SUBDIRS)  # noqa: PTH113
    if text and (has_index or (os.path.isdir(path) and any(archives_in(path)))):  # noqa: PTH112
        return CondaChannel(str(path.resolve()))
    if text == NO_DEFAULTS:
        return CondaChannel(text)
    if text == "defaults":
        return CondaChannel("https://repo.anaconda.com/pkgs/main")
    if re.fullmatch(r"\w[\w.-]*(/label/[\w.-]+)?", text):
        return CondaChannel(f"https://conda.anaconda.org/{text}")
    raise InputError(
        f'{place}: "{shown}" is no name of a channel, no http(s) URL, and no folder '
        "with packages in linux-64 or noarch."
    )


def _index_entry(table: IndexTable, place: str) -> IndexEntry:
    url = urlsplit(_url(table.url, f"{place}: "))
    token = unquote(url.password or "")
    if table.token_env and not (token := host.VARIABLES.get(table.token_env, "").strip()):
        raise InputError(
            f"{place}: the variable {table.token_env} is not set. "
            f"Set it to the token of {host.redact(table.url)}, or to USER:PASSWORD."
        )
    if url.username:
        token = f"{unquote(url.username)}:{token}"
    return IndexEntry(
        url=host.redact(table.url),
        packages=tuple(sorted({canonicalize_name(parse(p, place).name) for p in table.packages})),
        dates_from=table.dates_from and _url(table.dates_from, f"{place}, dates_from: "),
        token_env=table.token_env,
        token=Token(token),
    )


def _url(url: str, place: str = "") -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and url.split() == [url]:
            return url
    raise InputError(
        f'{place}the index "{host.redact(url)}" is no http(s) URL. For a folder, use --find-links.'
    )


def _link(given: str) -> str:
    link = unquote(given.removeprefix("file://")) if given.startswith("file://") else given
    if "://" in link:
        return link
    if not Path(link).is_dir():
        raise InputError(f'--find-links: there is no folder "{link}". Give one with wheels.')
    return str(Path(link).resolve())
