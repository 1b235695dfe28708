"""Where a job's packages come from: its `[[indexes]]`, the flags, and requirements files."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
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
    tables: Sequence[IndexTable], options: Options, reader: RequirementsReader, place: str
) -> IndexSettings:
    """The job's indexes. Its own and the flags' win over those of read files, uv and pip."""
    entries = [_index_entry(table, f"{place}, [[indexes]]") for table in tables]
    for name, count in Counter(p for entry in entries for p in entry.packages).items():
        if count > 1:
            raise InputError(f'{place}, [[indexes]]: two of them have "{name}". Keep it in one.')
    configured, others = configured_indexes()
    default = options.index_url or reader.index_url or configured or IndexSettings.default
    extra = dict.fromkeys([*(options.extra_index_urls or ()), *reader.extra_index_urls, *others])
    if not (entries or options.index_url or options.extra_index_urls):
        entries = [IndexEntry(url, tuple(sorted(names))) for url, names in reader.origins.items()]
    links = dict.fromkeys(map(_link, [*(options.find_links or ()), *reader.find_links]))
    return IndexSettings(_url(default), tuple(map(_url, extra)), tuple(links), tuple(entries))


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
