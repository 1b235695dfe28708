"""Where a job's packages come from: its `[[indexes]]`, the flags, and requirements files."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.utils import canonicalize_name

from matrix import host
from matrix.config.options import Options
from matrix.config.requirements import RequirementsReader, parse
from matrix.config.schema import IndexTable
from matrix.envs.index_settings import IndexEntry, IndexSettings, Token, configured_indexes
from matrix.errors import InputError


def indexes(
    tables: Sequence[IndexTable], options: Options, read: RequirementsReader, place: str
) -> IndexSettings:
    """The job and the flags come before the files that were read, and uv's or pip's settings."""
    registries = [_registry(table, f"{place}, [[indexes]]") for table in tables]
    for name, count in Counter(p for registry in registries for p in registry.packages).items():
        if count > 1:
            raise InputError(f'{place}, [[indexes]]: two of them have "{name}". Keep it in one.')
    usual, further = configured_indexes()
    default = options.index_url or read.index_url or usual or IndexSettings.default
    extra = dict.fromkeys([*(options.extra_index_urls or ()), *read.extra_index_urls, *further])
    if not (registries or options.index_url or options.extra_index_urls):
        registries = [IndexEntry(url, tuple(sorted(names))) for url, names in read.origins.items()]
    links = dict.fromkeys(map(_link, [*(options.find_links or ()), *read.find_links]))
    return IndexSettings(_url(default), tuple(map(_url, extra)), tuple(links), tuple(registries))


def _registry(table: IndexTable, place: str) -> IndexEntry:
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
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and url.split() == [url]:
            return url
    except ValueError:
        pass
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
